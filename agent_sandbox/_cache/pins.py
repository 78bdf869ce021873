"""Marks entries of the cache as in use, for every process to see.

A pin is a shared `flock` on the entry's folder, so it is released however its process ends. The
folder's mtime distinguishes it from a later build with the same key, and its ctime is its last use.
"""

import errno
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from agent_sandbox._bridge import after_fork

if sys.platform != "win32":
    import fcntl


@dataclass(frozen=True)
class BuiltEntry:
    """One particular build of an entry. A rebuild can differ, as a drive's block layout does."""

    path: Path
    mtime_ns: int

    @classmethod
    def at(cls, path: Path) -> Self:
        return cls(path, path.stat().st_mtime_ns)

    @property
    def exists(self) -> bool:
        try:
            return self == self.at(self.path)
        except OSError:
            return False


@dataclass
class _SharedLock:
    fd: int
    pins: set["Pin"]


class _Locks:
    """This process's locks: one file descriptor for each entry, however many guests use it."""

    def __init__(self) -> None:
        self.mutex = threading.Lock()
        self.open: dict[BuiltEntry, _SharedLock] = {}

    def forget_parent(self) -> None:
        for lock in self.open.values():
            os.close(lock.fd)
        self.mutex = threading.Lock()
        self.open = {}


_locks = _Locks()
after_fork(_locks.forget_parent)


class Pin:
    """Keeps entries from being pruned until `release` is called or the process ends."""

    def __init__(self, builds: Iterable[BuiltEntry] = ()) -> None:
        """Pin all of `builds`, or none: raise FileNotFoundError if one has been removed."""
        self.builds: list[BuiltEntry] = []
        try:
            for build in builds:
                self.add(build)
        except BaseException:
            self.release()
            raise

    def add(self, build: BuiltEntry) -> None:
        if build in self.builds or sys.platform == "win32":
            return
        with _locks.mutex:
            if build not in _locks.open:
                _locks.open[build] = _SharedLock(_lock_shared(build), set())
            _locks.open[build].pins.add(self)
        self.builds.append(build)

    def release(self) -> None:
        with _locks.mutex:
            # In reverse order, so that no entry looks older than the entries built from it.
            for build in reversed(self.builds):
                lock = _locks.open.get(build)
                if lock is None:
                    continue
                lock.pins.discard(self)
                if not lock.pins:
                    del _locks.open[build]
                    _record_use(lock.fd)
                    os.close(lock.fd)


def was_deleted(build: BuiltEntry) -> bool:
    """Whether a pinned entry is gone from the disk. One that was only renamed still serves."""
    with _locks.mutex:
        lock = _locks.open.get(build)
        try:
            return lock is not None and os.fstat(lock.fd).st_nlink == 0
        except OSError:  # This is how NFS says so.
            return True


@contextmanager
def lock_if_unpinned(entry: Path) -> Iterator[bool]:
    """Yield whether the entry is unpinned. If so, pinning it blocks until the block ends."""
    try:
        folder = os.open(entry, os.O_RDONLY)
    except OSError:
        yield False
        return
    try:
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_unpinned = os.path.samestat(os.fstat(folder), entry.stat())
        except OSError:
            is_unpinned = False
        yield is_unpinned
    finally:
        os.close(folder)


def _lock_shared(build: BuiltEntry) -> int:
    folder = os.open(build.path, os.O_RDONLY)
    try:
        # Where folders cannot be locked, `lock_if_unpinned` fails too, so nothing is ever pruned.
        with suppress(OSError):
            fcntl.flock(folder, fcntl.LOCK_SH)
        if not build.exists or os.fstat(folder).st_mtime_ns != build.mtime_ns:
            raise FileNotFoundError(errno.ENOENT, "It was pruned", str(build.path))
    except BaseException:
        os.close(folder)
        raise
    _record_use(folder)
    return folder


def _record_use(folder: int) -> None:
    """Update the folder's ctime without changing its mtime."""
    with suppress(OSError):  # The cache may be read-only.
        os.fchmod(folder, os.fstat(folder).st_mode)
