"""Distributions disagree on where packages go, so every Python in a guest is told."""

import os
import site
import sys

_packages = os.path.join(os.path.dirname(__file__), "site-packages")
# A venv sees the image's packages only if it was made to, and `site` then lists both prefixes.
_is_isolated = sys.prefix != sys.base_prefix and sys.base_prefix not in site.PREFIXES
if _packages not in sys.path and not _is_isolated:
    site.addsitedir(_packages)
