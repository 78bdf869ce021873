"""Unpacks a stream of files, folders and links from the host, with their modes and times."""

import errno
import os
import stat
from collections.abc import Iterable, Iterator
from functools import partial
from typing import BinaryIO

from agent_sandbox._protocol import trees
from agent_sandbox._protocol.messages import Done, UnpackTree
from agent_sandbox._protocol.stream import Stream
from agent_sandbox._protocol.trees import Entry

from . import children

_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


async def unpack(stream: Stream, request: UnpackTree) -> None:
    await children.receive_into(partial(_unpack_all, request.path), stream)
    stream.write_reply(request, Done())


def _unpack_all(top: str, source: BinaryIO) -> None:
    for _ in unpacked(top, source):
        pass


def unpacked(top: str, source: BinaryIO) -> Iterator[tuple[str, str]]:
    """Yield each entry's path and version, once it is in place. Only a child process may."""
    children.become_user()
    os.makedirs(top, exist_ok=True)
    os.chdir(top)
    os.umask(0)
    new_folders = []
    while entry := trees.read_entry(source):
        content = trees.read_content(source, entry.size)
        if stat.S_ISREG(entry.mode):
            _place_file(entry, content)
        elif stat.S_ISLNK(entry.mode):
            _place_link(entry, b"".join(content))
        elif not os.path.isdir(entry.path):
            os.mkdir(entry.path, 0o755)
            new_folders.append(entry)
        yield entry.path, trees.read_version(source)
    # Filling a folder changes its time, and its own mode might have forbidden that.
    for entry in reversed(new_folders):
        os.utime(entry.path, ns=(entry.mtime_ns, entry.mtime_ns))
        os.chmod(entry.path, entry.mode & 0o777)


def _place_file(entry: Entry, content: Iterable[bytes]) -> None:
    """An earlier file is replaced in one step."""
    try:
        _create(entry.path, entry, content)
    except FileExistsError:
        path = os.path.realpath(entry.path)
        if os.path.isdir(path):
            raise OSError(errno.EISDIR, "") from None
        partial_path = partial_beside(path)
        _create(partial_path, entry, content)
        os.rename(partial_path, path)


def _create(path: str, entry: Entry, content: Iterable[bytes]) -> None:
    fd = os.open(path, _CREATE, entry.mode & 0o777)
    try:
        for data in content:
            while data:
                data = data[os.write(fd, data) :]
        os.utime(fd, ns=(entry.mtime_ns, entry.mtime_ns))
    except BaseException:
        os.unlink(path)
        raise
    finally:
        os.close(fd)


def _place_link(entry: Entry, target: bytes) -> None:
    if os.path.lexists(entry.path):
        os.unlink(entry.path)
    os.symlink(target, entry.path)
    os.utime(entry.path, ns=(entry.mtime_ns, entry.mtime_ns), follow_symlinks=False)


def partial_beside(path: str) -> str:
    return f"{os.path.dirname(path)}/.partial-{os.urandom(8).hex()}"
