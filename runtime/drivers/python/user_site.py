"""Lets the code import what pip has just installed, without a restart."""

import os
import site
import sys
from importlib import machinery


def watch() -> None:
    """Python leaves out a folder that is not there at its start, and never looks again."""
    folder = site.getusersitepackages()
    if not site.ENABLE_USER_SITE or folder in sys.path:
        return
    site_indexes = (
        index for index, path in enumerate(sys.path) if os.path.basename(path).endswith("packages")
    )
    sys.path.insert(next(site_indexes, len(sys.path)), folder)
    sys.path_importer_cache[folder] = machinery.FileFinder(
        folder,
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
    )


def follow_home() -> None:
    """Look where pip will install now that $HOME has changed."""
    earlier = site.getusersitepackages()
    if earlier in sys.path:
        sys.path.remove(earlier)
    site.USER_BASE = None
    site.USER_SITE = None
    watch()
