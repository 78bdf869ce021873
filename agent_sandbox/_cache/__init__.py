"""Folders that are built once and shared between processes, and the limit on their total size."""
