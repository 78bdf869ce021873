"""The archive for apt."""
