"""The driver for Python: a notebook's behaviour without its start-up cost.

It runs on the image's own Python, which may be as old as 3.9.
"""
