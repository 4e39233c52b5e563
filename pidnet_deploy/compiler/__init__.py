"""An ONNX graph to our own CPU and CUDA kernels.

`from_onnx` reads it as a typed graph (`ir`, `ops`), `passes` simplify that, and `lower` turns it
into `steps`: one for each kernel launch. `cpu` and `cuda` generate the code of those steps.

A graph that cannot be compiled exactly raises UnsupportedNodeError. Any other error is a bug here.
"""
