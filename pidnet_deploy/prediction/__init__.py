"""From files, folders, videos and cameras to masks and overlays on disk."""
