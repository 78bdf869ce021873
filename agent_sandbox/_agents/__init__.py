"""Decides which sandbox a call reaches, and for how long that sandbox lives. Knows no framework."""
