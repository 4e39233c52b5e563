"""The backends that run a model, and the building of TensorRT plans."""
