"""Holds the code to memory_mb, a little below the container's own limit.

At its own limit, a container loses every process at once, and so the sandbox would lose its files.
"""

import asyncio
import os
import re
from collections.abc import Callable
from contextlib import suppress

from ..layout import WORKSPACE

# These count anonymous memory under cgroup v2, under cgroup v1, and in gVisor.
_COUNTERS = (
    ("/sys/fs/cgroup/memory.stat", re.compile(rb"(?m)^anon (\d+)"), 1),
    ("/sys/fs/cgroup/memory/memory.stat", re.compile(rb"(?m)^total_rss (\d+)"), 1),
    ("/proc/meminfo", re.compile(rb"(?m)^AnonPages: +(\d+)"), 1024),
)
_COUNTER_BYTES = 8192
_FASTEST_BYTES_PER_SECOND = 2 << 30
_MIN_PAUSE_SECONDS = 0.02
_RELEASE_SECONDS = 2.0


class MemoryWatch:
    def __init__(self, limit_bytes: int, kill_largest: Callable[[], object]) -> None:
        self._limit_bytes = limit_bytes
        self._kill_largest = kill_largest
        self._fd, self._pattern, self._unit = _open_counter()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        next_kill_at = 0.0
        while True:
            free_bytes = self._limit_bytes - self._used_bytes()
            if free_bytes >= 0:
                next_kill_at = 0.0
            elif loop.time() >= next_kill_at:
                self._kill_largest()
                # The victim's memory takes a while to come back.
                next_kill_at = loop.time() + _RELEASE_SECONDS
            await asyncio.sleep(max(_MIN_PAUSE_SECONDS, free_bytes / _FASTEST_BYTES_PER_SECOND))

    def _used_bytes(self) -> int:
        counted = self._pattern.search(os.pread(self._fd, _COUNTER_BYTES, 0))
        assert counted is not None
        # The writable folders are in memory too.
        files = os.statvfs(WORKSPACE)
        return int(counted[1]) * self._unit + (files.f_blocks - files.f_bfree) * files.f_frsize


def _open_counter() -> tuple[int, re.Pattern[bytes], int]:
    for path, pattern, unit in _COUNTERS:
        with suppress(OSError):
            fd = os.open(path, os.O_RDONLY)
            if pattern.search(os.pread(fd, _COUNTER_BYTES, 0)):
                return fd, pattern, unit
            os.close(fd)
    raise SystemExit("the pod's use of memory cannot be read")
