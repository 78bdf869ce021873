"""What Linux tells about other processes. Any of them may end at any moment."""

import os
import time
from contextlib import suppress

_PAGE = os.sysconf("SC_PAGE_SIZE")


def threads(pid: int) -> list[int]:
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []


def children(pid: int) -> list[int]:
    found: list[int] = []
    for thread in threads(pid):
        with suppress(OSError), open(f"/proc/{pid}/task/{thread}/children", "rb") as listing:
            found += map(int, listing.read().split())
    return found


def family(pid: int) -> list[int]:
    """The process and all of its descendants, parents first."""
    members = [pid]
    for member in members:
        members += children(member)
    return members


def cpu_seconds(pid: int) -> float:
    try:
        return time.clock_gettime(~pid << 3 | 2)  # what clock_getcpuclockid(3) computes
    except OSError:
        return 0.0


def private_bytes(pid: int) -> int:
    try:
        with open(f"/proc/{pid}/statm", "rb") as figures:
            _, resident, shared, *_ = map(int, figures.read().split())
    except (OSError, ValueError):
        return 0
    return (resident - shared) * _PAGE


def open_memory_file(pid: int, name: str) -> int | None:
    with suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                if os.readlink(path := f"/proc/{pid}/fd/{fd}").startswith(f"/memfd:{name} "):
                    return os.open(path, os.O_PATH)
    return None
