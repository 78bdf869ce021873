"""Places each sandbox on a node of a Ray cluster, and carries its channel's bytes and no more."""
