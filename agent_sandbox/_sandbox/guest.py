"""A running guest: a machine, and the channel to the program in it. Nothing it says is trusted."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Self, TypeVar

from agent_sandbox._backends.base import Machine
from agent_sandbox._bridge import in_background
from agent_sandbox._channel.channel import HostChannel
from agent_sandbox._channel.frames import Kind, Note, ProtocolError, encode_note
from agent_sandbox._channel.stream import ChannelBroken, Stream, StreamClosed
from agent_sandbox._errors import InvalidArgumentError, SandboxLostError
from agent_sandbox._provision.cache import writing_cache

T = TypeVar("T")

# Generous, because a host may be emulated or overloaded. A dead guest is noticed without them.
START_SECONDS = 120
ANSWER_SECONDS = 60
_LARGEST_REQUEST = 32 * 1024 * 1024


class GuestRefused(Exception):
    """The guest program answered a request with an error number."""

    def __init__(self, note: Note) -> None:
        super().__init__(field(note, "problem", str)[-2000:])
        self.errno = field(note, "errno", int) % 256


class Guest:
    connection: socket.socket

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.channel = HostChannel(session=os.urandom(16).hex())
        self.channel.on_broken = lambda _: in_background(machine.close())
        self.added_input_bytes = 0
        self._relieving: asyncio.Task[Note] | None = None

    @classmethod
    async def start(cls, machine: Machine, snapshot: Path | None) -> Self:
        guest = cls(machine)
        try:
            await machine.find_place()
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

    async def close(self, reason: str = "it was closed") -> None:
        self.channel.abort(reason)
        await self.machine.close()

    @asynccontextmanager
    async def request(self, op: str, **fields: object) -> AsyncIterator[Stream]:
        """A stream for one request. A guest that breaks the protocol or a deadline is ended."""
        if len(note := encode_note({"op": op, **fields})) > _LARGEST_REQUEST:
            raise InvalidArgumentError(
                f"The request is {len(note)} bytes, and the most is {_LARGEST_REQUEST}. "
                "Pass large data by `files.write` or `inputs`."
            )
        try:
            with self.channel.open() as stream:
                stream.write(Kind.NOTE, note)
                yield stream
        except (ProtocolError, StreamClosed, ChannelBroken, DeadlineMissed) as error:
            await self.close(_why(error))
            raise SandboxLostError(
                f"The sandbox was lost because {self.channel.broken}. "
                "The next call starts a fresh one, without its variables or files."
            ) from None

    async def ask(self, op: str, *, seconds: float = ANSWER_SECONDS, **fields: object) -> Note:
        async with self.request(op, **fields) as stream, deadline(seconds):
            return await answer(stream)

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
