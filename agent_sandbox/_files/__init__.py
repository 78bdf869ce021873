"""A sandbox's files on the host: staged inputs and delivered outputs."""
