"""Bounds how many sandboxes run at once, and suspends or evicts the idle ones."""
