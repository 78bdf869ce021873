"""Writes a guest's files into a host folder, where they can do no harm by their names alone.

A copy is never executable, never goes through a link, and never replaces a file that this sandbox
did not put there: a name that is taken gets a suffix.
"""

import errno
import itertools
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

_FOLDER = os.O_RDONLY | getattr(os, "O_DIRECTORY", 0)
_LONGEST_NAME = 255
_DEEPEST = 64


@dataclass
class Export:
    """A file being written. `path` is known once it is in place."""

    file: BinaryIO
    path: Path | None = None


class Exporter:
    def __init__(self) -> None:
        self._ours: dict[Path, tuple[str, tuple[int, ...]]] = {}

    @contextmanager
    def file(self, root: Path, relative: str, *, called: str | None = None) -> Iterator[Export]:
        """`called` is the path to give it, where that cannot be the guest's own."""
        parent, _, name = (called or relative).rpartition("/")
        with self.folder(root, parent) as (folder, fd):
            partial = f".partial-{os.urandom(8).hex()}"
            created = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=fd)
            try:
                with open(created, "wb") as file:
                    yield (export := Export(file))
                export.path = folder / self._publish(fd, partial, name, root / relative)
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(partial, dir_fd=fd)

    @contextmanager
    def folder(self, root: Path, relative: str) -> Iterator[tuple[Path, int]]:
        if relative.count("/") >= _DEEPEST:  # each level holds a descriptor of the application's
            raise OSError(errno.ENAMETOOLONG, f"it is more than {_DEEPEST} folders deep")
        root.mkdir(parents=True, exist_ok=True)
        with ExitStack() as opened:
            path, fd = root, os.open(root, _FOLDER)
            opened.callback(os.close, fd)
            for part in filter(None, relative.split("/")):
                name = next(name for name in _variants(part) if _is_folder_now(fd, name))
                path, fd = path / name, os.open(name, _FOLDER | os.O_NOFOLLOW, dir_fd=fd)
                opened.callback(os.close, fd)
            yield path, fd

    def _publish(self, fd: int, partial: str, wanted: str, key: Path) -> str:
        name, identity = self._ours.get(key, ("", ()))
        if not name or _identity(fd, name) != identity:  # not ours, or someone has edited it since
            name = next(name for name in _variants(wanted) if _reserve(fd, name))
        os.rename(partial, name, src_dir_fd=fd, dst_dir_fd=fd)
        self._ours[key] = name, _identity(fd, name) or ()
        return name


def _variants(name: str) -> Iterator[str]:
    yield name
    stem, extension = os.path.splitext(name)
    for number in itertools.count(1):
        suffix = os.fsencode(f"-{number}{extension[:32]}")
        yield os.fsdecode(os.fsencode(stem)[: _LONGEST_NAME - len(suffix)] + suffix)


def _is_folder_now(fd: int, name: str) -> bool:
    with suppress(FileExistsError):
        os.mkdir(name, dir_fd=fd)
    return stat.S_ISDIR(os.lstat(name, dir_fd=fd).st_mode)


def _reserve(fd: int, name: str) -> bool:
    try:
        os.close(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=fd))
    except FileExistsError:
        return False
    return True


def _identity(fd: int, name: str) -> tuple[int, ...] | None:
    try:
        status = os.lstat(name, dir_fd=fd)
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
