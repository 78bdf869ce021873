"""Joins this process's standard streams to a guest's. Each side waits for a slow other."""

import asyncio
import os
import select
import signal
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from agent_sandbox._bridge import in_thread
from agent_sandbox._cli.endings import Stopped
from agent_sandbox._cli.escapes import PlainText
from agent_sandbox._client.capture import StreamName
from agent_sandbox._errors import host_files
from agent_sandbox._sandbox.process import Process
from agent_sandbox._sandbox.process_pipes import ProcessOutput

T = TypeVar("T")
Filter = Callable[[bytes], bytes]

STDIN, STDOUT, STDERR = 0, 1, 2
_PIECE = 256 * 1024
_COST_OF_A_PIECE = 128


def read_input() -> bytes:
    while True:
        try:
            return os.read(STDIN, _PIECE)
        except BlockingIOError:  # Node leaves its children's pipes non-blocking
            select.select([STDIN], [], [])
        except OSError:
            return b""


def write_all(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    with host_files("write the output", "Check where it is sent."):
        while rest:
            try:
                rest = rest[os.write(fd, rest) :]
            except BlockingIOError:
                select.select([], [fd], [])
            except ConnectionError:
                raise Stopped(signal.SIGPIPE) from None


def filter_for(fd: int) -> Filter:
    """A pipe or a file gets the very bytes, and a terminal only text."""
    return PlainText(redraws=True) if os.isatty(fd) else bytes


async def beside(work: Coroutine[Any, Any, T], *helpers: Coroutine[Any, Any, None]) -> T:
    """Do `work` while the helpers run. One of them that fails stops it."""
    tasks = [main := asyncio.create_task(work), *map(asyncio.create_task, helpers)]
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
    """For one call. It holds `capacity` bytes, so that a pager seldom uses up the call's time."""

    def __init__(self, capacity: int, *, shown: bool) -> None:
        self._room, self._shown = capacity, shown
        self._waiting: list[tuple[int, bytes]] = []
        self._filters = {fd: filter_for(fd) for fd in (STDOUT, STDERR)}
        self._changed = asyncio.Condition()

    async def read(self) -> bytes:
        with suppress(OSError):
            if os.tcgetpgrp(STDIN) != os.getpgrp():
                return b""  # a background job that reads its terminal is stopped
        return await in_thread(read_input)

    async def write(self, stream: StreamName, data: bytes) -> None:
        if self._shown:
            async with self._changed:
                await self._changed.wait_for(lambda: self._room > 0)
                self._waiting.append((STDOUT if stream == "stdout" else STDERR, data))
                self._room -= len(data) + _COST_OF_A_PIECE
                self._changed.notify_all()

    async def carry(self, call: Coroutine[Any, Any, T]) -> T:
        async def to_the_last_byte() -> T:
            outcome = await call
            async with self._changed:
                await self._changed.wait_for(lambda: not self._waiting)
            return outcome

        return await beside(to_the_last_byte(), self._deliver())

    async def _deliver(self) -> None:
        while True:
            async with self._changed:
                await self._changed.wait_for(lambda: self._waiting)
            await in_thread(self._write_out, batch := list(self._waiting))
            async with self._changed:
                del self._waiting[: len(batch)]
                self._room += sum(len(data) + _COST_OF_A_PIECE for _, data in batch)
                self._changed.notify_all()

    def _write_out(self, batch: list[tuple[int, bytes]]) -> None:
        for fd, data in batch:
            write_all(fd, self._filters[fd](data))


async def attach(process: Process, stdout: Filter, stderr: Filter) -> int:
    """Until the process ends and all of its output is written. Returns its exit code."""

    async def until_over() -> int:
        await asyncio.gather(
            _copy(process.stdout, STDOUT, stdout), _copy(process.stderr, STDERR, stderr)
        )
        return await process.await_()

    async def feed() -> None:
        while data := await in_thread(read_input):
            await process.stdin.awrite(data)
        await process.stdin.aclose()

    return await beside(until_over(), feed(), in_thread(_stop_when_nobody_reads))


async def _copy(source: ProcessOutput, fd: int, filtered: Filter) -> None:
    while data := await source.aread(_PIECE):
        await in_thread(write_all, fd, filtered(data))


def _stop_when_nobody_reads() -> None:
    """Or a quiet process would keep its sandbox for ever, after our own parent has died."""
    watch = select.poll()
    watch.register(STDOUT, 0)
    watch.poll()
    raise Stopped(signal.SIGPIPE)
