"""Data sets: one reader, over a module for each format, and labels in a model's class ids."""
