"""Tells which files of a large tree may have changed, so that the others need no `lstat`.

It never guesses. After anything that it cannot follow file by file, it asks for a walk of the tree.
"""

import asyncio
import ctypes
import os
import struct
from collections.abc import Iterator
from contextlib import suppress

from ..layout import HAS_ROOT
from ..processes import code_pids

_MODIFY = 0x2
_ATTRIB = 0x4
_CLOSE_WRITE = 0x8
_OPEN = 0x20
_MOVED_FROM = 0x40
_MOVED_TO = 0x80
_CREATE = 0x100
_DELETE = 0x200
_IS_FOLDER = 0x4000_0000
_DO_NOT_FOLLOW = 0x200_0000
_FILE_EVENTS = _MODIFY | _ATTRIB | _CLOSE_WRITE | _OPEN | _CREATE
# A name that has gone may have been a hard link, through which another file was changed.
_WATCHED_EVENTS = _FILE_EVENTS | _MOVED_FROM | _MOVED_TO | _DELETE
_EVENT = struct.Struct("iIII")

_READ_BYTES = 64 * 1024
# On a shared kernel, each watch counts against the host user's quota.
_MAX_FOLDERS = 2048
# Past this many a walk is cheaper. gVisor would also queue them without any bound.
_MAX_EVENTS = 4096
_BATCHING_SECONDS = 0.05
_libc = ctypes.CDLL(None)


class TreeWatcher:
    def __init__(self, top: str) -> None:
        self._top = top
        self._loop = asyncio.get_running_loop()
        # Root can mount over a folder. Within one mount, a file can be linked to from outside.
        self._is_possible = not HAS_ROOT and _is_mount_point(top)
        self._fd: int | None = None
        self._folders: dict[int, str] = {}
        self._touched: set[str] = set()
        self._held: set[str] | None = None
        """The files that the code has open or mapped, or None if they must be looked up."""
        self._event_count = 0
        self._needs_walk = True

    def watch(self, folder: str) -> None:
        """Call this after `start`, before the folder is listed."""
        if self._fd is None:
            return
        path = os.fsencode(os.path.join(self._top, folder))
        watch = _libc.inotify_add_watch(self._fd, path, _WATCHED_EVENTS | _DO_NOT_FOLLOW)
        self._folders[watch] = folder
        if watch < 0 or len(self._folders) > _MAX_FOLDERS:
            self.stop()

    def start(self) -> None:
        """Forget what has happened so far. The caller then walks the tree."""
        self._read_events()
        if self._fd is None and self._is_possible:
            fd = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            self._fd = fd if fd >= 0 else None
            self._listen()
        self._folders = {}
        self._touched = set()
        self._held = None
        self._event_count = 0
        self._needs_walk = self._fd is None

    def stop(self) -> None:
        self._needs_walk = True
        if self._fd is not None:
            self._loop.remove_reader(self._fd)
            os.close(self._fd)
            self._fd = None

    def take_touched(self) -> set[str] | None:
        """The paths that may have changed since this or `start` was called. None means any."""
        self._read_events()
        if self._needs_walk:
            return None
        touched = self._touched | (self._held or set())
        # A write to a mapped file makes no event. Opening it and letting go of it both do.
        if self._held is None or self._touched:
            try:
                self._held = _held_files(self._top)
            except OSError:
                return None
            # A file that was closed while we looked is in neither set yet.
            self._touched = set()
            self._read_events()
        self._event_count = 0
        return None if self._needs_walk else touched | self._held | self._touched

    def _listen(self) -> None:
        if self._fd is not None:
            self._loop.add_reader(self._fd, self._read_and_rest, self._fd)

    def _read_and_rest(self, fd: int) -> None:
        """Waking up for each event would slow a loop of writes."""
        self._loop.remove_reader(fd)
        self._loop.call_later(_BATCHING_SECONDS, self._listen)
        self._read_events()

    def _read_events(self) -> None:
        while self._fd is not None:
            try:
                events = os.read(self._fd, _READ_BYTES)
            except BlockingIOError:
                return
            for watch, mask, name in _parse(events):
                self._note(watch, mask, name)
            if self._event_count > _MAX_EVENTS:
                self.stop()

    def _note(self, watch: int, mask: int, name: str) -> None:
        if mask == _OPEN | _IS_FOLDER or (mask == _OPEN and not name):
            return
        self._event_count += 1
        if mask & ~_FILE_EVENTS or watch not in self._folders:
            self._needs_walk = True
        else:
            self._touched.add(os.path.join(self._folders[watch], name))


def _parse(events: bytes) -> Iterator[tuple[int, int, str]]:
    offset = 0
    while offset < len(events):
        watch, mask, _, name_bytes = _EVENT.unpack_from(events, offset)
        offset += _EVENT.size
        name = events[offset : offset + name_bytes].rstrip(b"\0")
        offset += name_bytes
        yield watch, mask, os.fsdecode(name)


def _is_mount_point(folder: str) -> bool:
    with suppress(OSError), open("/proc/self/mountinfo", "rb") as mounts:
        return any(line.split()[4] == os.fsencode(folder) for line in mounts)
    return False


def _held_files(top: str) -> set[str]:
    """Raises OSError if a process hides its files."""
    prefix = f"{top}/"
    held = set()
    for pid in code_pids():
        with suppress(FileNotFoundError, ProcessLookupError):
            for path in _paths_held_by(pid, prefix):
                held.add(path.removeprefix(prefix))
    return held


def _paths_held_by(pid: int, prefix: str) -> Iterator[str]:
    # Descriptors come first, since a file is mapped before it is closed.
    for name in os.listdir(f"/proc/{pid}/fd"):
        with suppress(FileNotFoundError):
            path = os.readlink(f"/proc/{pid}/fd/{name}")
            if path.startswith(prefix):
                yield path
    with open(f"/proc/{pid}/maps", "rb") as file:
        maps = os.fsdecode(file.read())
    for rest in maps.split(f" {prefix}")[1:]:
        yield prefix + rest.partition("\n")[0]
