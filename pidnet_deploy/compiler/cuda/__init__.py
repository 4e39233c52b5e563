"""The `cuda` backend's Triton kernels.

Tensors are NHWC. A kernel's program computes a tile of pixels by channels: `conv` and `pixels`
hold its parts, and `writer` joins them as one step's terms say. Sizes are plain arguments, so a
new image size compiles nothing.
"""
