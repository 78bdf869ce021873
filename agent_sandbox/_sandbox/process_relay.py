"""The core's side of a background process."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from typing import Any

from agent_sandbox._audit.audit_log import failure_fields
from agent_sandbox._audit.events import Event
from agent_sandbox._bridge import first_of, in_background
from agent_sandbox._client.deadlines import ANSWER_SECONDS
from agent_sandbox._client.guest import Guest, GuestRefused
from agent_sandbox._config import arguments
from agent_sandbox._errors import SandboxLostError, SandboxTimeoutError
from agent_sandbox._protocol.codec import ProtocolError
from agent_sandbox._protocol.frames import Kind
from agent_sandbox._protocol.messages import Attach, Kill, ProcessExited, ProcessId, Spawn
from agent_sandbox._protocol.stream import Chunk, Stream
from agent_sandbox._sandbox.process_pipes import BoundToHostProcess, ProcessOutput

_KILLED_EXIT_CODE = 137
_DRAIN_SECONDS = 1


class Relay(BoundToHostProcess):
    """A task that reads a process's stream until it exits."""

    def __init__(
        self, guest: Guest, request: Spawn | Attach, pipe_capacity: int, *, has_terminal: bool
    ) -> None:
        super().__init__()
        self.outputs = {kind: ProcessOutput(pipe_capacity) for kind in (Kind.DATA, Kind.STDERR)}
        self.exit_code: int | None = None
        self.has_terminal = has_terminal
        self.pid = request.pid if isinstance(request, Attach) else None
        self._guest = guest
        loop = asyncio.get_running_loop()
        self._opened: asyncio.Future[Stream] = loop.create_future()
        self._started: asyncio.Future[None] = loop.create_future()
        self._task = in_background(self._run(request))

    async def wait_for_pid(self) -> int | None:
        self._check_not_forked()
        while not (self._started.done() or self._task.done()):
            events: list[asyncio.Future[Any]] = [self._started, self._task]
            await asyncio.wait(events, timeout=ANSWER_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if not (self._started.done() or self._task.done() or self._guest.is_paused):
                raise await self._guest.lose("it stopped answering")
        return self.pid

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
        """End a process that its caller never got, and so could never end."""
        self._task.cancel()

    def on_end(self, report: Callable[[Event], object]) -> None:
        """Have `report` called with the fields of the audit's result event."""
        self._task.add_done_callback(lambda _: report(self._result_fields()), context=Context())

    async def wait(self, timeout: float | None) -> int:
        self._check_not_forked()
        seconds = None if timeout is None else arguments.seconds(timeout, 0)
        if not await self._ends_within(seconds):
            raise SandboxTimeoutError(f"The process still runs after {timeout:g} s.")
        return self._task.result()

    async def kill(self) -> None:
        self._check_not_forked()
        with suppress(SandboxLostError, GuestRefused):
            await self._guest.ask(Kill(stream=self._opened.result().id))
        if not await self._ends_within(_DRAIN_SECONDS):
            # A full pipe would keep the exit code from arriving.
            self._end_outputs()
        if not await self._ends_within(ANSWER_SECONDS) and not self._guest.is_paused:
            await self._guest.close("it did not end a process that was killed")

    async def _ends_within(self, seconds: float | None) -> bool:
        await asyncio.wait([self._task], timeout=seconds)
        return self._task.done()

    async def _run(self, request: Spawn | Attach) -> int:
        guest_exited = self._guest.machine.process.exited
        guest_exited.add_done_callback(self._end_outputs)
        try:
            async with self._guest.request(request) as stream:
                self._opened.set_result(stream)
                self.exit_code = await self._read_to_the_end(stream)
        except SandboxLostError:
            if not self._opened.done():
                raise
            self.exit_code = _KILLED_EXIT_CODE
        finally:
            guest_exited.remove_done_callback(self._end_outputs)
            self._end_outputs()
        return self.exit_code

    async def _read_to_the_end(self, stream: Stream) -> int:
        while True:
            item = await stream.receive()
            if isinstance(item, ProcessExited):
                return item.exit_code
            if isinstance(item, ProcessId) and not self._started.done():
                self.pid = item.pid
                self._started.set_result(None)
                continue
            if not isinstance(item, Chunk) or item.kind not in self.outputs:
                raise ProtocolError("a process that ended without an exit code")
            await self.outputs[item.kind]._add(item.data)

    def _result_fields(self) -> Event:
        if self._task.cancelled():
            return failure_fields(asyncio.CancelledError())
        if error := self._task.exception():
            return failure_fields(error)
        return {"status": "error" if self.exit_code else "ok", "exit_code": self.exit_code}

    def _end_outputs(self, *_: object) -> None:
        for output in self.outputs.values():
            output._end()
