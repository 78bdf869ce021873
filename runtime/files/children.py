"""Work on many files. It blocks, so it gets a process of its own, and a pipe to the stream."""

import errno
import gc
import json
import os
import signal
import traceback
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import BinaryIO, Literal

from agent_sandbox._protocol.frames import MAX_PAYLOAD
from agent_sandbox._protocol.messages import FileSize
from agent_sandbox._protocol.stream import Stream

from ..layout import PRIVILEGED, USER_ID
from ..pipes import wait_until_readable, write_all

_Mode = Literal["rb", "wb"]
Work = Callable[[BinaryIO], None]


async def send_from(work: Work, stream: Stream) -> None:
    """Send what `work` writes."""
    stream.write_message(FileSize(size=0))
    async with _in_child_process(work, "wb") as pipe:
        while data := await _read(pipe):
            await stream.send(data)


async def receive_into(work: Work, stream: Stream) -> None:
    """Have `work` read what the host sends."""
    async with _in_child_process(work, "rb") as pipe:
        # The child reports why it stopped.
        with suppress(BrokenPipeError):
            while data := await stream.receive_data():
                await write_all(pipe, data)


def become_user() -> None:
    """From here on, the child can do nothing that the code could not."""
    if PRIVILEGED:
        os.setgroups([])
        os.setgid(USER_ID)
        os.setuid(USER_ID)


@asynccontextmanager
async def _in_child_process(work: Work, mode: _Mode) -> AsyncIterator[int]:
    """Run `work` on one end of a pipe, and yield the other."""
    if mode == "rb":
        child_end, our_end = os.pipe()
    else:
        our_end, child_end = os.pipe()
    status_reader, status_writer = os.pipe()
    if os.fork() == 0:
        try:
            # The collector might close the parent's files, whose numbers are about to be reused.
            gc.disable()
            signal.set_wakeup_fd(-1)
            close_all_but(child_end, status_writer)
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


def close_all_but(*kept: int) -> None:
    """A pipe that the child held open would never end for the process that reads it."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd > 2 and fd not in kept:
            with suppress(OSError):
                os.close(fd)


def _run_and_catch(work: Work, fd: int, mode: _Mode) -> tuple[int, str]:
    """Returns an error number, which is 0 for success, and a description of the error."""
    try:
        with open(fd, mode, MAX_PAYLOAD) as pipe:
            work(pipe)
    except Exception as error:
        number = getattr(error, "errno", None) or errno.EIO
        return number, traceback.format_exc()[-1000:]
    return 0, ""


async def _read(fd: int) -> bytes:
    await wait_until_readable(fd)
    return os.read(fd, MAX_PAYLOAD)
