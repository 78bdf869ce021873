"""Keeps the cache within its size limit by evicting the least recently used, unpinned entries."""

import json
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
from agent_sandbox._cache.pins import Pin, lock_if_unpinned
from agent_sandbox._errors import InvalidArgumentError

# Each kind is built from the kinds after it. Backends' programs and kernels are never pruned,
# since they are few and small.
_KINDS = ("snapshots", "drives", "images", "layers", "bases", "libraries")
# A new entry is not pinned until its first guest starts, so it is spared for this long.
_GRACE_SECONDS = 60
_MAX_BUILD_SECONDS = 24 * 3600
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
        with lock_if_unpinned(self.path) as is_unpinned:
            return not is_unpinned

    @cached_property
    def record(self) -> cache.Record:
        return cache.Record.of(self.path)

    def read_files(self) -> dict[int, int]:
        """The bytes that each of its inodes takes. An entry never changes, so it is walked once.

        The answer is kept on the disk, since all of a full cache's would take hundreds of MB.
        """
        stored = self.path.with_suffix(cache.USAGE_SUFFIX)
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return {}
        # A rebuild of the entry, or a copy of the cache, has other inodes.
        identity = [status.st_ino, status.st_mtime_ns]
        with suppress(OSError, ValueError, TypeError):
            stored_identity, inodes, sizes = json.loads(stored.read_bytes())
            if stored_identity == identity:
                return dict(zip(inodes, sizes, strict=True))
        files = cache.disk_use(self.path)
        with suppress(OSError):  # The cache may be full or read-only.
            stored.write_text(json.dumps([identity, list(files), list(files.values())]))
        return files

    def remove(self) -> bool:
        """Remove the entry unless it is in use, and return whether it was removed."""
        with lock_if_unpinned(self.path) as is_unpinned:
            renamed = cache.rename_for_removal(self.path) if is_unpinned else None
        if renamed:
            shutil.rmtree(renamed, ignore_errors=True)
        return renamed is not None


def entries() -> list[Entry]:
    """List the entries that can be pruned, least recently used first."""
    found = []
    for kind in _KINDS:
        for path in cache.section(kind).iterdir():
            with suppress(FileNotFoundError):
                if not path.suffix:
                    found.append(Entry(path, path.stat().st_ctime))
    return sorted(found, key=lambda entry: entry.last_used)


def size(entries: Iterable[Entry]) -> int:
    """Return the bytes that these entries take on disk, counting a shared file once."""
    total, _ = _size_and_references(entries)
    return total


def _size_and_references(entries: Iterable[Entry]) -> tuple[int, Counter[int]]:
    """Also return how many of the entries have each inode."""
    total = 0
    references: Counter[int] = Counter()
    for entry in entries:
        files = entry.read_files()
        total += sum(used for inode, used in files.items() if inode not in references)
        references.update(files.keys())
    return total, references


def gibibytes(variable: str, default: float) -> float:
    """Read an environment variable that is given in GiB, and return it in bytes."""
    value = os.environ.get(variable) or default
    with suppress(ValueError):
        number = float(value)
        if number >= 0:
            return number * GIB
    raise InvalidArgumentError(
        f"{variable} is {value!r}. Set it to a number of GiB, such as {default}, or to 'inf'."
    )


def size_limit() -> float:
    return gibibytes("AGENT_SANDBOX_CACHE_GB", 20)


def shrink(to_bytes: float, *, spare_seconds: float = 0) -> list[Entry]:
    """Remove entries until the rest fit or are all in use, and return the removed ones."""
    _clear_abandoned()
    all_entries = entries()
    # This quick upper bound counts shared files repeatedly, but need not walk any folder.
    if sum(entry.record.bytes or size([entry]) for entry in all_entries) <= to_bytes:
        return []
    spared_since = time.time() - spare_seconds if spare_seconds else math.inf
    candidates = [entry for entry in all_entries if entry.last_used <= spared_since]
    if all(entry.in_use for entry in candidates):
        return []
    total, references = _size_and_references(all_entries)
    removed = []
    for entry in candidates:
        if total <= to_bytes:
            break
        files = entry.read_files()
        if entry.remove():
            removed.append(entry)
            references.subtract(files.keys())
            total -= sum(used for inode, used in files.items() if not references[inode])
    return removed


@contextmanager
def building() -> Iterator[Pin]:
    """Pin each entry that this thread asks for in the block, and prune afterwards if any is new."""
    if outer := cache.current_build.get():
        yield outer.pin
        return
    limit = size_limit()
    context = cache.BuildContext(Pin())
    cache.current_build.set(context)
    try:
        yield context.pin
    finally:
        cache.current_build.set(None)
        try:
            if context.added and limit < math.inf:
                for entry in shrink(limit, spare_seconds=_GRACE_SECONDS):
                    cache.logger.debug("Pruned %s to keep the cache in its bound", entry.path)
        finally:
            context.pin.release()


def _clear_abandoned() -> None:
    """Delete the folders that killed builds and removals left behind."""
    from filelock import FileLock, Timeout

    for kind in _KINDS:
        for partial in cache.section(kind).glob("*.partial-*"):
            with suppress(Timeout), FileLock(partial.with_suffix(".lock"), timeout=0):
                cache.remove_unless_pinned(partial)
    for scratch in cache.section("scratch").iterdir():
        with suppress(FileNotFoundError):
            if scratch.stat().st_mtime < time.time() - _MAX_BUILD_SECONDS:
                shutil.rmtree(scratch, ignore_errors=True)
