"""Where checkpoints are kept: a folder or a bucket, and the layout of what is in it."""
