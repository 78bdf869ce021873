"""Moves files' bytes to or from a guest, in flat memory and bounded time."""

import asyncio
import errno
import os
import posixpath
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from typing import Any, BinaryIO, NamedTuple

from agent_sandbox._bridge import in_thread, run_to_completion
from agent_sandbox._client.deadlines import ANSWER_SECONDS, deadline
from agent_sandbox._client.guest import Guest, GuestRefused, as_reply, receive_reply
from agent_sandbox._client.listings import FileEntry, Listing
from agent_sandbox._errors import FileError, file_error
from agent_sandbox._protocol.codec import Message, ProtocolError
from agent_sandbox._protocol.frames import MAX_PAYLOAD, Kind
from agent_sandbox._protocol.messages import (
    AddInputFile,
    AddInputFolder,
    Done,
    FileBatch,
    FileSize,
    FileStatus,
    ListFolder,
    MarkApplied,
    Move,
    PackChanges,
    PackFiles,
    PublishInputs,
    ReadFile,
    Remove,
    Request,
    Stat,
    ToHost,
    UnpackFiles,
    UnpackTree,
    UnpackWorkspace,
    WriteFile,
)
from agent_sandbox._protocol.stream import Stream, StreamClosed

MAX_ENTRIES = 100_000
_MIN_BYTES_PER_SECOND = 256 * 1024
# This is the guest's number, which not every host has.
_ENODATA = 61
_REMEDIES = {
    errno.ENOSPC: " Remove files there, or raise the policy's disk_mb.",
    errno.EROFS: " Only /workspace, /outputs and /tmp can be written.",
    errno.EINVAL: " It is not a regular file.",
    errno.E2BIG: " Its .gitignore files have too many rules.",
    _ENODATA: " Its record of the workspace is gone, or it was saved without a workspace.",
}
_ACTIONS: dict[type[Request[Any]], str] = {
    ReadFile: "read",
    WriteFile: "write",
    ListFolder: "list",
    Stat: "look up",
    Move: "move",
    UnpackTree: "upload to",
    UnpackWorkspace: "copy the workspace",
    PackChanges: "collect the changes",
    MarkApplied: "record the applied changes",
    Remove: "remove",
    PackFiles: "pack the files",
    UnpackFiles: "unpack the files",
    AddInputFile: "add the input",
    AddInputFolder: "add the input",
    PublishInputs: "show the new inputs",
}


class _Transfer(NamedTuple):
    stream: Stream
    timer: asyncio.Timeout

    def progressed(self, size: int) -> None:
        """Extend the deadline, so that a large file has time and a trickle does not.

        It is never further off than one answer may take, or a fast start would pay for an hour of
        silence.
        """
        if not self.timer.expired():
            earned = (self.timer.when() or 0) + size / _MIN_BYTES_PER_SECOND
            latest = asyncio.get_running_loop().time() + ANSWER_SECONDS
            self.timer.reschedule(min(earned, latest))

    async def wait_for_source(self, pieces: Iterator[bytes]) -> bytes:
        """A slow source on the host is no fault of the guest's, so the deadline stands still."""
        loop = asyncio.get_running_loop()
        seconds_left = (self.timer.when() or 0) - loop.time()
        self.timer.reschedule(None)
        data: bytes = await run_to_completion(in_thread(next, pieces, b""))
        self.timer.reschedule(loop.time() + seconds_left)
        return data


async def pull(
    guest: Guest, request: ReadFile | PackFiles | PackChanges, into: BinaryIO, max_bytes: int
) -> int:
    """Returns the number of bytes."""
    too_large = _error(request, errno.EFBIG, f"it is over the limit of {max_bytes} bytes.")
    async with _transfer(guest, request) as transfer:
        announced = await receive_reply(transfer.stream, FileSize)
        if announced.size > max_bytes:
            raise too_large
        size = 0
        while True:
            item = await transfer.stream.receive()
            if isinstance(item, Message):
                as_reply(item, Done)
                return size
            if item is None or item.kind is not Kind.DATA:
                raise ProtocolError("a file that ended early")
            size += len(item.data)
            if size > max_bytes:
                raise too_large
            into.write(item.data)
            transfer.progressed(len(item.data))


async def pull_files(guest: Guest, into: BinaryIO, max_bytes: int) -> None:
    """The writable folders, as a tar that only a guest ever opens."""
    await pull(guest, PackFiles(max_bytes=max_bytes), into, max_bytes)


async def push(
    guest: Guest, request: WriteFile | AddInputFile | UnpackFiles, source: BinaryIO
) -> None:
    async with _transfer(guest, request) as transfer:
        # If the guest closes the stream early, its reply says why.
        with suppress(StreamClosed):
            while data := source.read(MAX_PAYLOAD):
                await transfer.stream.send(data)
                transfer.progressed(len(data))
            await transfer.stream.send(b"")
        await receive_reply(transfer.stream, Done)


async def push_pieces(
    guest: Guest,
    request: WriteFile | UnpackTree | UnpackWorkspace | MarkApplied,
    pieces: Iterator[bytes],
) -> int:
    """For a source that may block, and so is read on a thread. Returns the number of bytes."""
    size = 0
    async with _transfer(guest, request) as transfer:
        with suppress(StreamClosed):
            while data := await transfer.wait_for_source(pieces):
                await transfer.stream.send(data)
                size += len(data)
                # A small piece may hold many files, and each costs the guest time.
                transfer.progressed(max(len(data), MAX_PAYLOAD))
            await transfer.stream.send(b"")
        await receive_reply(transfer.stream, Done)
    return size


async def status_of(guest: Guest, path: str) -> FileEntry:
    async with _transfer(guest, Stat(path=path)) as transfer:
        status = await receive_reply(transfer.stream, FileStatus)
    name = posixpath.basename(path) or path
    return FileEntry._of(name, status.size, status.mode, status.mtime_ns)


async def perform(guest: Guest, request: Move | Remove | AddInputFolder | PublishInputs) -> None:
    """For a file operation that has no content."""
    async with _transfer(guest, request) as transfer:
        await receive_reply(transfer.stream, Done)


async def list_folder(guest: Guest, path: str, *, recursive: bool) -> list[FileEntry]:
    listing = Listing(MAX_ENTRIES)
    request = ListFolder(path=path, recursive=recursive, max_entries=MAX_ENTRIES)
    async with _transfer(guest, request) as transfer:
        while True:
            message = await transfer.stream.receive_message(ToHost)
            if isinstance(message, Done):
                break
            listing.add(as_reply(message, FileBatch))
    if listing.overflowed:
        problem = f"{path!r} has more than {MAX_ENTRIES} entries. Pack it with tar first."
        raise file_error(errno.E2BIG, problem)
    return sorted(listing.entries)


@asynccontextmanager
async def _transfer(guest: Guest, request: Request[Any]) -> AsyncIterator[_Transfer]:
    try:
        async with (
            guest.request(request) as stream,
            deadline(ANSWER_SECONDS, guest.machine.outages) as timer,
        ):
            yield _Transfer(stream, timer)
    except GuestRefused as refusal:
        remedy = _REMEDIES.get(refusal.errno, "")
        if isinstance(request, Move) and refusal.errno == errno.EINVAL:
            remedy = " A folder cannot move into itself."
        raise _error(request, refusal.errno, f"{os.strerror(refusal.errno)}.{remedy}") from None


def _error(request: Request[Any], code: int, reason: str) -> FileError:
    action = _ACTIONS[type(request)]
    if path := getattr(request, "path", None):
        action += f" {path!r}"
    return file_error(code, f"Cannot {action} in the sandbox: {reason}")
