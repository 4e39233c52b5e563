"""Code generation for CUDA: each step is a Triton kernel, or one of cuDNN's fused convs.

Maps are NHWC. A Triton program computes a tile of pixels by channels: `conv` and `sampling` hold
its parts, and `codegen` joins them as the step's terms say. Sizes are plain arguments, so a new
image size compiles nothing. All of it also runs in Triton's interpreter.
"""
