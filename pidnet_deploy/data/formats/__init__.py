"""A module for each format. Its `detect(root)` returns no `Layout` for any other format."""
