"""Named pipes. Any language can open a path, while few can be handed a descriptor."""

import asyncio
import itertools
import os
from contextlib import suppress

from .layout import PRIVATE, USER_ID

READ_BYTES = 64 * 1024
_numbers = itertools.count()
_unused_paths: list[str] = []


def make_fifo() -> str:
    path = f"{PRIVATE}/pipe-{next(_numbers)}"
    os.mkfifo(path, 0o600)
    os.chown(path, USER_ID, USER_ID)
    return path


class OutputPipe:
    """A pipe that is reused from call to call, unless a process outlives its call and holds it."""

    def __init__(self) -> None:
        self.path = _unused_paths.pop() if _unused_paths else make_fifo()
        self.fd = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        # We hold this end too, so that the pipe never seems to end between two writers.
        self.write_end = os.open(self.path, os.O_WRONLY)
        self.ended = False

    def read(self, size: int = READ_BYTES) -> bytes:
        try:
            data = os.read(self.fd, size)
        except BlockingIOError:
            return b""
        self.ended = not data
        return data

    def release(self) -> None:
        os.close(self.write_end)
        self.read()
        if self.ended:
            os.close(self.fd)
            _unused_paths.append(self.path)
        else:
            # A background process still holds it, and would die of SIGPIPE if we closed it.
            os.unlink(self.path)
            asyncio.get_running_loop().add_reader(self.fd, self._discard)

    def _discard(self) -> None:
        self.read()
        if self.ended:
            asyncio.get_running_loop().remove_reader(self.fd)
            os.close(self.fd)


async def wait_until_readable(fd: int) -> None:
    loop = asyncio.get_running_loop()
    readable = asyncio.Event()
    loop.add_reader(fd, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(fd)


async def write_all(fd: int, data: bytes) -> None:
    """Write to a non-blocking pipe."""
    loop = asyncio.get_running_loop()
    rest = memoryview(data)
    while True:
        with suppress(BlockingIOError):
            written = os.write(fd, rest)
            rest = rest[written:]
        if not rest:
            return
        writable = asyncio.Event()
        loop.add_writer(fd, writable.set)
        try:
            await writable.wait()
        finally:
            loop.remove_writer(fd)
