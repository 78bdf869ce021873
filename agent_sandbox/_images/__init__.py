"""Describes images, and builds each into a folder tree that any backend can start."""
