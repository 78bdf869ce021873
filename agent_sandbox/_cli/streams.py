"""Connects this process's standard streams to a guest's, with backpressure both ways."""

import asyncio
import errno
import os
import select
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from agent_sandbox._bridge import in_thread
from agent_sandbox._cli.escapes import PlainText
from agent_sandbox._cli.exit_codes import SIGPIPE, SignalExit
from agent_sandbox._client.capture import StreamName
from agent_sandbox._errors import host_files
from agent_sandbox._sandbox.process import Process
from agent_sandbox._sandbox.process_pipes import ProcessOutput

T = TypeVar("T")
Filter = Callable[[bytes], bytes]

STDIN = 0
STDOUT = 1
STDERR = 2
_CHUNK_BYTES = 256 * 1024
# Each buffered chunk is charged this much extra, which bounds the number of tiny chunks.
_CHUNK_OVERHEAD_BYTES = 128


def read_input() -> bytes:
    while True:
        try:
            return os.read(STDIN, _CHUNK_BYTES)
        except BlockingIOError:  # Node leaves its children's pipes non-blocking.
            select.select([STDIN], [], [])
        except OSError:
            return b""


def input_is_waiting() -> bool:
    """Whether a pipe or a file holds unread input. On Windows this cannot be told."""
    if sys.platform != "win32":
        import fcntl
        import termios

        with suppress(OSError):
            return not os.isatty(STDIN) and any(fcntl.ioctl(STDIN, termios.FIONREAD, bytes(4)))
    return False


def write_all(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    with host_files("write the output", "Check where it is sent."):
        while rest:
            try:
                written = _write(fd, rest)
                rest = rest[written:]
            except BlockingIOError:
                select.select([], [fd], [])
            except ConnectionError:
                raise SignalExit(SIGPIPE) from None


def _write(fd: int, data: memoryview) -> int:
    if sys.platform != "win32":
        return os.write(fd, data)
    try:
        # A file object gives a console its UTF-8 as text, where `os.write` would garble it.
        with open(fd, "wb", buffering=0, closefd=False) as file:
            return file.write(data)
    except OSError as error:
        if error.errno == errno.EINVAL:  # This is how Windows reports a closed pipe.
            raise BrokenPipeError from None
        raise


def filter_for(fd: int) -> Filter:
    """A pipe or a file gets the exact bytes, and a terminal gets only plain text."""
    return PlainText(redraws=True) if os.isatty(fd) else bytes


async def _run_with_helpers(work: Coroutine[Any, Any, T], *helpers: Coroutine[Any, Any, None]) -> T:
    """Await `work` while the helpers run. If a helper fails, `work` is cancelled."""
    main = asyncio.create_task(work)
    tasks = [main, *map(asyncio.create_task, helpers)]
    try:
        pending: set[asyncio.Task[Any]] = set(tasks)
        while not main.done():
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        return main.result()
    finally:
        for task in tasks:
            task.cancel()


class CallPipes:
    """One call's streams. It buffers `capacity` bytes, so a pager seldom causes a timeout."""

    def __init__(self, capacity: int, *, shown: bool) -> None:
        self._free_bytes = capacity
        self._shown = shown
        self._waiting: list[tuple[int, bytes]] = []
        self._filters = {fd: filter_for(fd) for fd in (STDOUT, STDERR)}
        self._changed = asyncio.Condition()

    async def read(self) -> bytes:
        with suppress(OSError):
            if sys.platform != "win32" and os.tcgetpgrp(STDIN) != os.getpgrp():
                return b""  # A background job would be suspended if it read its terminal.
        return await in_thread(read_input)

    async def write(self, stream: StreamName, data: bytes) -> None:
        if self._shown:
            async with self._changed:
                await self._changed.wait_for(lambda: self._free_bytes > 0)
                self._waiting.append((STDOUT if stream == "stdout" else STDERR, data))
                self._free_bytes -= len(data) + _CHUNK_OVERHEAD_BYTES
                self._changed.notify_all()

    async def stream(self, call: Coroutine[Any, Any, T]) -> T:
        async def call_and_flush() -> T:
            outcome = await call
            async with self._changed:
                await self._changed.wait_for(lambda: not self._waiting)
            return outcome

        return await _run_with_helpers(call_and_flush(), self._deliver())

    async def _deliver(self) -> None:
        while True:
            async with self._changed:
                await self._changed.wait_for(lambda: self._waiting)
            batch = list(self._waiting)
            await in_thread(self._write_out, batch)
            async with self._changed:
                del self._waiting[: len(batch)]
                self._free_bytes += sum(len(data) + _CHUNK_OVERHEAD_BYTES for _, data in batch)
                self._changed.notify_all()

    def _write_out(self, batch: list[tuple[int, bytes]]) -> None:
        for fd, data in batch:
            write_all(fd, self._filters[fd](data))


async def attach(process: Process, stdout: Filter, stderr: Filter) -> int:
    """Relay a process's streams until it ends and its output is written. Return its exit code."""

    async def copy_output_and_wait() -> int:
        await asyncio.gather(
            _copy(process.stdout, STDOUT, stdout), _copy(process.stderr, STDERR, stderr)
        )
        return await process.await_()

    async def feed() -> None:
        while data := await in_thread(read_input):
            await process.stdin.awrite(data)
        await process.stdin.aclose()

    return await _run_with_helpers(
        copy_output_and_wait(), feed(), in_thread(_stop_when_nobody_reads)
    )


async def _copy(source: ProcessOutput, fd: int, filtered: Filter) -> None:
    while data := await source.aread(_CHUNK_BYTES):
        await in_thread(write_all, fd, filtered(data))


def _stop_when_nobody_reads() -> None:
    """Exit when stdout closes. Otherwise a silent process would outlive our own parent."""
    # Windows has no poll, and that of macOS takes an open terminal for a closed one.
    if sys.platform == "linux":
        watch = select.poll()
        watch.register(STDOUT, 0)
        watch.poll()
        raise SignalExit(SIGPIPE)
