"""Cleans up after an owner whose guests are not its descendants. It works on any system.

The supervisor kills processes, and needs Linux for it. The janitor only waits for its input to end,
which the owner's death brings about, and then runs the commands that it was left.
"""

import atexit
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from agent_sandbox import _settings
from agent_sandbox._bridge import after_fork
from agent_sandbox._cache.cache import section, writing_cache

# Ctrl-C at the terminal is for the owner to handle.
DETACHED: dict[str, Any] = (
    {"creationflags": 0x200} if os.name == "nt" else {"start_new_session": True}
)


class _OwnersLock(FileLock):
    def __del__(self, *_: object) -> None:
        """A forked child must not release its parent's."""


class Janitor:
    def __init__(self) -> None:
        self.folder, self._lock = _claim_folder()
        self._chores: dict[str, object] = {}
        self._turn = threading.Lock()
        self._process = self._start()

    def new_folder(self) -> Path:
        """A private folder that goes when the owner does, if not before."""
        with writing_cache():
            return Path(tempfile.mkdtemp(prefix="", dir=self.folder))

    def leave(self, name: str, argv: Sequence[str] | None) -> None:
        """Have a command run when this process ends; None takes it back. From any thread."""
        with self._turn:
            self._chores[name] = argv and {"argv": argv, "env": dict(os.environ)}
            news = {name: self._chores[name] if argv else self._chores.pop(name)}
            if self._orders.closed:
                return
            if self._process.poll() is not None:
                self._orders.close()
                self._process, news = self._start(), self._chores
            with suppress(OSError):
                self._orders.write(json.dumps(news).encode() + b"\n")

    def stop(self) -> None:
        with self._turn:
            self._orders.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=30)
        self.disown()

    def disown(self) -> None:
        self._process.returncode = self._process.returncode or 0
        self._orders.close()

    def _start(self) -> subprocess.Popen[bytes]:
        program = Path(__file__).with_name("chores.py")
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", program, self.folder],
            bufsize=0,
            cwd=self.folder.anchor,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            **DETACHED,
        )
        assert process.stdin is not None
        self._orders = process.stdin
        return process


_janitors: dict[Path, Janitor] = {}


def janitor() -> Janitor:
    """The janitor of the current cache. Call it on the core loop."""
    if (home := _settings.home()) not in _janitors:
        _janitors[home] = Janitor()
    with writing_cache():
        _janitors[home].folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return _janitors[home]


def _claim_folder() -> tuple[Path, FileLock]:
    """Make this owner's folder and hold its lock; remove those whose locks nobody holds."""
    owners = section("owners")
    with writing_cache(), FileLock(owners / "turn"):
        for lock in owners.glob("*.lock"):
            with suppress(OSError):  # which a lock's Timeout is too
                with FileLock(lock, timeout=0):
                    shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
                lock.unlink()
        folder = Path(tempfile.mkdtemp(prefix="", dir=owners))
        (held := _OwnersLock(f"{folder}.lock", thread_local=False)).acquire()
        return folder, held


@atexit.register
def _stop_all() -> None:
    while _janitors:
        _janitors.popitem()[1].stop()


def _disown_all() -> None:
    while _janitors:
        _janitors.popitem()[1].disown()


after_fork(_disown_all)
