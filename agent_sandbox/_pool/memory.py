"""Whether the host has the memory for one more sandbox."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from agent_sandbox._policy import MIB

# What a guest that is still starting will soon take, and the host does not show yet.
_STARTING_MB = 128


def has_room(memory_mb: int, starting: int) -> bool:
    needed = (memory_mb + starting * _STARTING_MB) * MIB
    return all(available >= needed for available in _available())


def _available() -> Iterator[int]:
    """By the host's account, and by that of each cgroup above this process that has a limit."""
    with suppress(OSError, KeyError, ValueError):
        yield _figures(Path("/proc/meminfo"))["MemAvailable:"] * 1024
    with suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip())
        for group in (own, *own.parents):
            folder = "/sys/fs/cgroup" / group
            with suppress(OSError, KeyError, ValueError):
                limit = int((folder / "memory.max").read_text())
                used = int((folder / "memory.current").read_text())
                yield limit - used + _figures(folder / "memory.stat")["inactive_file"]


def _figures(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
