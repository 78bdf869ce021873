"""Files on the host that have no name until they are whole, so that even a kill leaves no part."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO


@dataclass
class PendingFile:
    file: BinaryIO
    _folder_fd: int | None
    _temporary_name: str
    _is_anonymous: bool

    def publish(self, name: str) -> None:
        """Replace what has that name. It is a whole path where the folder has no descriptor."""
        folder_fd = self._folder_fd
        self.file.flush()
        if self._is_anonymous:
            # A link cannot replace a file, so it gets the temporary name first.
            source = f"/proc/self/fd/{self.file.fileno()}"
            os.link(source, self._temporary_name, dst_dir_fd=folder_fd)
        self.file.close()
        os.replace(self._temporary_name, name, src_dir_fd=folder_fd, dst_dir_fd=folder_fd)


@contextmanager
def pending_file(folder: Path, folder_fd: int | None, mode: int = 0o666) -> Iterator[PendingFile]:
    """`folder_fd` is a descriptor of `folder`, on the systems that have those."""
    temporary_name = f".partial-{os.urandom(8).hex()}"
    if folder_fd is None:
        temporary_name = str(folder / temporary_name)
    fd = _open_anonymous(folder_fd, mode)
    is_anonymous = fd is not None
    if fd is None:
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
        fd = os.open(temporary_name, flags, mode, dir_fd=folder_fd)
    try:
        with open(fd, "w+b") as file:
            yield PendingFile(file, folder_fd, temporary_name, is_anonymous)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary_name, dir_fd=folder_fd)


@contextmanager
def atomic_write(path: Path, mode: int = 0o666, *, durably: bool = False) -> Iterator[BinaryIO]:
    """What the block writes takes the place of `path`, in one step, if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        folder_fd = None
        # Windows cannot open a folder, and nor can a user who may not list it.
        with suppress(PermissionError):
            folder_fd = os.open(path.parent, os.O_RDONLY)
            stack.callback(os.close, folder_fd)
        pending = stack.enter_context(pending_file(path.parent, folder_fd, mode))
        yield pending.file
        if durably:
            pending.file.flush()
            os.fsync(pending.file.fileno())
        pending.publish(str(path) if folder_fd is None else path.name)
        if durably and folder_fd is not None:
            with suppress(OSError):
                os.fsync(folder_fd)


def _open_anonymous(folder_fd: int | None, mode: int) -> int | None:
    """Only Linux has files without a name, and not on every file system."""
    if sys.platform == "linux" and folder_fd is not None:
        with suppress(OSError):
            return os.open(".", os.O_TMPFILE | os.O_RDWR, mode, dir_fd=folder_fd)
    return None
