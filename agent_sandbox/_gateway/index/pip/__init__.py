"""The index for pip and uv."""
