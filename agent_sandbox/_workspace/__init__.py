"""A host folder that is copied to /workspace, and the way back for its changes."""
