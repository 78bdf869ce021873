"""Runs code and commands, and reports their output and how they ended."""
