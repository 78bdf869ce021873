"""Many files as one stream of bytes. Unlike a tar, it has one fixed header and no extensions.

Each entry is a header, a path, the content, and a short text that is its version. A link's content
is its target. An entry with no path and no mode ends the stream.
"""

import errno
import hashlib
import os
import stat
import struct
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

from .codec import ProtocolError
from .frames import MAX_PAYLOAD

_HEADER = struct.Struct("!HqQH")
END = _HEADER.pack(0, 0, 0, 0)


class Entry(NamedTuple):
    """`mode` is as in `st_mode`, and is 0 for what has been deleted."""

    path: str
    mode: int
    mtime_ns: int = 0
    size: int = 0


class Blob(NamedTuple):
    """What a file or a link is, as git would say it."""

    mode: int
    digest: str


def git_mode(mode: int) -> int:
    if stat.S_ISLNK(mode):
        return stat.S_IFLNK
    return stat.S_IFREG | (0o755 if mode & stat.S_IXUSR else 0o644)


def new_digest(size: int) -> "hashlib._Hash":
    return hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)


def blob_of(mode: int, size: int, content: Iterable[bytes]) -> Blob:
    digest = new_digest(size)
    for data in content:
        digest.update(data)
    return Blob(git_mode(mode), digest.hexdigest())


def header(entry: Entry) -> bytes:
    path = entry.path.encode(errors="surrogateescape")
    return _HEADER.pack(entry.mode, entry.mtime_ns, entry.size, len(path)) + path


def trailer(version: str = "") -> bytes:
    return bytes([len(version)]) + version.encode("ascii")


def read_entry(source: BinaryIO) -> Entry | None:
    """The caller then reads its content, and its version. Raises ProtocolError."""
    fixed = _read_exactly(source, _HEADER.size)
    if fixed == END:
        return None
    mode, mtime_ns, size, path_size = _HEADER.unpack(fixed)
    path = _read_exactly(source, path_size).decode(errors="surrogateescape")
    return Entry(path, mode, mtime_ns, size)


def read_content(source: BinaryIO, size: int) -> Iterator[bytes]:
    for start in range(0, size, MAX_PAYLOAD):
        yield _read_exactly(source, min(size - start, MAX_PAYLOAD))


def read_version(source: BinaryIO) -> str:
    (size,) = _read_exactly(source, 1)
    return _read_exactly(source, size).decode("ascii", errors="replace")


def file_content(fd: int, size: int, path: str) -> Iterator[bytes]:
    """The first `size` bytes of an open file, as its header has promised."""
    while size:
        data = os.read(fd, min(size, MAX_PAYLOAD))
        if not data:
            raise OSError(errno.EAGAIN, "it shrank while it was being read", path)
        size -= len(data)
        yield data


def _read_exactly(source: BinaryIO, size: int) -> bytes:
    data = source.read(size)
    if len(data) < size:
        raise ProtocolError("a stream of files that ended early")
    return data
