"""Data sets: finding their files, and reading their labels."""
