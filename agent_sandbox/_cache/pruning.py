"""Keeps the cache within its bound: what was used longest ago goes first, and nothing in use."""

import math
import os
import shutil
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from agent_sandbox._cache import cache
from agent_sandbox._cache.pins import Pin, unless_held
from agent_sandbox._errors import InvalidArgumentError

# Each is made from those after it. Backends' programs and kernels stay: they are few and small.
_KINDS = ("snapshots", "drives", "images", "layers", "bases", "libraries")
# What has just been built is held by nobody until its first guest starts.
_GRACE_SECONDS = 60
_LONGEST_BUILD_SECONDS = 24 * 3600
GIB = 1024**3


@dataclass(frozen=True)
class Entry:
    path: Path
    last_used: float

    @property
    def name(self) -> str:
        return cache.name_of(self.path)

    @property
    def in_use(self) -> bool:
        with unless_held(self.path) as free:
            return not free

    @cached_property
    def record(self) -> cache.Record:
        return cache.Record.of(self.path)

    @cached_property
    def files(self) -> dict[int, int]:
        return cache.disk_use(self.path)

    def remove(self) -> bool:
        """False if it is in use."""
        with unless_held(self.path) as free:
            aside = cache.set_aside(self.path) if free else None
        if aside:
            shutil.rmtree(aside, ignore_errors=True)
        return aside is not None


def entries() -> list[Entry]:
    """In the order in which they would go."""
    found = []
    for kind in _KINDS:
        for path in cache.section(kind).iterdir():
            with suppress(FileNotFoundError):
                if not path.suffix:
                    found.append(Entry(path, path.stat().st_ctime))
    return sorted(found, key=lambda entry: entry.last_used)


def size(some: Iterable[Entry]) -> int:
    """Their bytes on disk, with a file that several share counted once."""
    return sum({inode: used for entry in some for inode, used in entry.files.items()}.values())


def gibibytes(variable: str, default: float) -> float:
    """A setting, in bytes."""
    value = os.environ.get(variable) or default
    with suppress(ValueError):
        if (number := float(value)) >= 0:
            return number * GIB
    raise InvalidArgumentError(
        f"{variable} is {value!r}. Set it to a number of GiB, such as {default}, or to 'inf'."
    )


def bound() -> float:
    return gibibytes("AGENT_SANDBOX_CACHE_GB", 20)


def shrink(to_bytes: float, *, spare_seconds: float = 0) -> list[Entry]:
    """Remove entries until the rest fit or are all in use, and return those that went."""
    _clear_abandoned()
    every, now = entries(), time.time()
    # This sum counts a shared file many times, but reads no folder.
    if sum(entry.record.bytes or size([entry]) for entry in every) <= to_bytes:
        return []
    sharers = Counter(inode for entry in every for inode in entry.files)
    total, removed = size(every), []
    for entry in every:
        recent = spare_seconds and entry.last_used > now - spare_seconds
        if total > to_bytes and not recent and entry.remove():
            removed.append(entry)
            sharers.subtract(entry.files.keys())
            total -= sum(used for inode, used in entry.files.items() if not sharers[inode])
    return removed


@contextmanager
def building() -> Iterator[Pin]:
    """Hold each entry that this thread asks for in the block, then make room for the new ones."""
    if (work := cache.this_thread.work) is not None:
        yield work.hold
        return
    limit, work = bound(), cache.Work(Pin())
    cache.this_thread.work = work
    try:
        yield work.hold
    finally:
        cache.this_thread.work = None
        try:
            if work.added and limit < math.inf:
                for entry in shrink(limit, spare_seconds=_GRACE_SECONDS):
                    cache.logger.debug("Pruned %s to keep the cache in its bound", entry.path)
        finally:
            work.hold.release()


def _clear_abandoned() -> None:
    """What a build or a removal left when it was killed."""
    from filelock import FileLock, Timeout

    for kind in _KINDS:
        for partial in cache.section(kind).glob("*.partial-*"):
            with suppress(Timeout), FileLock(partial.with_suffix(".lock"), timeout=0):
                cache.remove_unless_held(partial)
    for scratch in cache.section("scratch").iterdir():
        with suppress(FileNotFoundError):
            if scratch.stat().st_mtime < time.time() - _LONGEST_BUILD_SECONDS:
                shutil.rmtree(scratch, ignore_errors=True)
