"""Folders as tar streams. Unpacking writes only beneath its folder, and never through a link."""

import os
import struct
import tarfile
from pathlib import Path
from typing import IO, Protocol, cast

from agent_sandbox._config.inputs import MAX_DEPTH

_BLOCK = 64 * 1024
_ZEROS = bytes(_BLOCK)
_RUN = struct.Struct("!II")
_MAX_MEMBERS = 2_000_000


class Writable(Protocol):
    def write(self, data: bytes, /) -> object: ...


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


def pack(folder: Path, into: Writable) -> None:
    def without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid = member.gid = 0
        member.uname = member.gname = ""
        member.mtime = int(member.mtime)
        return member

    with tarfile.TarFile(
        mode="w", fileobj=cast(IO[bytes], _ForwardOnly(into)), copybufsize=_BLOCK
    ) as tar:
        for name in sorted(os.listdir(folder)):
            tar.add(folder / name, name, filter=without_owner)


def unpack(source: Readable, folder: Path, *, links: bool) -> int:
    """Returns the bytes of its files. What `pack` never writes is an error."""
    folders = {""}
    files = set()
    size = 0
    folder.chmod(0o755)
    with tarfile.TarFile(fileobj=cast(IO[bytes], _ForwardOnly(source))) as tar:
        for count, member in enumerate(tar):
            parent, _, name = member.name.rpartition("/")
            is_plain = name not in ("", ".", "..") and member.name[0] != "/"
            if parent not in folders or not is_plain or count > _MAX_MEMBERS:
                raise ValueError("a name outside its folder")
            # A snapshot holds the inputs two folders down, so it is deeper than they are.
            if member.name.count("/") > MAX_DEPTH + 1:
                raise ValueError("folders that are too deep")
            path = folder / member.name
            if path.parent != folder / parent or os.path.lexists(path):
                raise ValueError("a name that is taken")
            if member.isdir():
                path.mkdir()
                path.chmod(0o755)
                folders.add(member.name)
            elif member.isreg() and not member.issparse():
                _write_with_holes(tar.extractfile(member), path)
                path.chmod(0o755 if member.mode & 0o100 else 0o644)
                os.utime(path, (0, min(max(member.mtime, 0), 2**33)))
                files.add(member.name)
                size += member.size
            elif member.islnk() and member.linkname in files:
                os.link(folder / member.linkname, path)
            elif member.issym() and links:
                path.symlink_to(member.linkname)
            else:
                raise ValueError("something that is neither a file nor a folder")
    return size


def _write_with_holes(content: IO[bytes] | None, path: Path) -> None:
    with path.open("xb") as file:
        while content and (block := content.read(_BLOCK)):
            if block == _ZEROS:
                file.seek(_BLOCK, os.SEEK_CUR)
            else:
                file.write(block)
        file.truncate()


class _ForwardOnly:
    """What tarfile needs of a file, on a stream that only goes forward."""

    def __init__(self, stream: Writable | Readable) -> None:
        self._stream = stream
        self._position = 0

    def tell(self) -> int:
        return self._position

    def write(self, data: bytes) -> None:
        cast(Writable, self._stream).write(data)
        self._position += len(data)

    def read(self, size: int) -> bytes:
        if not 0 <= size <= 16 * _BLOCK:
            raise ValueError("an outsized header")
        data = cast(Readable, self._stream).read(size)
        self._position += len(data)
        return data

    def seek(self, position: int) -> None:
        if position < self._position - 1:
            raise ValueError("members that overlap")
        while position > self._position and self.read(min(position - self._position, _BLOCK)):
            pass


class ZeroRunEncoder:
    """Most of a guest's memory is empty. Each run is a count of empty bytes, a size, and data."""

    def __init__(self, into: Writable) -> None:
        self._into = into

    def write(self, data: bytes) -> None:
        if data == _ZEROS:
            self._into.write(_RUN.pack(_BLOCK, 0))
        else:
            self._into.write(_RUN.pack(0, len(data)) + data)


class ZeroRunDecoder:
    def __init__(self, source: Readable) -> None:
        self._source = source
        self._ready = b""

    def read(self, size: int) -> bytes:
        while len(self._ready) < size:
            header = self._source.read(_RUN.size)
            if len(header) < _RUN.size:
                break
            zeros, length = _RUN.unpack(header)
            if max(zeros, length) > _BLOCK:
                raise ValueError("an outsized run")
            self._ready += _ZEROS[:zeros] + self._source.read(length)
        data = self._ready[:size]
        self._ready = self._ready[size:]
        return data
