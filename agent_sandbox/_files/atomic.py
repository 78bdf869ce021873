"""Files on the host that have no name until they are whole, so that even a kill leaves no part."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO


@dataclass
class Draft:
    file: BinaryIO
    _folder: int | None
    _partial: str
    _is_named: bool

    def publish(self, name: str) -> None:
        """Replace what has that name. It is a whole path where the folder has no descriptor."""
        self.file.flush()
        if not self._is_named:  # a link cannot replace a file
            os.link(f"/proc/self/fd/{self.file.fileno()}", self._partial, dst_dir_fd=self._folder)
        self.file.close()
        os.replace(self._partial, name, src_dir_fd=self._folder, dst_dir_fd=self._folder)


@contextmanager
def draft_in(path: Path, folder: int | None, mode: int = 0o666) -> Iterator[Draft]:
    """`folder` is a descriptor of `path`, on the systems that have those."""
    partial, fd = f".partial-{os.urandom(8).hex()}", None
    if folder is None:
        partial = str(path / partial)
    elif sys.platform == "linux":
        with suppress(OSError):  # not every file system has them
            fd = os.open(".", os.O_TMPFILE | os.O_WRONLY, mode, dir_fd=folder)
    if is_named := fd is None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
        fd = os.open(partial, flags, mode, dir_fd=folder)
    assert fd is not None
    try:
        with open(fd, "wb") as file:
            yield Draft(file, folder, partial, is_named)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(partial, dir_fd=folder)


@contextmanager
def replacing(path: Path, mode: int = 0o666, *, durably: bool = False) -> Iterator[BinaryIO]:
    """What the block writes takes the place of `path`, in one step, if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        folder = None
        with suppress(PermissionError):  # on Windows, or in a folder that cannot be listed
            stack.callback(os.close, folder := os.open(path.parent, os.O_RDONLY))
        draft = stack.enter_context(draft_in(path.parent, folder, mode))
        yield draft.file
        if durably:
            draft.file.flush()
            os.fsync(draft.file.fileno())
        draft.publish(str(path) if folder is None else path.name)
        if durably and folder is not None:
            with suppress(OSError):
                os.fsync(folder)
