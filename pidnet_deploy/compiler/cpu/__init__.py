"""The `native` backend's kernels: Python that writes vector code, compiled by Numba's LLVM.

Numba itself cannot keep a tile of accumulators in registers, or emit the VNNI dot product.

Tensors are NHWC, in FP32 or in bytes, with a border that holds the value for zero. A kernel is a
frozen dataclass of all that its code depends on, so layers of one form share one function.
"""
