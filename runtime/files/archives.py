"""The writable folders as a tar stream, for the portable part of a save or a checkpoint."""

import errno
import json
import os
import traceback
import zlib
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, BinaryIO, Literal

from agent_sandbox._protocol.frames import MAX_PAYLOAD
from agent_sandbox._protocol.messages import Done, FileSize, PackFiles, UnpackFiles
from agent_sandbox._protocol.stream import Stream

from ..layout import PRIVILEGED, USER_ID, WRITABLE
from ..pipes import wait_until_readable, write_all

if TYPE_CHECKING:
    from tarfile import TarFile, TarInfo

_Mode = Literal["rb", "wb"]
_PAGE = 4096
# Less than a block of the archive, so that no step goes past a page's start.
_PADDING = " " * 500
_MIN_ALIGNED_BYTES = 4 * _PAGE


async def pack(stream: Stream, request: PackFiles) -> None:
    stream.write_message(FileSize(size=0))
    async with _in_child_process(partial(_pack, request.max_bytes), "wb") as pipe:
        while data := await _read(pipe):
            await stream.send(data)
    stream.write_reply(request, Done())


async def unpack(stream: Stream, request: UnpackFiles) -> None:
    async with _in_child_process(_unpack, "rb") as pipe:
        while data := await stream.receive_data():
            with suppress(BrokenPipeError):  # The child reports why it stopped.
                await write_all(pipe, data)
    stream.write_reply(request, Done())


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

    if PRIVILEGED:
        # As the code's user, the archive can do nothing that the code could not.
        os.setgroups([])
        os.setgid(USER_ID)
        os.setuid(USER_ID)
    with tarfile.open(fileobj=pipe, mode="r|", bufsize=65536) as tar:
        tar.extraction_filter = lambda member, _: member
        tar.extractall("/")


@asynccontextmanager
async def _in_child_process(work: Callable[[BinaryIO], None], mode: _Mode) -> AsyncIterator[int]:
    """Run `work` on one end of a pipe and yield the other. It gets a process because it blocks."""
    if mode == "rb":
        child_end, our_end = os.pipe()
    else:
        our_end, child_end = os.pipe()
    status_reader, status_writer = os.pipe()
    if os.fork() == 0:
        try:
            os.close(our_end)
            status = _run_and_catch(work, child_end, mode)
            os.write(status_writer, json.dumps(status).encode())
        finally:
            os._exit(0)
    os.close(child_end)
    os.close(status_writer)
    try:
        try:
            os.set_blocking(our_end, False)
            yield our_end
        finally:
            os.close(our_end)
        encoded_status = await _read(status_reader)
    finally:
        os.close(status_reader)
    if not encoded_status:
        raise OSError(errno.ENOMEM, "it was killed")
    number, problem = json.loads(encoded_status)
    if number:
        raise OSError(number, problem)


def _run_and_catch(work: Callable[[BinaryIO], None], fd: int, mode: _Mode) -> tuple[int, str]:
    """Returns an error number, which is 0 for success, and a description of the error."""
    try:
        with open(fd, mode) as pipe:
            work(pipe)
    except Exception as error:
        number = getattr(error, "errno", None) or errno.EIO
        return number, traceback.format_exc()[-1000:]
    return 0, ""


async def _read(fd: int) -> bytes:
    await wait_until_readable(fd)
    return os.read(fd, MAX_PAYLOAD)
