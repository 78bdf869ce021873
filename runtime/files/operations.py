"""File operations for the host, done with the same permissions as the code has."""

import errno
import os
import shutil
import stat
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from itertools import islice

from agent_sandbox._protocol.frames import MAX_PAYLOAD
from agent_sandbox._protocol.messages import (
    Done,
    FileSize,
    ListFolder,
    MakeFolder,
    ReadFile,
    Remove,
    WriteFile,
)
from agent_sandbox._protocol.stream import Stream

from ..layout import WORKSPACE, as_user
from .listings import file_info, in_batches, walk


async def read(stream: Stream, request: ReadFile) -> None:
    with as_user():
        # Without O_NONBLOCK, opening a named pipe would block the whole program.
        fd = os.open(_absolute(request.path), os.O_RDONLY | os.O_NONBLOCK)
    try:
        status = os.fstat(fd)
        if stat.S_ISDIR(status.st_mode):
            raise OSError(errno.EISDIR, "")
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "")
        stream.write_message(FileSize(size=status.st_size))
        while data := os.read(fd, MAX_PAYLOAD):
            await stream.send(data)
        stream.write_reply(request, Done())
    finally:
        os.close(fd)


async def write(stream: Stream, request: WriteFile) -> None:
    await receive_file(stream, _absolute(request.path), request.executable, as_user)
    stream.write_reply(request, Done())


async def receive_file(
    stream: Stream,
    path: str,
    executable: bool,
    permissions: Callable[[], AbstractContextManager[None]],
) -> None:
    """Replace a file atomically, so that a transfer that fails leaves the old one whole."""
    with permissions():
        path = os.path.realpath(path)
        if os.path.isdir(path):
            raise OSError(errno.EISDIR, "")
        folder = os.path.dirname(path)
        os.makedirs(folder, exist_ok=True)
        mode = 0o755 if executable or os.access(path, os.X_OK) else 0o644
        partial = f"{folder}/.partial-{os.urandom(8).hex()}"
        fd = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with open(fd, "wb") as file:
            while data := await stream.receive_data():
                file.write(data)
        with permissions():
            os.rename(partial, path)
    except BaseException:
        with permissions(), suppress(OSError):
            os.unlink(partial)
        raise


async def list_folder(stream: Stream, request: ListFolder) -> None:
    with as_user():
        found = walk(_absolute(request.path), recursive=request.recursive)
        found = islice(found, request.max_entries + 1)
        entries = [file_info(path, status) for path, status in found]
    for batch in in_batches(entries):
        stream.write_message(batch)
        await stream.drain()
    stream.write_reply(request, Done())


async def make_folder(stream: Stream, request: MakeFolder) -> None:
    with as_user():
        os.makedirs(_absolute(request.path), exist_ok=True)
    stream.write_reply(request, Done())


async def remove(stream: Stream, request: Remove) -> None:
    path = _absolute(request.path)
    with as_user():
        if stat.S_ISDIR(os.lstat(path).st_mode):
            shutil.rmtree(path)
        else:
            os.unlink(path)
    stream.write_reply(request, Done())


def _absolute(path: str) -> str:
    return os.path.join(WORKSPACE, path)
