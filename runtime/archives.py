"""The writable folders as a tar stream, for the portable part of a save."""

import asyncio
import errno
import json
import os
import traceback
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import BinaryIO

from agent_sandbox._protocol.frames import MAX_PAYLOAD, Note
from agent_sandbox._protocol.stream import Stream

from .layout import PRIVILEGED, USER_ID, WRITABLE
from .pipes import write_all


async def pack(stream: Stream, request: Note) -> None:
    stream.write_note({"size": 0})
    async with _in_a_child(_pack, "wb") as pipe:
        while data := await _read(pipe):
            await stream.send(data)
    stream.write_note({})


async def unpack(stream: Stream, request: Note) -> None:
    async with _in_a_child(_unpack, "rb") as pipe:
        while data := await stream.receive_data():
            with suppress(BrokenPipeError):  # the child says why
                await write_all(pipe, data)
    stream.write_note({})


def _pack(pipe: BinaryIO) -> None:
    import tarfile

    with tarfile.open(fileobj=pipe, mode="w|", bufsize=65536) as tar:
        for top in WRITABLE:
            for folder, folders, files in os.walk(top):
                for name in sorted((*folders, *files)):
                    with suppress(FileNotFoundError):  # a background process has just removed it
                        tar.add(os.path.join(folder, name), recursive=False)


def _unpack(pipe: BinaryIO) -> None:
    import tarfile

    if PRIVILEGED:  # so the archive can do nothing that the code could not
        os.setgroups([])
        os.setgid(USER_ID)
        os.setuid(USER_ID)
    with tarfile.open(fileobj=pipe, mode="r|", bufsize=65536) as tar:
        tar.extraction_filter = lambda member, _: member
        tar.extractall("/")


@asynccontextmanager
async def _in_a_child(work: Callable[[BinaryIO], None], mode: str) -> AsyncIterator[int]:
    """tarfile blocks, so it gets a process. This gives the other end of that process's pipe."""
    theirs, ours = os.pipe()[:: 1 if mode == "rb" else -1]
    verdict, report = os.pipe()
    if not os.fork():
        try:
            os.close(ours)
            os.write(report, json.dumps(_outcome(work, theirs, mode)).encode())
        finally:
            os._exit(0)
    for fd in (theirs, report):
        os.close(fd)
    try:
        try:
            os.set_blocking(ours, False)
            yield ours
        finally:
            os.close(ours)
        code, problem = json.loads(await _read(verdict) or f'[{errno.ENOMEM}, "it was killed"]')
    finally:
        os.close(verdict)
    if code:
        raise OSError(code, problem)


def _outcome(work: Callable[[BinaryIO], None], fd: int, mode: str) -> tuple[int, str]:
    try:
        with open(fd, mode) as pipe:
            work(pipe)  # type: ignore[arg-type]
    except Exception as error:
        return getattr(error, "errno", None) or errno.EIO, traceback.format_exc()[-1000:]
    return 0, ""


async def _read(fd: int) -> bytes:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(fd, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(fd)
    return os.read(fd, MAX_PAYLOAD)
