"""Running a model: `Segmenter`, and the path from an image to its mask around any backend."""
