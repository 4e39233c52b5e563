"""The `cuda` backend: the graph's steps as Triton kernels and cuDNN's fused convs.

Only `engine` and `tuning` need a GPU. The rest also runs in Triton's interpreter.
"""
