"""Writes a guest's files into a host folder, where they can do no harm by their names alone.

A copy is never executable, never goes through a link, and never replaces a file that this sandbox
did not put there: a name that is taken gets a suffix.
"""

import errno
import itertools
import os
import re
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from agent_sandbox._files.atomic import Draft, draft_in

_FOLDER = os.O_RDONLY | getattr(os, "O_DIRECTORY", 0)
_LONGEST_NAME = 255
_DEEPEST = 64
# There, these name another folder, a drive or a hidden stream, and a last dot or space is dropped.
_SPECIAL_TO_WINDOWS = re.compile(r'[\\:*?"<>|\0-\x1f\ud800-\udfff]|[. ]\Z')
_WINDOWS_DEVICE = re.compile(r"\A(CON(IN\$|OUT\$)?|PRN|AUX|NUL|(COM|LPT)[\d¹²³]) *(\.|\Z)", re.I)
_LINKS = 0x2000_0000  # the bit of a Windows reparse tag that a junction has too


@dataclass
class Export:
    """A file being written. `path` is known once it is in place."""

    file: BinaryIO
    path: Path | None = None


@dataclass(frozen=True)
class _Folder:
    """Held open, so that nobody can swap it for a link. Windows cannot do that, and has no `fd`."""

    path: Path
    fd: int | None

    def entry(self, name: str) -> str:
        return name if self.fd is not None else str(self.path / name)

    def enter(self, name: str, opened: ExitStack) -> "_Folder":
        if self.fd is None:
            return _Folder(self.path / name, None)
        fd = os.open(name, _FOLDER | os.O_NOFOLLOW, dir_fd=self.fd)
        opened.callback(os.close, fd)
        return _Folder(self.path / name, fd)

    def reserve(self, name: str) -> bool:
        if self.identity(name) is not None:  # Windows calls a folder in the way a lack of access
            return False
        try:
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            os.close(os.open(self.entry(name), flags, 0o666, dir_fd=self.fd))
        except FileExistsError:
            return False
        return True

    def has_folder_now(self, name: str) -> bool:
        with suppress(FileExistsError):
            os.mkdir(self.entry(name), dir_fd=self.fd)
        status = os.lstat(self.entry(name), dir_fd=self.fd)
        return stat.S_ISDIR(status.st_mode) and not getattr(status, "st_reparse_tag", 0) & _LINKS

    def identity(self, name: str) -> tuple[int, ...] | None:
        try:
            status = os.lstat(self.entry(name), dir_fd=self.fd)
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns


class Exporter:
    def __init__(self) -> None:
        self._ours: dict[Path, tuple[str, tuple[int, ...]]] = {}

    @contextmanager
    def file(self, root: Path, relative: str, *, called: str | None = None) -> Iterator[Export]:
        """`called` is the path to give it, where that cannot be the guest's own."""
        parent, _, name = (called or relative).rpartition("/")
        with self.folder(root, parent) as folder, draft_in(folder.path, folder.fd) as draft:
            yield (export := Export(draft.file))
            export.path = folder.path / self._publish(folder, draft, name, root / relative)

    @contextmanager
    def folder(self, root: Path, relative: str) -> Iterator[_Folder]:
        if relative.count("/") >= _DEEPEST:  # each level holds a descriptor of the application's
            raise OSError(errno.ENAMETOOLONG, f"it is more than {_DEEPEST} folders deep")
        root.mkdir(parents=True, exist_ok=True)
        with ExitStack() as opened:
            folder = _Folder(root, None if sys.platform == "win32" else os.open(root, _FOLDER))
            if folder.fd is not None:
                opened.callback(os.close, folder.fd)
            for part in filter(None, relative.split("/")):
                folder = folder.enter(next(filter(folder.has_folder_now, _variants(part))), opened)
            yield folder

    def _publish(self, folder: _Folder, draft: Draft, wanted: str, key: Path) -> str:
        draft.file.flush()  # or a full disk would leave the reserved name, empty
        name, identity = self._ours.get(key, ("", ()))
        if not name or folder.identity(name) != identity:  # not ours, or edited by someone since
            name = next(filter(folder.reserve, _variants(wanted)))
        draft.publish(folder.entry(name))
        self._ours[key] = name, folder.identity(name) or ()
        return name


def _variants(name: str) -> Iterator[str]:
    if sys.platform == "win32":
        name = _WINDOWS_DEVICE.sub(r"_\g<0>", _SPECIAL_TO_WINDOWS.sub("_", name))
    yield name
    stem, extension = os.path.splitext(name)
    for number in itertools.count(1):
        suffix = f"-{number}{extension[:32]}"
        while len(os.fsencode(stem + suffix)) > _LONGEST_NAME:
            stem = stem[:-1]
        yield stem + suffix
