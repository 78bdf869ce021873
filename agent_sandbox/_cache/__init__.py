"""Folders that are built once and shared between processes, and the bound on their size."""
