"""One small program for each language; messages.py describes the protocol."""
