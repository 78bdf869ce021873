"""Appends to a log file that other threads and processes may write too. Everything here blocks.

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
    """Add the event to the file's hash chain, or raise OSError."""
    open_locked = _locked_on_windows if sys.platform == "win32" else _locked
    with open_locked(path) as fd:
        size = os.fstat(fd).st_size
        if not chain.LINE_PREFIX.startswith(_read(fd, len(chain.LINE_PREFIX), 0)):
            raise OSError(errno.EINVAL, "it holds something other than an audit log")
        previous, torn = _read_last_hash(fd, size)
        data = b""
        if size and _read(fd, 1, size - 1) != b"\n":
            data = b"\n"
        if torn:
            # A writer died in mid-line. The fragment stays, and a `torn` event accounts for it.
            fragment = torn + data
            fields = {"bytes": len(fragment), "sha256": chain.digest(fragment)}
            torn_event = new_event("torn", None, Actor(), None, fields)
            line, previous = chain.encode_line(torn_event, previous)
            data += line
        line, _ = chain.encode_line(event, previous)
        data += line
        try:
            while data:
                written = os.write(fd, data)
                data = data[written:]
        except OSError:
            with suppress(OSError):  # An append-only file cannot be truncated.
                os.ftruncate(fd, size)
            raise


def _read_last_hash(fd: int, size: int) -> tuple[str | None, bytes]:
    """Return the last hash in the file, and whatever follows its line."""
    length = chain.HASH_SUFFIX_BYTES
    while True:
        tail = _read(fd, length, max(size - length, 0))
        matches = list(chain.HASH_SUFFIX.finditer(tail))
        if matches:
            last = matches[-1]
            return last[1].decode(), tail[last.end() :]
        if length >= size:
            return None, tail
        length *= 8


def _read(fd: int, size: int, offset: int) -> bytes:
    os.lseek(fd, offset, os.SEEK_SET)
    return os.read(fd, size)


@contextmanager
def _locked_on_windows(path: Path) -> Iterator[int]:
    """Lock a file beside the log, because a lock on the log itself would keep its readers out."""
    from filelock import FileLock

    with FileLock(f"{path}.lock", timeout=LOCK_SECONDS), open(path, "a+b") as file:
        yield file.fileno()


@contextmanager
def _locked(path: Path) -> Iterator[int]:
    import fcntl  # Windows does not have it.

    deadline = time.monotonic() + LOCK_SECONDS
    while time.monotonic() < deadline:
        fd = _open(path)
        try:
            opened = os.fstat(fd)
            if not stat.S_ISREG(opened.st_mode):
                raise OSError(errno.EINVAL, "it is not a regular file")
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # The file may have been rotated since it was opened.
                is_current = os.path.samestat(opened, os.stat(path))
            except (BlockingIOError, FileNotFoundError):
                is_current = False
            if is_current:
                yield fd
                return
        finally:
            # Closing is not enough: a child that was forked meanwhile would keep the lock.
            with suppress(OSError):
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
