"""One small program for each language; languages.py describes what they speak."""
