"""A host process's private folder in the cache, and the sweep of those of dead host processes.

The host process keeps its folder locked, so a folder that nobody has locked is a leftover. That
happens when the supervisor was killed too, or the power failed.

The folder lies in `run/`, and the lock is a `flock` on the folder itself. Windows cannot lock a
folder, so there it lies in `owners/`, beside a lock file. Earlier releases may be running on the
same cache. They follow the same two conventions, but use `owners/` on every system.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from agent_sandbox import _settings
from agent_sandbox._cache.cache import section, writing_cache

if sys.platform != "win32":
    import fcntl


@dataclass(frozen=True)
class PrivateFolder:
    path: Path
    close_lock: Callable[[], object]
    """In a forked child, this leaves the parent's lock in force."""


def create_private_folder() -> PrivateFolder:
    """Sweep up the leftovers of dead host processes, and make a locked folder for this one."""
    with writing_cache():
        if any((_settings.home() / "owners").glob("*.lock")):
            _sweep_folders_with_lock_files(section("owners"))
        if sys.platform == "win32":
            return _create_with_lock_file(section("owners"))
        return _sweep_and_create_locked_folder(section("run"))


def _sweep_and_create_locked_folder(parent: Path) -> PrivateFolder:
    # The parent's lock keeps a sweep from finding a new folder before that is locked.
    parent_fd = _lock_folder(parent, wait=True)
    try:
        for folder in parent.iterdir():
            with suppress(OSError):
                os.close(_lock_folder(folder))
                shutil.rmtree(folder)
        folder = Path(tempfile.mkdtemp(prefix="", dir=parent))
        return PrivateFolder(folder, partial(os.close, _lock_folder(folder)))
    finally:
        os.close(parent_fd)


def _lock_folder(folder: Path, *, wait: bool = False) -> int:
    """Return the descriptor that holds the lock, or raise OSError."""
    fd = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(fd)
        raise
    return fd


def _sweep_folders_with_lock_files(parent: Path) -> None:
    from filelock import FileLock  # It is slow to import, and most hosts never need it here.

    with FileLock(parent / "turn"):
        for lock_file in parent.glob("*.lock"):
            with suppress(OSError):  # A lock's Timeout is an OSError too.
                with FileLock(lock_file, timeout=0):
                    shutil.rmtree(lock_file.with_suffix(""), ignore_errors=True)
                lock_file.unlink()


def _create_with_lock_file(parent: Path) -> PrivateFolder:
    from filelock import FileLock

    with FileLock(parent / "turn"):
        folder = Path(tempfile.mkdtemp(prefix="", dir=parent))
        lock = FileLock(f"{folder}.lock", thread_local=False)
        lock.acquire()
    return PrivateFolder(folder, lock.release)
