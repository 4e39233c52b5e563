"""The `native` backend: the graph's steps as our own CPU kernels."""
