"""Tells whether an entry of the cache is still as it was built. It finds accidents, not attacks."""

import os
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

_Listing = list[tuple[str, os.stat_result]]


@dataclass(frozen=True)
class Seal:
    files: int
    outline: int
    """A checksum of names, sizes and times. Those are in seconds, as many archives keep them."""
    newest_ns: int
    content: int | None

    @classmethod
    def of(cls, entry: Path, *, with_content: bool) -> Self:
        listing = _listing(entry)
        content = _content(entry, listing) if with_content else None
        return cls(len(listing), _outline(listing), _newest(listing), content)

    def fits(self, entry: Path, *, thoroughly: bool = False) -> bool:
        """Content is slow to read, so unless `thoroughly` it is read only if the rest differs."""
        listing = _listing(entry)
        looks_same = _outline(listing) == self.outline and _newest(listing) <= self.newest_ns
        if self.content is None or (looks_same and not thoroughly):
            return looks_same
        return _content(entry, listing) == self.content


def _listing(entry: Path) -> _Listing:
    """Without folders, since a backend may add a mount point."""
    found, pending, prefix = [], [str(entry)], len(str(entry)) + 1
    while pending:
        with suppress(OSError), os.scandir(pending.pop()) as members:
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
        with suppress(OSError):
            if (path := entry / name).is_symlink():
                checksum = zlib.crc32(os.fsencode(os.readlink(path)), checksum)
            elif path.is_file():
                with path.open("rb", buffering=0) as file:
                    while block := file.read(1 << 18):
                        checksum = zlib.crc32(block, checksum)
    return checksum
