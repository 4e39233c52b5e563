"""An ONNX graph to fused steps, for the two backends that bring their own kernels.

`reading` turns nodes into the lazy expressions of `values`. `program` makes a step of each one
that must be stored, and leaves the choice of its kernel to the backend.
"""
