"""The `cuda` backend: the graph's steps as Triton kernels and cuDNN's fused convs.

Only `engine`, `graphs` and `tuning` need a GPU. The rest also runs in Triton's interpreter.
"""
