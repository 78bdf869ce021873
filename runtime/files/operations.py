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
    FileStatus,
    ListFolder,
    Move,
    ReadFile,
    Remove,
    Stat,
    WriteFile,
)
from agent_sandbox._protocol.stream import Stream

from ..layout import WORKSPACE, as_user
from .listings import file_info, in_batches, walk
from .trees import partial_beside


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
    await receive_file(stream, _absolute(request.path), 0o644, as_user)
    stream.write_reply(request, Done())


async def receive_file(
    stream: Stream,
    path: str,
    mode: int,
    permissions: Callable[[], AbstractContextManager[None]],
) -> None:
    """Replace a file atomically, so that a transfer that fails leaves the old one whole.

    `mode` is for a new file.
    """
    with permissions():
        path = os.path.realpath(path)
        with suppress(FileNotFoundError):
            mode = _mode_to_keep(os.stat(path))
        os.makedirs(os.path.dirname(path), exist_ok=True)
        partial = partial_beside(path)
        fd = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with open(fd, "wb") as file:
            with permissions():
                os.fchmod(fd, mode)
            while data := await stream.receive_data():
                file.write(data)
        with permissions():
            os.rename(partial, path)
    except BaseException:
        with permissions(), suppress(OSError):
            os.unlink(partial)
        raise


def _mode_to_keep(status: os.stat_result) -> int:
    """Raises where a program could not open the file to write it."""
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, "")
    if not status.st_mode & stat.S_IWUSR:
        raise OSError(errno.EACCES, "")
    return status.st_mode & 0o777


async def status_of(stream: Stream, request: Stat) -> None:
    with as_user():
        _, size, mode, mtime_ns = file_info("", os.lstat(_absolute(request.path)))
    stream.write_reply(request, FileStatus(size=size, mode=mode, mtime_ns=mtime_ns))


async def list_folder(stream: Stream, request: ListFolder) -> None:
    with as_user():
        found = walk(_absolute(request.path), recursive=request.recursive)
        found = islice(found, request.max_entries + 1)
        entries = [file_info(path, status) for path, status in found]
    for batch in in_batches(entries):
        stream.write_message(batch)
        await stream.drain()
    stream.write_reply(request, Done())


async def move(stream: Stream, request: Move) -> None:
    source = _absolute(request.path)
    target = _absolute(request.target)
    with as_user():
        # Without a source, no folder must be made.
        os.lstat(source)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        try:
            os.rename(source, target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            _move_between_mounts(source, target)
    stream.write_reply(request, Done())


def _move_between_mounts(source: str, target: str) -> None:
    """The source goes last, so that a failure loses nothing."""
    if not os.stat(os.path.dirname(source)).st_mode & stat.S_IWUSR:
        raise OSError(errno.EACCES, "")
    if os.statvfs(os.path.dirname(source)).f_flag & os.ST_RDONLY:
        raise OSError(errno.EROFS, "")
    partial = partial_beside(target)
    try:
        if stat.S_ISDIR(os.lstat(source).st_mode):
            shutil.copytree(source, partial, symlinks=True)
        else:
            shutil.copy2(source, partial, follow_symlinks=False)
        os.rename(partial, target)
    except OSError:
        with suppress(OSError):
            _remove(partial)
        raise
    _remove(source)


async def remove(stream: Stream, request: Remove) -> None:
    with as_user():
        _remove(_absolute(request.path))
    stream.write_reply(request, Done())


def _remove(path: str) -> None:
    if stat.S_ISDIR(os.lstat(path).st_mode):
        shutil.rmtree(path)
    else:
        os.unlink(path)


def _absolute(path: str) -> str:
    return os.path.join(WORKSPACE, path)
