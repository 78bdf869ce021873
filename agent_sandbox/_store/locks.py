"""File locks that end with their process.

A tool's reply waits for two of these, and `filelock` takes five times as long as `flock` alone.
"""

import os
import sys
from functools import partial
from io import FileIO
from pathlib import Path

from agent_sandbox._bridge import after_fork
from agent_sandbox._store.objects import Release

if sys.platform == "win32":
    from filelock import FileLock, Timeout

    def try_lock(path: Path) -> Release | None:
        """None if another holder has it. The file is made if it is missing."""
        lock = FileLock(path, thread_local=False)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            return None
        return lock.release

else:
    import fcntl

    _held: set[FileIO] = set()

    def try_lock(path: Path) -> Release | None:
        """None if another holder has it. The file is made if it is missing."""
        file = FileIO(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            file.close()
            if isinstance(error, BlockingIOError):
                return None
            raise
        _held.add(file)
        return partial(_unlock, file)

    def _unlock(file: FileIO) -> None:
        _held.discard(file)
        if not file.closed:
            with file:
                # A child that has yet to start its program shares the descriptor.
                fcntl.flock(file, fcntl.LOCK_UN)

    def _forget_parent() -> None:
        """A forked child that outlived its parent would otherwise keep the parent's locks."""
        while _held:
            _held.pop().close()

    after_fork(_forget_parent)
