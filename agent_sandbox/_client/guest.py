"""A running guest: a machine, and the channel to the program in it. Nothing it says is trusted."""

import asyncio
import os
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Self, TypeVar

from agent_sandbox._backends.base import Machine, MachineFailed
from agent_sandbox._bridge import in_background, run_to_completion
from agent_sandbox._cache.cache import writing_cache
from agent_sandbox._client.idle_freeze import Dozer
from agent_sandbox._errors import InvalidArgumentError, SandboxLostError
from agent_sandbox._protocol.channel import HostChannel
from agent_sandbox._protocol.frames import Kind, Note, ProtocolError, encode_note
from agent_sandbox._protocol.stream import ChannelBroken, Stream, StreamClosed

T = TypeVar("T")
OnStream = Callable[[Stream], object] | None

# Generous, because a host may be emulated or overloaded. A dead guest is noticed without them.
START_SECONDS = 120
ANSWER_SECONDS = 60
_MAX_REQUEST_BYTES = 32 * 1024 * 1024
# Well below the channel's own bound, which also counts closed streams and ends the guest.
MAX_REQUESTS = 2048
# These have no end that a snapshot or a pause could wait for.
_LASTING = ("spawn", "connect")
_NEVER_REFUSED = ("kill", "relieve_memory")
# Not the application's doing, so they must not keep an idle sandbox alive.
_HOUSEKEEPING = ("relieve_memory", "is_still")


class GuestRefused(Exception):
    """The guest program answered a request with an error number."""

    def __init__(self, note: Note) -> None:
        problem = field(note, "problem", str)[-2000:]
        super().__init__("".join(c for c in problem if c.isprintable() or c == "\n"))
        self.errno = field(note, "errno", int) % 256


class Guest:
    connection: socket.socket

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.channel = HostChannel(session=os.urandom(16).hex())
        self.channel.on_broken = lambda _: in_background(machine.close())
        self.added_input_bytes = 0
        self.is_paused = False
        self.last_used = time.monotonic()
        self._relieving: asyncio.Task[Note] | None = None
        self._dozer: Dozer | None = None
        self._calls = self._requests = self._idle_messages = 0
        self._no_calls, self._resting = asyncio.Event(), asyncio.Lock()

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
                    guest.connection = await machine.start(snapshot)
                guest.channel.connect(guest.connection)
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
    def why_lost(self) -> str:
        return "it ran out of memory" if self.ran_out_of_memory else self.channel.broken or ""

    @property
    def is_in_use(self) -> bool:
        return bool(self._requests or self._resting.locked() or self.channel.peer_streams)

    @property
    def messages(self) -> int:
        """How many have passed that could have changed it."""
        return self.channel.messages - self._idle_messages

    def doze_when_idle(self) -> None:
        if self.machine.is_dear_when_idle:
            self._dozer = self._dozer or Dozer(self)

    async def says_it_is_still(self) -> bool:
        reply = await self.ask("is_still")
        self._idle_messages += 2
        return reply.get("still") is True

    async def close(self, reason: str = "it was closed") -> None:
        if self._dozer is not None:
            self._dozer.stop()
        self.channel.abort(reason)
        await self.machine.close()

    @asynccontextmanager
    async def request(self, op: str, **fields: object) -> AsyncIterator[Stream]:
        """A stream for one request. A guest that breaks the protocol or a deadline is ended."""
        if len(note := encode_note({"op": op, **fields})) > _MAX_REQUEST_BYTES:
            raise InvalidArgumentError(
                f"The request is {len(note)} bytes, and the most is {_MAX_REQUEST_BYTES}. "
                "Pass large data by `files.write` or `inputs`."
            )
        if is_use := op not in _HOUSEKEEPING:
            self.last_used = time.monotonic()
        if op != "is_still":
            self._rouse()
        if self.is_paused or self._resting.locked():
            await self.resume()
        if self._requests >= MAX_REQUESTS and op not in _NEVER_REFUSED:
            raise InvalidArgumentError(
                f"This sandbox has {MAX_REQUESTS} calls, transfers, processes and connections "
                "under way, which is the most. Wait for some of them to end."
            )
        self._requests += 1
        self._calls += (is_call := op not in _LASTING)
        try:
            with self.channel.open() as stream:
                stream.write(Kind.NOTE, note)
                yield stream
        except (ProtocolError, StreamClosed, ChannelBroken, DeadlineMissed) as error:
            raise await self.lose(_why(error)) from None
        finally:
            if is_use:
                self.last_used = time.monotonic()
            self._requests -= 1
            self._calls -= is_call
            if not self._calls:
                self._no_calls.set()

    async def lose(self, reason: str) -> SandboxLostError:
        await self.close(reason)
        error = SandboxLostError(
            f"The sandbox was lost because {self.channel.broken}. The next call starts a fresh "
            "one, without its variables or files."
        )
        error._reason = self.channel.broken
        return error

    @asynccontextmanager
    async def at_rest(self) -> AsyncIterator[None]:
        """Wait until no call is under way, and make new ones wait until the block ends."""
        while True:
            async with self._resting:
                if not self._calls:
                    self._rouse()
                    yield
                    return
                self._no_calls.clear()
            await self._no_calls.wait()

    async def pause(self) -> None:
        async with self.at_rest():
            await run_to_completion(self.set_paused(True))

    async def resume(self) -> None:
        async with self._resting:
            if self.is_paused:
                self._rouse()
                await run_to_completion(self.set_paused(False))

    async def set_paused(self, paused: bool) -> None:
        """Only while it is at rest."""
        if paused != self.is_paused and not self.lost:
            try:
                async with deadline(ANSWER_SECONDS):
                    await (self.machine.pause() if paused else self.machine.resume())
            except (MachineFailed, DeadlineMissed):
                raise await self.lose("it could not be paused or resumed") from None
        self.is_paused = paused

    async def ask(self, op: str, *, seconds: float = ANSWER_SECONDS, **fields: object) -> Note:
        async with self.request(op, **fields) as stream, deadline(seconds):
            return await answer(stream)

    def _rouse(self) -> None:
        if self._dozer is not None:
            self._dozer.note_use()

    def _relieve_memory(self) -> None:
        if self._relieving is None or self._relieving.done():
            self._relieving = in_background(self.ask("relieve_memory"))


class DeadlineMissed(Exception):
    """Apart from TimeoutError, which the application's callbacks and files may raise too."""


@asynccontextmanager
async def deadline(seconds: float) -> AsyncIterator[asyncio.Timeout]:
    try:
        async with asyncio.timeout(seconds) as timer:
            yield timer
    except TimeoutError:
        if timer.expired():
            raise DeadlineMissed from None
        raise


async def answer(stream: Stream) -> Note:
    return accepted(await stream.receive_note())


def accepted(note: Note) -> Note:
    if "errno" in note:
        raise GuestRefused(note)
    return note


def field(note: Note, name: str, kind: type[T]) -> T:
    if type(value := note.get(name)) is not kind or not isinstance(value, kind):
        raise ProtocolError(f"a note without a proper {name!r}")
    return value


def _why(error: Exception) -> str:
    if isinstance(error, DeadlineMissed):
        return "it stopped answering"
    return f"it broke the protocol with {str(error) or 'a stream that ended early'}"
