"""A module for each format. Its `find_splits(root)` returns no splits for any other format."""
