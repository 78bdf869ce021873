"""A command that runs in the background, with pipes to and from it."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from contextvars import Context

from agent_sandbox._audit.audit_log import fields_of_failure
from agent_sandbox._audit.events import request_fields
from agent_sandbox._bridge import arun, first_of, in_background, run, schedule
from agent_sandbox._client.guest import ANSWER_SECONDS, Guest, GuestRefused, field
from agent_sandbox._config import arguments
from agent_sandbox._errors import SandboxClosedError, SandboxLostError, SandboxTimeoutError
from agent_sandbox._protocol.frames import Kind, ProtocolError
from agent_sandbox._protocol.stream import ChannelBroken, Stream, StreamClosed
from agent_sandbox._sandbox.execution import command_request
from agent_sandbox._sandbox.handle import Handle

_KILLED = 137


class _Owned:
    """A forked child has the object, but neither the task nor the channel behind it."""

    def __init__(self) -> None:
        self._owner = os.getpid()

    def _check_owner(self) -> None:
        if self._owner != os.getpid():
            raise SandboxClosedError(
                "This command's sandbox belongs to the process that this one was forked from."
            )


class ProcessOutput(_Owned):
    """A pipe that holds `max_output_bytes`: when it is full, the process waits for a reader."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity
        self._buffer = bytearray()
        self._ended = False
        self._changed = asyncio.Event()

    def read(self, size: int = -1) -> bytes:
        """Up to `size` bytes, as soon as there are any; without one, all until the end.

        Neither this nor `readline` returns more than `max_output_bytes` at once.
        """
        return run(self._read(size))

    def readline(self) -> bytes:
        return run(self._readline())

    async def aread(self, size: int = -1) -> bytes:
        return await arun(self._read(size))

    async def areadline(self) -> bytes:
        return await arun(self._readline())

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.readline, b"")

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while line := await self.areadline():
            yield line

    async def _read(self, size: int) -> bytes:
        self._check_owner()
        size = arguments.of_type("size", size, int)
        enough = self._capacity if size < 0 else min(size, 1)
        while len(self._buffer) < enough and not self._ended:
            await self._change()
        return self._take(self._capacity if size < 0 else size)

    async def _readline(self) -> bytes:
        self._check_owner()
        while not (end := self._buffer.find(b"\n") + 1):
            if self._ended or len(self._buffer) >= self._capacity:
                break
            await self._change()
        return self._take(end or self._capacity)

    def _take(self, size: int) -> bytes:
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        self._changed.set()
        return data

    async def _add(self, data: bytes) -> None:
        while len(self._buffer) >= self._capacity and not self._ended:
            await self._change()
        if len(self._buffer) < self._capacity:
            self._buffer += data
        self._changed.set()

    def _end(self) -> None:
        self._ended = True
        self._changed.set()

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()


class ProcessInput(_Owned):
    """As with a pipe whose reader has gone, what is written after the process ends goes nowhere."""

    def __init__(self, stream: Stream) -> None:
        super().__init__()
        self._stream = stream

    def write(self, data: bytes | str) -> None:
        run(self._write(data))

    def close(self) -> None:
        run(self._send(b""))

    async def awrite(self, data: bytes | str) -> None:
        await arun(self._write(data))

    async def aclose(self) -> None:
        await arun(self._send(b""))

    async def _write(self, data: bytes | str) -> None:
        if content := arguments.content("data", data):
            await self._send(content)

    async def _resize(self, rows: int, columns: int) -> None:
        self._stream.write_note({"size": [rows, columns]})

    async def _send(self, content: bytes) -> None:
        self._check_owner()
        with suppress(StreamClosed, ChannelBroken):
            await self._stream.send(content)


class Process:
    """Made by `Sandbox.spawn`. It has no time limit, and ends with its sandbox at the latest."""

    def __init__(self, handle: Handle, relay: "_Relay", stream: Stream) -> None:
        self._handle, self._relay = handle, relay
        self.stdin = ProcessInput(stream)
        self.stdout, self.stderr = relay.outputs[Kind.DATA], relay.outputs[Kind.STDERR]

    @property
    def exit_code(self) -> int | None:
        """None while it runs. A process that was killed has 128 plus the signal's number."""
        return self._relay.exit_code

    def wait(self, timeout: float | None = None) -> int:
        return run(self._relay.wait(timeout))

    def kill(self) -> None:
        """End the process and all that it started."""
        run(self._relay.kill())

    async def await_(self, timeout: float | None = None) -> int:
        return await arun(self._relay.wait(timeout))

    async def akill(self) -> None:
        await arun(self._relay.kill())


class _Relay(_Owned):
    """The core's side of a process."""

    def __init__(self, guest: Guest, capacity: int, fields: dict[str, object]) -> None:
        super().__init__()
        self.outputs = {kind: ProcessOutput(capacity) for kind in (Kind.DATA, Kind.STDERR)}
        self.exit_code: int | None = None
        self._guest = guest
        self._opened: asyncio.Future[Stream] = asyncio.get_running_loop().create_future()
        self._task = in_background(self._carry(fields))

    async def stream(self) -> Stream:
        try:
            await first_of(self._opened, self._task)
        except asyncio.CancelledError:
            self.abandon()
            raise
        if not self._opened.done():
            self._task.result()
        return self._opened.result()

    def abandon(self) -> None:
        """For a process that its caller never got, and so could never end."""
        self._task.cancel()

    def when_over(self, report: Callable[[dict[str, object]], None]) -> None:
        def over(task: asyncio.Task[int]) -> None:
            if error := asyncio.CancelledError() if task.cancelled() else task.exception():
                report(fields_of_failure(error))
            else:
                report({"status": "error" if self.exit_code else "ok", "exit_code": self.exit_code})

        self._task.add_done_callback(over, context=Context())

    async def wait(self, timeout: float | None) -> int:
        self._check_owner()
        seconds = None if timeout is None else arguments.seconds(timeout, 0)
        if not (await asyncio.wait([self._task], timeout=seconds))[0]:
            raise SandboxTimeoutError(f"The process still runs after {timeout:g} s.")
        return self._task.result()

    async def kill(self) -> None:
        self._check_owner()
        with suppress(SandboxLostError, GuestRefused):
            await self._guest.ask("kill", stream=self._opened.result().id)
        if not (await asyncio.wait([self._task], timeout=1))[0]:
            self._end_outputs()  # or a full pipe would keep the exit code from arriving
        ended, _ = await asyncio.wait([self._task], timeout=ANSWER_SECONDS)
        if not ended and not self._guest.is_paused:
            await self._guest.close("it did not end a process that was killed")

    async def _carry(self, fields: dict[str, object]) -> int:
        exited = self._guest.machine.process.exited
        exited.add_done_callback(self._end_outputs)
        try:
            async with self._guest.request("spawn", **fields) as stream:
                self._opened.set_result(stream)
                while not isinstance(item := await stream.receive(), dict):
                    if item is None or item[0] not in self.outputs:
                        raise ProtocolError("a process that ended without an exit code")
                    await self.outputs[item[0]]._add(item[1])
                self.exit_code = field(item, "exit_code", int) % 256
        except SandboxLostError:
            if not self._opened.done():
                raise
            self.exit_code = _KILLED
        finally:
            exited.remove_done_callback(self._end_outputs)
            self._end_outputs()
        return self.exit_code

    def _end_outputs(self, *_: object) -> None:
        for output in self.outputs.values():
            output._end()


async def spawn(
    handle: Handle,
    command: object,
    cwd: object,
    env: object,
    terminal: tuple[int, int] | None = None,
) -> Process:
    """With `terminal`, its rows and columns, a list of words runs in a pseudo-terminal."""
    session = handle.session
    fields, request = command_request(session, "spawn", command, cwd, env)
    if terminal is not None:
        fields["terminal"] = terminal
    await session.require_permission(request)
    guest, audit_log = await session.guest(), session.audit_log
    operation = await audit_log.begin("call", **request_fields(request))
    relay = _Relay(guest, session.config.policy.max_output_bytes, fields)
    relay.when_over(lambda result: audit_log.finish(operation, **result))
    return Process(handle, relay, await relay.stream())


async def aspawn(handle: Handle, command: object, cwd: object, env: object) -> Process:
    """From the caller's loop, which may give up just as the process has started."""
    started: list[Process] = []

    async def start() -> Process:
        started.append(await spawn(handle, command, cwd, env))
        return started[0]

    async def undo() -> None:
        for process in started:
            process._relay.abandon()

    try:
        return await arun(start())
    except asyncio.CancelledError:
        schedule(undo)
        raise
