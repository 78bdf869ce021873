"""Marks entries of the cache as in use, for every process to see.

A hold is a shared `flock` on the entry's folder, so it ends with its process, however that ends.
The folder's mtime tells it from a later build of the same name, and its ctime is its last use.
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
class Build:
    """One build of an entry. Another of the same name may differ, as a drive's layout does."""

    path: Path
    finished: int

    @classmethod
    def at(cls, path: Path) -> Self:
        return cls(path, path.stat().st_mtime_ns)

    @property
    def exists(self) -> bool:
        try:
            return self == self.at(self.path)
        except OSError:
            return False


class _Locks:
    """One descriptor for each entry, however many guests use it."""

    def __init__(self) -> None:
        self.guard = threading.Lock()
        self.open: dict[Build, tuple[int, set[Pin]]] = {}

    def forget_parent(self) -> None:
        for folder, _ in self.open.values():
            os.close(folder)
        self.guard, self.open = threading.Lock(), {}


_locks = _Locks()
after_fork(_locks.forget_parent)


class Pin:
    def __init__(self, builds: Iterable[Build] = ()) -> None:
        """Raises FileNotFoundError, and holds nothing, if one of them has been removed."""
        self.builds: list[Build] = []
        try:
            for build in builds:
                self.add(build)
        except BaseException:
            self.release()
            raise

    def add(self, build: Build) -> None:
        if build in self.builds or sys.platform == "win32":
            return
        with _locks.guard:
            if build not in _locks.open:
                _locks.open[build] = (_lock_shared(build), set())
            _locks.open[build][1].add(self)
        self.builds.append(build)

    def release(self) -> None:
        with _locks.guard:
            for build in reversed(self.builds):  # so that nothing looks older than what it serves
                folder, holders = _locks.open.get(build, (-1, set()))
                if holders == {self}:
                    del _locks.open[build]
                    _note_use(folder)
                    os.close(folder)
                holders.discard(self)


@contextmanager
def unless_held(entry: Path) -> Iterator[bool]:
    """Whether nobody holds the entry. If so, nobody can until the block ends: keep it short."""
    try:
        folder = os.open(entry, os.O_RDONLY)
    except OSError:
        yield False
        return
    try:
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            free = os.path.samestat(os.fstat(folder), entry.stat())
        except OSError:
            free = False
        yield free
    finally:
        os.close(folder)


def _lock_shared(build: Build) -> int:
    folder = os.open(build.path, os.O_RDONLY)
    try:
        with suppress(OSError):  # where folders cannot be locked, `unless_held` frees none either
            fcntl.flock(folder, fcntl.LOCK_SH)
        if not build.exists or os.fstat(folder).st_mtime_ns != build.finished:
            raise FileNotFoundError(errno.ENOENT, "It was pruned", str(build.path))
    except BaseException:
        os.close(folder)
        raise
    _note_use(folder)
    return folder


def _note_use(folder: int) -> None:
    with suppress(OSError):  # a cache may be read-only
        os.fchmod(folder, os.fstat(folder).st_mode)
