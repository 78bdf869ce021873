"""Limits on the code that the guest applies to itself, inside its backend's isolation."""
