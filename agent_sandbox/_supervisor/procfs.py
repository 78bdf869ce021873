"""What Linux tells about other processes. Any of them may end at any moment."""

import os
import time
from contextlib import suppress

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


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
        return time.clock_gettime(~pid << 3 | 2)  # This is clock_getcpuclockid(3)'s result.
    except OSError:
        return 0.0


def private_bytes(pid: int) -> int:
    try:
        with open(f"/proc/{pid}/statm", "rb") as figures:
            _, resident, shared, *_ = map(int, figures.read().split())
    except (OSError, ValueError):
        return 0
    return (resident - shared) * _PAGE_BYTES


def unbacked_bytes(pid: int) -> int:
    """The memory that it has mapped and that no file on a disk backs."""
    return _kibibytes(f"/proc/{pid}/status", (b"RssAnon:", b"RssShmem:", b"VmSwap:")) * 1024


def share_of_unbacked_bytes(pid: int) -> int:
    """Like `unbacked_bytes`, with each page divided among those who share it. This is slow."""
    share = _kibibytes(f"/proc/{pid}/smaps_rollup", (b"Pss_Anon:", b"Pss_Shmem:", b"SwapPss:"))
    return share * 1024 if share else unbacked_bytes(pid)


def count_mappings(pid: int) -> int | None:
    try:
        with open(f"/proc/{pid}/maps", "rb") as mappings:
            return sum(1 for _ in mappings)
    except OSError:
        return None


def _kibibytes(path: str, names: tuple[bytes, ...]) -> int:
    try:
        with open(path, "rb") as lines:
            return sum(int(line.split()[1]) for line in lines if line.startswith(names))
    except OSError:
        return 0


def open_memory_file(pid: int, name: str) -> int | None:
    with suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            path = f"/proc/{pid}/fd/{fd}"
            with suppress(OSError):
                if os.readlink(path).startswith(f"/memfd:{name} "):
                    return os.open(path, os.O_PATH)
    return None
