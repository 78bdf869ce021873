"""Follows what pip installs while this interpreter runs."""

from __future__ import annotations

import os
import re
import site
import sys
import time
from contextlib import suppress

_STARTED_NS = time.time_ns()
_seen: set[tuple[str, int]] = set()
_folder_times: dict[str, int] = {}
_outdated: dict[str, str] = {}
"""For each loaded module of which another version has been installed since, what to say."""


def catch_up(source: str) -> None:
    """Read new .pth files, and warn of an outdated module that is new or that `source` imports."""
    named = set(re.findall(r"(?:import|from) +(\w+)", source)) if _outdated else set()
    known = set(_outdated)
    for folder in (site.getusersitepackages(), *site.getsitepackages()):
        with suppress(OSError):
            _look_at(folder)
    for module, warning in _outdated.items():
        if module in named or module not in known:
            print(warning, file=sys.stderr)


def _look_at(folder: str) -> None:
    changed_at = os.stat(folder).st_mtime_ns
    if changed_at < _STARTED_NS or _folder_times.get(folder) == changed_at:
        return
    _folder_times[folder] = changed_at
    for entry in os.scandir(folder):
        version = (entry.path, entry.stat().st_mtime_ns)
        if version[1] < _STARTED_NS or version in _seen:
            continue
        _seen.add(version)
        if entry.name.endswith(".pth"):
            # An editable install leaves one, which Python itself reads only at its start.
            site.addpackage(folder, entry.name, None)
        elif entry.name.endswith(".dist-info"):
            _compare_versions(entry.path)


def _compare_versions(metadata: str) -> None:
    name, _, installed = os.path.basename(metadata).removesuffix(".dist-info").partition("-")
    with open(f"{metadata}/RECORD", errors="replace") as record:
        modules = {re.split(r"/|\.py,", line)[0] for line in record}
    for module in modules & sys.modules.keys():
        loaded = getattr(sys.modules[module], "__version__", installed)
        _outdated.pop(module, None)
        if loaded != installed:
            _outdated[module] = (
                f"[{name} {installed} is installed, but this interpreter has {loaded} loaded. For "
                "a new interpreter, run `import os; os._exit(0)`. Files are kept, variables not.]"
            )
