"""The driver for Python: a notebook's behaviour without its start-up cost."""
