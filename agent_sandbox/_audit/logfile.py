"""Appends to a log that other threads and processes write too. Blocks.

Nothing is kept between two events: each opens the file, locks it and reads the last hash. So any
number of writers make one chain, and a file that was rotated or removed simply starts anew.
"""

import errno
import os
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from agent_sandbox._audit import chain
from agent_sandbox._audit.events import Actor, Event, new_event

LOCK_SECONDS = 20.0


def append(path: Path, event: Event) -> None:
    with (_locked_on_windows if sys.platform == "win32" else _locked)(path) as fd:
        size = os.fstat(fd).st_size
        if not chain.OPENING.startswith(_read(fd, len(chain.OPENING), 0)):
            raise OSError(errno.EINVAL, "it holds something other than an audit log")
        previous, torn = _ending(fd, size)
        data = b"\n" if size and _read(fd, 1, size - 1) != b"\n" else b""
        if torn:  # a writer died in mid-line: keep what it left, and vouch for it
            fields = {"bytes": len(torn + data), "sha256": chain.digest(torn + data)}
            line, previous = chain.sealed(new_event("torn", None, Actor(), None, fields), previous)
            data += line
        data += chain.sealed(event, previous)[0]
        try:
            while data:
                data = data[os.write(fd, data) :]
        except OSError:
            with suppress(OSError):  # an append-only file keeps the torn line
                os.ftruncate(fd, size)
            raise


def _ending(fd: int, size: int) -> tuple[str | None, bytes]:
    """The last hash in the file, and whatever follows its line."""
    length = chain.SEAL_BYTES
    while True:
        tail = _read(fd, length, max(size - length, 0))
        if seals := list(chain.SEAL.finditer(tail)):
            return seals[-1][1].decode(), tail[seals[-1].end() :]
        if length >= size:
            return None, tail
        length *= 8


def _read(fd: int, size: int, offset: int) -> bytes:
    os.lseek(fd, offset, os.SEEK_SET)
    return os.read(fd, size)


@contextmanager
def _locked_on_windows(path: Path) -> Iterator[int]:
    """By a file beside it, since a lock on the log itself would keep its readers out."""
    from filelock import FileLock

    with FileLock(f"{path}.lock", timeout=LOCK_SECONDS), open(path, "a+b") as file:
        yield file.fileno()


@contextmanager
def _locked(path: Path) -> Iterator[int]:
    import fcntl  # not on every platform that can import this package

    give_up_at = time.monotonic() + LOCK_SECONDS
    while time.monotonic() < give_up_at:
        fd = _open(path)
        try:
            if not stat.S_ISREG((opened := os.fstat(fd)).st_mode):
                raise OSError(errno.EINVAL, "it is not a regular file")
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_current = os.path.samestat(opened, os.stat(path))
            except (BlockingIOError, FileNotFoundError):
                is_current = False
            if is_current:
                yield fd
                return
        finally:
            with suppress(OSError):  # closing alone would leave it to a child forked meanwhile
                fcntl.flock(fd, fcntl.LOCK_UN)
            os.close(fd)
        time.sleep(0.001)
    raise OSError(errno.EAGAIN, f"another program has held its lock for {LOCK_SECONDS:g} s")


def _open(path: Path) -> int:
    flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK | os.O_NOCTTY
    try:
        return os.open(path, flags, 0o600)
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
        return os.open(path, flags, 0o600)
