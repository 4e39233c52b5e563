"""Importing a foreign ONNX file: one from other tools, with float NCHW in and class scores out."""
