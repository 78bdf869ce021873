"""Distributions disagree on where packages go, so every Python in a guest is told."""

import os
import site
import sys

_packages = os.path.join(os.path.dirname(__file__), "site-packages")
if _packages not in sys.path:
    site.addsitedir(_packages)
