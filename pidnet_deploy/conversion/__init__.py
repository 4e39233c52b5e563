"""PyTorch to ONNX, and plain rewrites of the graph."""
