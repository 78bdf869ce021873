"""Reads, writes and lists files for the host."""
