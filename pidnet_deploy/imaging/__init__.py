"""Decoding images, and the resize, mask and overlay kernels, each beside its plain reference."""
