"""Places each sandbox on a node of a Ray cluster, and relays the bytes of its channel."""
