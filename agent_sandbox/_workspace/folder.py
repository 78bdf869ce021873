"""Reaches the files of a host folder without ever going through a link. Blocks."""

import errno
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unicodedata import category, normalize

from agent_sandbox._protocol import trees
from agent_sandbox._protocol.messages import stays_inside_its_folder
from agent_sandbox._protocol.trees import Blob

JOURNAL = ".agent-sandbox-apply"
NOT_A_FILE = Blob(stat.S_IFDIR, "")
_NO_WAY = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
# Some file systems take each of these for the same name.
_RESERVED = re.compile(rf"(\.git|git~\d+|{re.escape(JOURNAL)})[. ]*([:\\].*)?", re.DOTALL)


class Place(NamedTuple):
    """A name in an open folder."""

    fd: int
    name: str

    def status(self) -> os.stat_result | None:
        with suppress(FileNotFoundError):
            return os.lstat(self.name, dir_fd=self.fd)
        return None

    def blob(self) -> Blob | None:
        status = self.status()
        if status is None:
            return None
        if not (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
            return NOT_A_FILE
        return trees.blob_of(status.st_mode, status.st_size, self.content(status))

    def content(self, status: os.stat_result) -> Iterator[bytes]:
        if stat.S_ISLNK(status.st_mode):
            yield os.fsencode(os.readlink(self.name, dir_fd=self.fd))
            return
        fd = os.open(self.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=self.fd)
        try:
            yield from trees.file_content(fd, status.st_size, self.name)
        finally:
            os.close(fd)

    def move_to(self, target: "Place") -> None:
        os.rename(self.name, target.name, src_dir_fd=self.fd, dst_dir_fd=target.fd)

    def opener(self, mode: int) -> "partial[int]":
        return partial(os.open, mode=mode, dir_fd=self.fd)


def folded(name: str) -> str:
    """Equal for the names that some file system cannot tell apart."""
    if name.isascii():
        return name.lower()
    return "".join(each for each in normalize("NFKC", name) if category(each) != "Cf").casefold()


def can_be_written(path: str) -> bool:
    names = folded(path).split("/")
    return stays_inside_its_folder(path) and not any(map(_RESERVED.fullmatch, names))


@contextmanager
def place_of(top: Path, path: str, *, make_folders: bool = False) -> Iterator[Place | None]:
    """None if a folder on the way is missing, or is not a real folder."""
    *folders, name = path.split("/")
    fd = os.open(top, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            for folder in folders:
                if make_folders:
                    with suppress(FileExistsError):
                        os.mkdir(folder, dir_fd=fd)
                inner = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=fd)
                os.close(fd)
                fd = inner
            place = Place(fd, name)
        except OSError as error:
            if error.errno not in _NO_WAY:
                raise
            place = None
        yield place
    finally:
        os.close(fd)


def blob_at(top: Path, path: str) -> Blob | None:
    with place_of(top, path) as place:
        return None if place is None else place.blob()


def folders_of(path: str) -> Iterator[str]:
    """Those on its way, the innermost first."""
    while path := path.rpartition("/")[0]:
        yield path
