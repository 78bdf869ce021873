"""Adapters for agent frameworks. Each is imported by name, and needs its own extra."""
