"""The `native` backend: the ONNX graph compiled to our own CPU kernels.

`reading` turns the graph into lazy expressions, `steps` turns each one that must be stored into a
kernel, and `workspace` lays the tensors out for one image size.
"""
