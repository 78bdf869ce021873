"""Chooses a backend, boots each image once, and keeps guests warm."""
