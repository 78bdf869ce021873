"""Fits gVisor into the hard limit on open files, which it inherits from this process."""

import sys

from agent_sandbox._errors import RAISE_FILE_LIMIT, BackendUnavailableError

if sys.platform != "win32":
    import resource

# At 256 runsc does not start, and at 512 a guest soon cannot import a module.
_MINIMUM = 1024
# By default it keeps 1,000 files open for each mount, after the guest has closed them.
_ENOUGH_FOR_DEFAULTS = 4096
_SMALL_CACHE_FILES = 128


def check() -> None:
    if _hard_limit() < _MINIMUM:
        raise BackendUnavailableError(
            f"it needs {_MINIMUM} open files, and this process's hard limit is {_hard_limit()}. "
            f"{RAISE_FILE_LIMIT}"
        )


def flags() -> tuple[str, ...]:
    """runsc's flags for this limit. A snapshot keeps the size of cache that it was made with."""
    return (f"--dcache={_SMALL_CACHE_FILES}",) if _hard_limit() < _ENOUGH_FOR_DEFAULTS else ()


def _hard_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[1]
