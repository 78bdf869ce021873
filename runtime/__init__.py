"""The guest program: process 1 of every guest. It uses the standard library alone."""
