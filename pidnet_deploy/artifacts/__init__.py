"""The files that describe a model: its card, its classes, and the ONNX and plan formats."""
