"""A running guest: a machine, and the channel to the program in it. Nothing it says is trusted."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path
from typing import Self, TypeVar

from agent_sandbox._backends.base import Freezable, Machine, MachineFailed, Pausable
from agent_sandbox._bridge import in_background, run_to_completion
from agent_sandbox._cache.cache import writing_cache
from agent_sandbox._client.activity import Activity
from agent_sandbox._client.deadlines import (
    ANSWER_SECONDS,
    START_SECONDS,
    DeadlineMissed,
    deadline,
)
from agent_sandbox._client.idle_freeze import FREEZE_AFTER_SECONDS, IdleFreezer
from agent_sandbox._client.state_loss import lost_error
from agent_sandbox._errors import InvalidArgumentError, SandboxLostError
from agent_sandbox._protocol.byte_stream import ByteStream
from agent_sandbox._protocol.channel import HostChannel
from agent_sandbox._protocol.codec import ProtocolError, encode_message
from agent_sandbox._protocol.frames import Kind
from agent_sandbox._protocol.messages import (
    MAX_MESSAGE_BYTES_TO_GUEST,
    Attach,
    AwaitBalloon,
    CheckIdle,
    CheckJobs,
    CheckMemory,
    Configure,
    Connect,
    Done,
    Failure,
    Kill,
    RelieveMemory,
    Request,
    Spawn,
    ToHost,
)
from agent_sandbox._protocol.stream import ChannelBroken, Stream, StreamClosed

Reply = TypeVar("Reply", bound=ToHost)
OnStream = Callable[[Stream], object] | None

# Well below the channel's own bound, which also counts closed streams and ends the guest.
MAX_REQUESTS = 2048
# These have no end that a snapshot or a pause could wait for.
_LONG_LIVED = (Spawn, Attach, Connect)
# These are sent only to an idle guest, and leave it so.
_IDLE_CHORES = (CheckIdle, CheckMemory, AwaitBalloon)
# The application did not ask for these, so they neither keep a sandbox alive nor use its quota.
_HOUSEKEEPING = (RelieveMemory, CheckJobs, *_IDLE_CHORES)
_NEVER_REFUSED = (Kill, *_HOUSEKEEPING)
_MAX_PROBLEM_LENGTH = 2000
_CHECK_JOBS_SECONDS = 5.0


class GuestRefused(Exception):
    """The guest program answered a request with an error number."""

    def __init__(self, failure: Failure) -> None:
        problem = failure.problem[-_MAX_PROBLEM_LENGTH:]
        super().__init__("".join(c for c in problem if c.isprintable() or c == "\n"))
        self.errno = failure.errno


class Guest:
    byte_stream: ByteStream

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.channel = HostChannel(os.urandom(16).hex())
        self.channel.on_broken = self._channel_broke
        self.activity = Activity()
        """Its own while it is warm, and then its sandbox's."""
        self.on_change: Callable[[], object] = lambda: None
        """Called when `lost` or `is_paused` has changed."""
        self.on_use: Callable[[], object] = lambda: None
        """Called before it is sent a request, paused or snapshotted."""
        self.configured_with: Configure | None = None
        """What it was sent while it was warm, if that can stand in for its sandbox's request."""
        self.added_input_bytes = 0
        self.is_paused = False
        self._relieving_memory: asyncio.Task[Done] | None = None
        self._freezer: IdleFreezer | None = None
        self._open_requests = 0
        self._open_calls = 0
        self._discounted_messages = 0
        self._calls_ended = asyncio.Event()
        self._exclusive = asyncio.Lock()

    @classmethod
    async def start(
        cls, machine: Machine, snapshot: Path | None, on_stream: OnStream = None
    ) -> Self:
        guest = cls(machine)
        guest.channel.on_stream = on_stream
        try:
            await machine.place()
            async with asyncio.timeout(START_SECONDS):
                with writing_cache():
                    guest.connect(await machine.start(snapshot))
        except BaseException:
            await guest.close()
            raise
        machine.process.on_memory_pressure = guest._relieve_memory
        machine.process.exited.add_done_callback(lambda _: guest.channel.abort("it was killed"))
        return guest

    @property
    def lost(self) -> bool:
        return self.channel.broken is not None

    @property
    def ran_out_of_memory(self) -> bool:
        exited = self.machine.process.exited
        return exited.done() and exited.result().out_of_memory

    @property
    def loss_reason(self) -> str:
        if self.ran_out_of_memory:
            return "it ran out of memory"
        return self._exit_reason or self.channel.broken or ""

    @property
    def _exit_reason(self) -> str | None:
        exited = self.machine.process.exited
        return exited.result().reason if exited.done() else None

    @property
    def can_be_stopped(self) -> bool:
        """Whether it is idle, and has no connection out that a freeze or a suspension would cut."""
        return self.activity.is_idle and not self.channel.peer_streams

    @property
    def message_count(self) -> int:
        """How many have passed that could have changed it."""
        return self.channel.messages - self._discounted_messages

    @property
    def is_between_calls(self) -> bool:
        """Whether it is running, and has nothing under way but processes and connections."""
        return not (self._open_calls or self._exclusive.locked() or self.is_paused)

    def discount_exchange(self) -> None:
        """Leave a request and its reply out of `message_count`, since they changed nothing."""
        self._discounted_messages += 2

    def connect(self, byte_stream: ByteStream) -> None:
        self.byte_stream = byte_stream
        self.channel.connect(byte_stream)

    def freeze_when_idle(self) -> None:
        if self._freezer is None and isinstance(self.machine, Freezable) and not self.lost:
            self._freezer = IdleFreezer(self.machine, self._host_is_quiet, self._guest_is_waiting)

    def expect_request(self) -> None:
        """Start to thaw it, without waiting."""
        self._thaw()

    async def close(self, reason: str = "it was closed") -> None:
        self.channel.abort(reason)
        await self.machine.close()

    async def lose(self, reason: str) -> SandboxLostError:
        """End the guest, and return the error to raise. An earlier reason wins."""
        await self.close(reason)
        return lost_error(self._exit_reason or self.channel.broken or reason)

    async def ask(self, request: Request[Reply], *, seconds: float = ANSWER_SECONDS) -> Reply:
        async with self.request(request) as stream, deadline(seconds, self.machine.outages):
            return await receive_reply(stream, request.reply_type)

    @asynccontextmanager
    async def request(self, request: Request[Reply]) -> AsyncIterator[Stream]:
        """A stream for one request. A guest that breaks the protocol or a deadline is ended."""
        payload = _encode(request)
        is_use = not isinstance(request, _HOUSEKEEPING)
        is_call = not isinstance(request, _LONG_LIVED)
        with self.activity if is_use else nullcontext():
            await self._admit(request)
            self._open_requests += is_use
            self._open_calls += is_call
            try:
                with self.channel.open() as stream:
                    stream.write(Kind.MESSAGE, payload)
                    yield stream
            except DeadlineMissed:
                raise await self.lose("it stopped answering") from None
            except (ProtocolError, StreamClosed, ChannelBroken) as error:
                violation = str(error) or "a stream that ended early"
                raise await self.lose(f"it broke the protocol with {violation}") from None
            finally:
                self._open_requests -= is_use
                self._open_calls -= is_call
                if not self._open_calls:
                    self._calls_ended.set()

    @asynccontextmanager
    async def exclusive(self) -> AsyncIterator[None]:
        """Wait until no call is under way, and make new ones wait until the block ends."""
        self.on_use()
        while True:
            async with self._exclusive:
                if not self._open_calls:
                    self._thaw()
                    yield
                    return
                self._calls_ended.clear()
            await self._calls_ended.wait()

    @asynccontextmanager
    async def between_snapshots(self) -> AsyncIterator[None]:
        """For changes to a running machine. Calls under way go on, and new ones wait."""
        async with self._exclusive:
            self._thaw()
            await self.set_paused(False)
            yield

    async def has_jobs(self) -> bool:
        """Whether the code has left a process or a thread at work. A guest may lie either way."""
        if self.is_paused or (self._freezer is not None and self._freezer.is_frozen):
            return False
        try:
            # A full pool may be waiting, and a guest that is slow to answer is busy.
            async with asyncio.timeout(_CHECK_JOBS_SECONDS):
                status = await self.ask(CheckJobs())
        except TimeoutError:
            return True
        self.discount_exchange()
        return status.has_jobs

    async def pause(self) -> None:
        async with self.exclusive():
            await run_to_completion(self.set_paused(True))

    async def resume(self) -> None:
        async with self._exclusive:
            if self.is_paused:
                self._thaw()
                await run_to_completion(self.set_paused(False))

    async def set_paused(self, paused: bool) -> None:
        """Call this only within `exclusive` or `between_snapshots`."""
        if paused == self.is_paused:
            return
        if not self.lost:
            assert isinstance(self.machine, Pausable)
            change = self.machine.pause if paused else self.machine.resume
            try:
                async with deadline(ANSWER_SECONDS):
                    await change()
            except (MachineFailed, DeadlineMissed):
                raise await self.lose("it could not be paused or resumed") from None
        self.is_paused = paused
        self.on_change()

    async def _admit(self, request: Request[Reply]) -> None:
        """Return once the guest can take the request."""
        if not isinstance(request, _IDLE_CHORES):
            self._thaw()
        if self.is_paused or self._exclusive.locked():
            await self.resume()
        if self._open_requests >= MAX_REQUESTS and not isinstance(request, _NEVER_REFUSED):
            raise InvalidArgumentError(
                f"This sandbox has {MAX_REQUESTS} calls, transfers, processes and connections "
                "under way, which is the most. Wait for some of them to end."
            )

    def _channel_broke(self, reason: str) -> None:
        if self._freezer is not None:
            self._freezer.stop()
        in_background(self.machine.close())
        self.on_change()

    def _thaw(self) -> None:
        self.on_use()
        if self._freezer is not None:
            self._freezer.thaw()

    def _host_is_quiet(self) -> bool:
        if self._open_calls or self._exclusive.locked():
            return False
        return self.can_be_stopped and self.activity.idle_seconds >= FREEZE_AFTER_SECONDS

    async def _guest_is_waiting(self) -> bool:
        if self.is_paused:
            return True
        status = await self.ask(CheckIdle())
        self.discount_exchange()
        return status.is_idle

    def _relieve_memory(self) -> None:
        if self._relieving_memory is None or self._relieving_memory.done():
            self._relieving_memory = in_background(self.ask(RelieveMemory()))


async def receive_reply(stream: Stream, expected: type[Reply]) -> Reply:
    return as_reply(await stream.receive_message(ToHost), expected)


def as_reply(message: object, expected: type[Reply]) -> Reply:
    if isinstance(message, Failure):
        raise GuestRefused(message)
    if not isinstance(message, expected):
        raise ProtocolError("a message of an unexpected type")
    return message


def _encode(request: Request[Reply]) -> bytes:
    payload = encode_message(request)
    if len(payload) > MAX_MESSAGE_BYTES_TO_GUEST:
        raise InvalidArgumentError(
            f"The request is {len(payload)} bytes, and the most is {MAX_MESSAGE_BYTES_TO_GUEST}. "
            "Pass large data by `files.write` or `inputs`."
        )
    return payload
