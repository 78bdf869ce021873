"""A sandbox's state on disk: snapshots, and the format of saves."""
