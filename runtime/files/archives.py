"""The writable folders as a tar stream, for the portable part of a save or a checkpoint."""

import errno
import io
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, BinaryIO

from agent_sandbox._protocol.messages import Done, FileSize, PackFiles, UnpackFiles
from agent_sandbox._protocol.stream import Stream

from ..layout import WRITABLE
from . import children

if TYPE_CHECKING:
    from tarfile import TarFile, TarInfo

_PAGE = 4096
# Less than a block of the archive, so that no step goes past a page's start.
_PADDING = " " * 500
_MIN_ALIGNED_BYTES = 4 * _PAGE
_FEW_ENTRIES = 32
_FEW_BYTES = 256 * 1024


async def pack(stream: Stream, request: PackFiles) -> None:
    small = _pack_if_small(request.max_bytes)
    if small is None:
        await children.send_from(partial(_pack, request.max_bytes), stream)
    else:
        stream.write_message(FileSize(size=0))
        await stream.send(small)
    stream.write_reply(request, Done())


async def unpack(stream: Stream, request: UnpackFiles) -> None:
    await children.receive_into(_unpack, stream)
    stream.write_reply(request, Done())


def _pack_if_small(max_bytes: int) -> bytes | None:
    """A few files are packed sooner than a child is forked, whose pages swell a checkpoint too."""
    archive = io.BytesIO()
    with suppress(OSError):
        if len(list(islice(_entries(WRITABLE), _FEW_ENTRIES))) < _FEW_ENTRIES:
            _pack(min(max_bytes, _FEW_BYTES), archive)
            return archive.getvalue()
    return None


def _entries(folders: Iterable[str]) -> Iterator[str]:
    """Unlike `os.walk`, this does not first list the whole of a folder."""
    for folder in folders:
        with os.scandir(folder) as entries:
            for entry in entries:
                yield entry.path
                if entry.is_dir(follow_symlinks=False):
                    yield from _entries([entry.path])


def _pack(max_bytes: int, pipe: BinaryIO) -> None:
    import tarfile

    with tarfile.open(fileobj=pipe, mode="w|", bufsize=65536) as tar:
        align = partial(_aligned, tar, max_bytes)
        for top in WRITABLE:
            for folder, folders, files in os.walk(top):
                for name in sorted(folders + files):
                    # A background process may have just removed it.
                    with suppress(FileNotFoundError):
                        tar.add(os.path.join(folder, name), recursive=False, filter=align)


def _aligned(tar: "TarFile", max_bytes: int, member: "TarInfo") -> "TarInfo":
    """Pad a header so that the content starts on a page, which a checkpoint then stores only once.

    That is done for each large file, and for one in some thirty of the others. So a change in one
    small file's size moves only a few others.
    """
    if tar.offset + member.size > max_bytes:
        raise OSError(errno.EFBIG, member.name)
    if member.size >= _MIN_ALIGNED_BYTES or zlib.crc32(os.fsencode(member.name)) % 32 == 0:
        member.pax_headers = {"comment": ""}
        while (tar.offset + len(member.tobuf(tar.format, tar.encoding, tar.errors))) % _PAGE:
            member.pax_headers = {"comment": member.pax_headers["comment"] + _PADDING}
    return member


def _unpack(pipe: BinaryIO) -> None:
    import tarfile

    children.become_user()
    with tarfile.open(fileobj=pipe, mode="r|", bufsize=65536) as tar:
        tar.extraction_filter = lambda member, _: member
        tar.extractall("/")
