"""A command that runs in the background."""

import asyncio
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from agent_sandbox._audit.events import request_fields
from agent_sandbox._bridge import arun, run, run_to_completion, schedule
from agent_sandbox._client.guest import Guest, GuestRefused
from agent_sandbox._errors import InvalidArgumentError
from agent_sandbox._protocol.frames import Kind
from agent_sandbox._protocol.messages import Attach, ListProcesses, Spawn, TerminalSize
from agent_sandbox._protocol.stream import Stream
from agent_sandbox._sandbox.execution import checked_command, gate_request_for, start_and_set_up
from agent_sandbox._sandbox.handle import Handle
from agent_sandbox._sandbox.process_pipes import ProcessInput
from agent_sandbox._sandbox.process_relay import Relay


class Process:
    """A command that `Sandbox.spawn` started. It has no time limit, and ends with its sandbox.

    Attributes:
        stdin: Its standard input.
        stdout: Its standard output.
        stderr: Its standard error. In a terminal it stays empty, and all output is in `stdout`.
    """

    def __init__(self, handle: Handle, relay: Relay, stream: Stream) -> None:
        # Holding the handle keeps the sandbox open for as long as the application has this.
        self._handle = handle
        self._relay = relay
        self.stdin = ProcessInput(stream)
        self.stdout = relay.outputs[Kind.DATA]
        self.stderr = relay.outputs[Kind.STDERR]

    @property
    def pid(self) -> int | None:
        """Its process id in the guest. None if the command could not be started."""
        return self._relay.pid or run(self._relay.wait_for_pid())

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

    def resize(self, columns: int, rows: int) -> None:
        """Change the size of the process's terminal.

        Args:
            columns: The new width.
            rows: The new height.

        Raises:
            InvalidArgumentError: It was spawned without `pty`.
        """
        run(self._resize(columns, rows))

    async def await_(self, timeout: float | None = None) -> int:
        """The async form of `wait`."""
        return await arun(self._relay.wait(timeout))

    async def akill(self) -> None:
        """The async form of `kill`."""
        await arun(self._relay.kill())

    async def aresize(self, columns: int, rows: int) -> None:
        """The async form of `resize`."""
        await arun(self._resize(columns, rows))

    async def _resize(self, columns: int, rows: int) -> None:
        if not self._relay.has_terminal:
            raise InvalidArgumentError("This process has no terminal. Spawn it with `pty`.")
        await self.stdin._resize(_terminal_size((columns, rows)))


@dataclass
class _Known:
    """The processes of one guest that have a stream, in the order in which they got it."""

    relays: list[Relay] = field(default_factory=list)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    def add(self, relay: Relay) -> Relay:
        self.relays.append(relay)
        relay.on_end(lambda _: self.relays.remove(relay))
        return relay


_known: WeakKeyDictionary[Guest, _Known] = WeakKeyDictionary()


async def spawn(
    handle: Handle, command: object, cwd: object, env: object, pty: object, user: object
) -> Process:
    session = handle.session
    terminal = None if pty is None else _terminal_size(pty)
    request = Spawn(command=checked_command(session, command, cwd, env, user), terminal=terminal)
    gate_request = gate_request_for(session, "spawn", request.command)
    await session.gatekeeper.require(gate_request)
    audit_log = session.audit_log
    capacity = session.config.policy.max_output_bytes

    async def work() -> Process:
        await start_and_set_up(session, handle.provisions)
        async with session.use() as guest:
            operation = await audit_log.begin("call", **request_fields(gate_request))
            relay = Relay(guest, request, capacity, has_terminal=terminal is not None)
            relay.on_end(lambda fields: audit_log.finish(operation, **fields))
            _known.setdefault(guest, _Known()).add(relay)
            return Process(handle, relay, await relay.stream())

    return await handle.change("the application's process", work)


async def running_processes(handle: Handle) -> list[Process]:
    """Those that a restored guest has brought along get a stream here."""
    session = handle.session
    capacity = session.config.policy.max_output_bytes
    async with session.use() as guest:
        known = _known.setdefault(guest, _Known())
        async with known.lock:
            try:
                listed = await guest.ask(ListProcesses())
            except GuestRefused as refusal:
                raise await guest.lose(f"it could not list its processes: {refusal}") from None
            for pid, has_terminal in listed.processes:
                relay = Relay(guest, Attach(pid=pid), capacity, has_terminal=has_terminal)
                # If the caller gave up, that would end a process which it did not start.
                await run_to_completion(known.add(relay).stream())
        relays = [relay for relay in known.relays if relay.exit_code is None]
        return [Process(handle, relay, await relay.stream()) for relay in relays]


def _terminal_size(pty: object) -> TerminalSize:
    match pty:
        case [int(columns), int(rows)] if 0 < min(columns, rows) <= max(columns, rows) < 2**16:
            return TerminalSize(columns=columns, rows=rows)
    raise InvalidArgumentError(
        f"A terminal's size is its columns and its rows, such as (80, 24), not {pty!r:.100}."
    )


async def aspawn(
    handle: Handle, command: object, cwd: object, env: object, pty: object, user: object
) -> Process:
    """From the caller's loop, which may give up just as the process has started."""
    process: Process | None = None

    async def start() -> Process:
        nonlocal process
        process = await spawn(handle, command, cwd, env, pty, user)
        return process

    async def undo() -> None:
        if process is not None:
            process._relay.abandon()

    try:
        return await arun(start())
    except asyncio.CancelledError:
        schedule(undo)
        raise
