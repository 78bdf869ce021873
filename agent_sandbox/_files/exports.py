"""Writes a guest's files into a host folder, where they can do no harm by their names alone.

A copy is never executable, never goes through a link, and never replaces a file that this sandbox
did not put there: a name that is taken gets a suffix.
"""

import errno
import os
import stat
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

from agent_sandbox._atomic import PendingFile, pending_file
from agent_sandbox._bridge import NoMoreThreads, in_thread, run_to_completion
from agent_sandbox._files.names import available_name

T = TypeVar("T")
Copies = dict[str, tuple[str, int, int, int]]

_OPEN_FOLDER = os.O_RDONLY | getattr(os, "O_DIRECTORY", 0)
# Each level holds one of the application's file descriptors.
_MAX_DEPTH = 64
_COMPARED_BYTES = 256 * 1024
# This bit of a Windows reparse tag is set for a junction as well as for a link.
_NAME_SURROGATE = 0x2000_0000


@dataclass
class Export:
    """A file being written. `path` is known once it is in place."""

    file: BinaryIO
    path: Path | None = None


class _Fingerprint(NamedTuple):
    inode: int
    size: int
    mtime_ns: int


@dataclass(frozen=True)
class _Folder:
    """Held open, so that nobody can swap it for a link. Windows cannot do that, and has no `fd`."""

    path: Path
    fd: int | None

    def entry(self, name: str) -> str:
        """How to name a file in it, given `dir_fd=self.fd`."""
        return name if self.fd is not None else str(self.path / name)

    def open_subfolder(self, wanted: str, opened: ExitStack) -> "_Folder":
        while True:
            name = available_name(wanted, self._is_not_a_folder)
            with suppress(FileExistsError):
                os.mkdir(self.entry(name), dir_fd=self.fd)
            if not self._is_not_a_folder(name):
                break
        if self.fd is None:
            return _Folder(self.path / name, None)
        fd = os.open(name, _OPEN_FOLDER | os.O_NOFOLLOW, dir_fd=self.fd)
        opened.callback(os.close, fd)
        return _Folder(self.path / name, fd)

    def reserve_name(self, wanted: str) -> str:
        """Make an empty file under a name that was free, and return that name."""
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        while True:
            name = available_name(wanted, self._exists)
            # Another process may take the name first.
            with suppress(FileExistsError):
                os.close(os.open(self.entry(name), flags, 0o666, dir_fd=self.fd))
                return name

    def fingerprint(self, name: str) -> _Fingerprint | None:
        status = self._status(name)
        if status is None:
            return None
        return _Fingerprint(status.st_ino, status.st_size, status.st_mtime_ns)

    def holds(self, name: str, content: BinaryIO) -> bool:
        """Whether that name is a regular file with this content, which has just been written."""
        status = self._status(name)
        if status is None or not stat.S_ISREG(status.st_mode) or status.st_size != content.tell():
            return False
        content.seek(0)
        opener = partial(os.open, dir_fd=self.fd)
        with suppress(PermissionError), open(self.entry(name), "rb", opener=opener) as own:
            blocks = iter(partial(own.read, _COMPARED_BYTES), b"")
            return all(block == content.read(len(block)) for block in blocks)
        return False

    def _exists(self, name: str) -> bool:
        return self._status(name) is not None

    def _is_not_a_folder(self, name: str) -> bool:
        """Whether something else has that name, such as a file or a link."""
        status = self._status(name)
        if status is None:
            return False
        is_link = getattr(status, "st_reparse_tag", 0) & _NAME_SURROGATE
        return bool(is_link) or not stat.S_ISDIR(status.st_mode)

    def _status(self, name: str) -> os.stat_result | None:
        try:
            return os.lstat(self.entry(name), dir_fd=self.fd)
        except FileNotFoundError:
            return None


class Exporter:
    """It looks names up on a worker thread, so that a slow folder holds up no other sandbox."""

    def __init__(self) -> None:
        self._exported: dict[Path, tuple[str, _Fingerprint | None]] = {}
        """By the path that a copy would have if it were free: its real name and fingerprint."""
        self.count = 0

    def copies(self) -> Copies:
        """The files that it may replace, for another worker to `adopt`."""
        exported = dict(self._exported)
        return {str(key): (name, *facts) for key, (name, facts) in exported.items() if facts}

    def adopt(self, copies: Copies) -> None:
        for key, (name, *facts) in copies.items():
            self._exported[Path(key)] = name, _Fingerprint(*facts)

    @asynccontextmanager
    async def file(
        self, root: Path, relative: str, *, save_as: str | None = None, unless_equal: bool = False
    ) -> AsyncIterator[Export]:
        """`save_as` is the path to give it, where that cannot be the guest's own.

        With `unless_equal`, a file of that name and content stands for the copy.
        """
        parent, _, name = (save_as or relative).rpartition("/")
        with ExitStack() as opened:
            folder, pending = await _off_the_loop(partial(_begin, root, parent, opened))
            export = Export(pending.file)
            yield export
            if unless_equal and await _off_the_loop(partial(folder.holds, name, pending.file)):
                export.path = folder.path / name
                return
            publish = partial(self._publish, folder, pending, name, root / relative)
            export.path = await _off_the_loop(publish)

    async def make_folder(self, root: Path, relative: str) -> None:
        with ExitStack() as opened:
            await _off_the_loop(partial(_open_folder, root, relative, opened))

    def _publish(self, folder: _Folder, pending: PendingFile, wanted: str, key: Path) -> Path:
        # This comes first, or a full disk would leave the reserved name behind as an empty file.
        pending.file.flush()
        name = self._own_unchanged_copy(folder, key)
        if name is None:
            name = folder.reserve_name(wanted)
        pending.publish(folder.entry(name))
        self._exported[key] = (name, folder.fingerprint(name))
        self.count += 1
        return folder.path / name

    def _own_unchanged_copy(self, folder: _Folder, key: Path) -> str | None:
        name, fingerprint = self._exported.get(key, ("", None))
        if fingerprint is not None and folder.fingerprint(name) == fingerprint:
            return name
        return None


async def _off_the_loop(job: Callable[[], T]) -> T:
    try:
        return await run_to_completion(in_thread(job))
    except NoMoreThreads:
        # From Python 3.12 on, an exit handler gets no new thread, and may still download files.
        return job()


def _begin(root: Path, relative: str, opened: ExitStack) -> tuple[_Folder, PendingFile]:
    folder = _open_folder(root, relative, opened)
    return folder, opened.enter_context(pending_file(folder.path, folder.fd))


def _open_folder(root: Path, relative: str, opened: ExitStack) -> _Folder:
    if relative.count("/") >= _MAX_DEPTH:
        raise OSError(errno.ENAMETOOLONG, f"it is more than {_MAX_DEPTH} folders deep")
    root.mkdir(parents=True, exist_ok=True)
    folder = _Folder(root, None if sys.platform == "win32" else os.open(root, _OPEN_FOLDER))
    if folder.fd is not None:
        opened.callback(os.close, folder.fd)
    for name in filter(None, relative.split("/")):
        folder = folder.open_subfolder(name, opened)
    return folder
