"""Folders as tar streams. Unpacking writes only beneath its folder, and never through a link."""

import os
import struct
import tarfile
from pathlib import Path
from typing import IO, Protocol, cast

from agent_sandbox._config.inputs import DEEPEST

_BLOCK = 64 * 1024
_ZEROS = bytes(_BLOCK)
_RUN = struct.Struct("!II")
_MAX_MEMBERS = 2_000_000


class Sink(Protocol):
    def write(self, data: bytes, /) -> object: ...


class Source(Protocol):
    def read(self, size: int, /) -> bytes: ...


def pack(folder: Path, into: Sink) -> None:
    def without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        member.mtime = int(member.mtime)
        return member

    with tarfile.TarFile(
        mode="w", fileobj=cast(IO[bytes], _Onward(into)), copybufsize=_BLOCK
    ) as tar:
        for name in sorted(os.listdir(folder)):
            tar.add(folder / name, name, filter=without_owner)


def unpack(source: Source, folder: Path, *, links: bool) -> int:
    """Returns the bytes of its files. What `pack` never writes is an error."""
    folders, files, size = {""}, set(), 0
    folder.chmod(0o755)
    with tarfile.TarFile(fileobj=cast(IO[bytes], _Onward(source))) as tar:
        for count, member in enumerate(tar):
            parent, _, name = member.name.rpartition("/")
            is_plain = name not in ("", ".", "..") and member.name[0] != "/"
            if parent not in folders or not is_plain or count > _MAX_MEMBERS:
                raise ValueError("a name outside its folder")
            if member.name.count("/") > DEEPEST:  # a snapshot holds the inputs in a folder
                raise ValueError("folders that are too deep")
            if (path := folder / member.name).parent != folder / parent or os.path.lexists(path):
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


class _Onward:
    """What tarfile needs of a file, on a stream that only goes forward."""

    def __init__(self, stream: Sink | Source) -> None:
        self._stream, self._at = stream, 0

    def tell(self) -> int:
        return self._at

    def write(self, data: bytes) -> None:
        cast(Sink, self._stream).write(data)
        self._at += len(data)

    def read(self, size: int) -> bytes:
        if not 0 <= size <= 16 * _BLOCK:
            raise ValueError("an outsized header")
        self._at += len(data := cast(Source, self._stream).read(size))
        return data

    def seek(self, position: int) -> None:
        if position < self._at - 1:
            raise ValueError("members that overlap")
        while position > self._at and self.read(min(position - self._at, _BLOCK)):
            pass


class ZerosLeftOut:
    """Most of a guest's memory is empty. Each run is a count of empty bytes, a size, and data."""

    def __init__(self, into: Sink) -> None:
        self._into = into

    def write(self, data: bytes) -> None:
        self._into.write(_RUN.pack(_BLOCK, 0) if data == _ZEROS else _RUN.pack(0, len(data)) + data)


class ZerosPutBack:
    def __init__(self, source: Source) -> None:
        self._source, self._ready = source, b""

    def read(self, size: int) -> bytes:
        while len(self._ready) < size and len(run := self._source.read(_RUN.size)) == _RUN.size:
            zeros, length = _RUN.unpack(run)
            if max(zeros, length) > _BLOCK:
                raise ValueError("an outsized run")
            self._ready += _ZEROS[:zeros] + self._source.read(length)
        data, self._ready = self._ready[:size], self._ready[size:]
        return data
