"""Checks that a cache entry is unchanged since its build. It detects accidents, not attacks.

The check compares names, sizes and times, and also content after a failed boot. So while guests
still start, it misses a change that alters neither a file's size nor its time.
"""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from agent_sandbox._errors import raise_if_out_of_files

_Listing = list[tuple[str, os.stat_result]]


@dataclass(frozen=True)
class Checksums:
    """Checksums of an entry. The field names are stored on disk, where other releases read them."""

    files: int
    """The number of files."""
    outline: int
    """A checksum of names, sizes and mtimes. It uses whole seconds, as many archives do."""
    newest_ns: int
    """The latest mtime of any file."""
    content: int | None
    """A checksum of the files' content, if that was read."""

    @classmethod
    def of(cls, entry: Path, *, with_content: bool) -> Self:
        listing = _listing(entry)
        content = _content(entry, listing) if with_content else None
        return cls(len(listing), _outline(listing), _newest(listing), content)

    def matches(self, entry: Path, *, thoroughly: bool = False) -> bool:
        """Compare the metadata, and the content too if the metadata differs or `thoroughly`."""
        listing = _listing(entry)
        looks_same = _outline(listing) == self.outline and _newest(listing) <= self.newest_ns
        if self.content is None or (looks_same and not thoroughly):
            return looks_same
        return _content(entry, listing) == self.content


@contextmanager
def _unless_unreadable() -> Iterator[None]:
    """What cannot be read counts as damage, unless the fault is this process's limit."""
    try:
        yield
    except OSError as error:
        raise_if_out_of_files(error)


def _listing(entry: Path) -> _Listing:
    """List the entry's files. Folders are left out, since a backend may add a mount point."""
    found = []
    pending = [str(entry)]
    prefix = len(str(entry)) + 1
    while pending:
        with _unless_unreadable(), os.scandir(pending.pop()) as members:
            for member in members:
                if member.is_dir(follow_symlinks=False):
                    pending.append(member.path)
                else:
                    found.append((member.path[prefix:], member.stat(follow_symlinks=False)))
    return sorted(found)


def _outline(listing: _Listing) -> int:
    lines = (f"{name}\0{status.st_size}\0{int(status.st_mtime)}" for name, status in listing)
    return zlib.crc32(os.fsencode("\0".join(lines)))


def _newest(listing: _Listing) -> int:
    return max((status.st_mtime_ns for _, status in listing), default=0)


def _content(entry: Path, listing: _Listing) -> int:
    checksum = 0
    for name, _ in listing:
        checksum = zlib.crc32(os.fsencode(f"{name}\0"), checksum)
        path = entry / name
        with _unless_unreadable():
            if path.is_symlink():
                checksum = zlib.crc32(os.fsencode(os.readlink(path)), checksum)
            elif path.is_file():
                with path.open("rb", buffering=0) as file:
                    while block := file.read(1 << 18):
                        checksum = zlib.crc32(block, checksum)
    return checksum
