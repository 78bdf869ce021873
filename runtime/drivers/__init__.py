"""One small program for each language; interpreters.py describes what they speak."""
