"""Generating machine code for this processor, through llvmlite, the compiler under Numba."""
