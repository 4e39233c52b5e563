"""Proving an engine against PyTorch: accuracy, latency and memory."""
