"""An ONNX graph to our own CPU and CUDA kernels."""
