"""Code generation for the CPU: Python that emits vector code, compiled by Numba's LLVM.

Numba itself cannot keep a tile of accumulators in registers, or emit the VNNI dot product.

Maps are NHWC, in FP32 or in bytes, with a border that holds the value for zero. A kernel is a
frozen dataclass of all that its code depends on, so layers of one shape share one function.
"""
