"""The one byte stream between host and guest, and the streams multiplexed on it.

This package is copied into every image, so it may import only the standard library and itself.
"""
