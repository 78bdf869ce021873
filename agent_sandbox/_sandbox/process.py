"""A command that runs in the background."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context

from agent_sandbox._audit.audit_log import failure_fields
from agent_sandbox._audit.events import Event, request_fields
from agent_sandbox._bridge import arun, first_of, in_background, run, schedule
from agent_sandbox._client.deadlines import ANSWER_SECONDS
from agent_sandbox._client.guest import Guest, GuestRefused
from agent_sandbox._config import arguments
from agent_sandbox._errors import SandboxLostError, SandboxTimeoutError
from agent_sandbox._protocol.codec import ProtocolError
from agent_sandbox._protocol.frames import Kind
from agent_sandbox._protocol.messages import Kill, ProcessExited, Spawn, TerminalSize
from agent_sandbox._protocol.stream import Chunk, Stream
from agent_sandbox._sandbox.execution import checked_command, gate_request_for, start_and_set_up
from agent_sandbox._sandbox.handle import Handle
from agent_sandbox._sandbox.process_pipes import BoundToHostProcess, ProcessInput, ProcessOutput

_KILLED_EXIT_CODE = 137
_DRAIN_SECONDS = 1


class Process:
    """A command that `Sandbox.spawn` started. It has no time limit, and ends with its sandbox.

    Attributes:
        stdin: Its standard input.
        stdout: Its standard output.
        stderr: Its standard error.
    """

    def __init__(self, handle: Handle, relay: "_Relay", stream: Stream) -> None:
        # Holding the handle keeps the sandbox open for as long as the application has this.
        self._handle = handle
        self._relay = relay
        self.stdin = ProcessInput(stream)
        self.stdout = relay.outputs[Kind.DATA]
        self.stderr = relay.outputs[Kind.STDERR]

    @property
    def exit_code(self) -> int | None:
        """None while it runs. A process that was killed has 128 plus the signal's number."""
        return self._relay.exit_code

    def wait(self, timeout: float | None = None) -> int:
        """Wait for the process to end.

        Args:
            timeout: The most seconds to wait. By default there is no limit.

        Returns:
            Its exit code.

        Raises:
            SandboxTimeoutError: It still runs after `timeout`. It is not killed.
        """
        return run(self._relay.wait(timeout))

    def kill(self) -> None:
        """End the process and all that it started. If it has ended, this does nothing."""
        run(self._relay.kill())

    async def await_(self, timeout: float | None = None) -> int:
        """The async form of `wait`."""
        return await arun(self._relay.wait(timeout))

    async def akill(self) -> None:
        """The async form of `kill`."""
        await arun(self._relay.kill())


class _Relay(BoundToHostProcess):
    """The core's side of a process: a task that reads its stream until it exits."""

    def __init__(self, guest: Guest, request: Spawn, pipe_capacity: int) -> None:
        super().__init__()
        self.outputs = {kind: ProcessOutput(pipe_capacity) for kind in (Kind.DATA, Kind.STDERR)}
        self.exit_code: int | None = None
        self._guest = guest
        self._opened: asyncio.Future[Stream] = asyncio.get_running_loop().create_future()
        self._task = in_background(self._run(request))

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

    def on_end(self, report: Callable[[Event], None]) -> None:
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

    async def _run(self, request: Spawn) -> int:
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


async def spawn(
    handle: Handle, command: object, cwd: object, env: object, terminal: TerminalSize | None = None
) -> Process:
    """With `terminal`, the command must be a list, and runs in a pseudo-terminal of that size."""
    session = handle.session
    request = Spawn(command=checked_command(session, command, cwd, env), terminal=terminal)
    gate_request = gate_request_for(session, "spawn", request.command)
    await session.gatekeeper.require(gate_request)
    audit_log = session.audit_log

    async def work() -> Process:
        await start_and_set_up(session, handle.provisions)
        async with session.use() as guest:
            operation = await audit_log.begin("call", **request_fields(gate_request))
            relay = _Relay(guest, request, session.config.policy.max_output_bytes)
            relay.on_end(lambda fields: audit_log.finish(operation, **fields))
            return Process(handle, relay, await relay.stream())

    return await handle.change("the application's process", work)


async def aspawn(handle: Handle, command: object, cwd: object, env: object) -> Process:
    """From the caller's loop, which may give up just as the process has started."""
    process: Process | None = None

    async def start() -> Process:
        nonlocal process
        process = await spawn(handle, command, cwd, env)
        return process

    async def undo() -> None:
        if process is not None:
            process._relay.abandon()

    try:
        return await arun(start())
    except asyncio.CancelledError:
        schedule(undo)
        raise
