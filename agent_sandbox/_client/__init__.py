"""The host's end of the protocol: a running guest, and the typed requests made of it."""
