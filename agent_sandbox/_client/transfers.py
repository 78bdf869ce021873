"""Moves one file's bytes to or from a guest, in flat memory and bounded time."""

import asyncio
import errno
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import BinaryIO

from agent_sandbox._client.guest import (
    ANSWER_SECONDS,
    Guest,
    GuestRefused,
    accepted,
    answer,
    deadline,
    field,
)
from agent_sandbox._client.listings import FileEntry, Listing
from agent_sandbox._errors import file_error
from agent_sandbox._protocol.frames import MAX_PAYLOAD, Kind, ProtocolError
from agent_sandbox._protocol.stream import Stream, StreamClosed

MAX_ENTRIES = 100_000
# The deadline grows with each byte, so a large file has time and a trickle does not. It is never
# further off than one answer may take, or a fast start would pay for an hour of silence.
_SLOWEST_BYTES_PER_SECOND = 256 * 1024
_REMEDIES = {
    errno.ENOSPC: " Remove files there, or raise the policy's disk_mb.",
    errno.EROFS: " Only /workspace, /outputs and /tmp can be written.",
    errno.EINVAL: " It is not a regular file.",
}


@asynccontextmanager
async def _transfer(
    guest: Guest, op: str, path: str, **fields: object
) -> AsyncIterator[tuple[Stream, Callable[[int], None]]]:
    def progressed(size: int) -> None:
        earned = (timer.when() or 0) + size / _SLOWEST_BYTES_PER_SECOND
        if not timer.expired():
            timer.reschedule(min(earned, asyncio.get_running_loop().time() + ANSWER_SECONDS))

    timer: asyncio.Timeout
    try:
        async with (
            guest.request(op, path=path, **fields) as stream,
            deadline(ANSWER_SECONDS) as timer,
        ):
            yield stream, progressed
    except GuestRefused as refusal:
        code = refusal.errno
        reason = f"{os.strerror(code)}.{_REMEDIES.get(code, '')}"
        verb = op.replace("_", " ")
        raise file_error(code, f"Cannot {verb} {path!r} in the sandbox: {reason}") from None


async def pull(guest: Guest, path: str, into: BinaryIO, most: int, op: str = "read") -> int:
    too_large = file_error(
        errno.EFBIG, f"Cannot {op} {path!r} in the sandbox: it is over the limit of {most} bytes."
    )
    async with _transfer(guest, op, path) as (stream, progressed):
        if field(await answer(stream), "size", int) > most:
            raise too_large
        size = 0
        while not isinstance(item := await stream.receive(), dict):
            if item is None or item[0] is not Kind.DATA:
                raise ProtocolError("a file that ended early")
            if (size := size + len(item[1])) > most:
                raise too_large
            into.write(item[1])
            progressed(len(item[1]))
        accepted(item)
    return size


async def push(
    guest: Guest, path: str, source: BinaryIO, *, executable: bool = False, op: str = "write"
) -> None:
    async with _transfer(guest, op, path, executable=executable) as (stream, progressed):
        try:
            while data := source.read(MAX_PAYLOAD):
                await stream.send(data)
                progressed(len(data))
            await stream.send(b"")
        except StreamClosed:
            pass  # its answer says why
        await answer(stream)


async def act(guest: Guest, op: str, path: str, **fields: object) -> None:
    async with _transfer(guest, op, path, **fields) as (stream, _):
        await answer(stream)


async def list_folder(guest: Guest, path: str, *, recursive: bool) -> list[FileEntry]:
    listing = Listing(MAX_ENTRIES)
    async with _transfer(guest, "list", path, recursive=recursive, most=MAX_ENTRIES) as (
        stream,
        _,
    ):
        while note := await answer(stream):
            listing.add(note)
    if listing.overflowed:
        message = f"{path!r} has more than {MAX_ENTRIES} entries. Pack it with tar first."
        raise file_error(errno.E2BIG, message)
    return sorted(listing.entries)
