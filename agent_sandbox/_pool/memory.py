"""Whether the host has the memory for one more sandbox."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from agent_sandbox._policy import MIB

# A guest that is still starting will soon take this much, which the host does not show yet.
_STARTING_MB = 128


def is_available(memory_mb: int, starting: int) -> bool:
    """Whether `memory_mb` is free, once `starting` other guests have taken their share."""
    needed = (memory_mb + starting * _STARTING_MB) * MIB
    return all(available >= needed for available in _available_bytes())


def _available_bytes() -> Iterator[int]:
    """One figure for the host, and one for each cgroup above this process that has a limit."""
    with suppress(OSError, KeyError, ValueError):
        yield _read_counters(Path("/proc/meminfo"))["MemAvailable:"] * 1024
    with suppress(OSError):
        membership = Path("/proc/self/cgroup").read_text()
        own_group = Path(membership.rpartition("0::/")[2].strip())
        for group in (own_group, *own_group.parents):
            folder = "/sys/fs/cgroup" / group
            with suppress(OSError, KeyError, ValueError):
                limit = int((folder / "memory.max").read_text())
                used = int((folder / "memory.current").read_text())
                reclaimable = _read_counters(folder / "memory.stat")["inactive_file"]
                yield limit - used + reclaimable


def _read_counters(path: Path) -> dict[str, int]:
    rows = [line.split() for line in path.read_text().splitlines()]
    return {row[0]: int(row[1]) for row in rows}
