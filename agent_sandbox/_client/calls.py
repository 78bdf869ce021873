"""One `run_code` or `exec`: reads what the guest reports, and makes a Result of it."""

import asyncio
import re
import signal
import time
from contextlib import suppress
from typing import Protocol

from agent_sandbox._backends.outages import Outages
from agent_sandbox._client.capture import Capture, LiveOutput, StreamName
from agent_sandbox._client.clock import Clock
from agent_sandbox._client.deadlines import DeadlineMissed
from agent_sandbox._client.guest import Guest, as_reply
from agent_sandbox._client.listings import FileEntry, Listing
from agent_sandbox._client.state_loss import NEXT_CALL_IS_FRESH, describe_loss
from agent_sandbox._errors import SandboxLostError
from agent_sandbox._policy import MIB, Policy
from agent_sandbox._protocol.codec import Message, ProtocolError
from agent_sandbox._protocol.frames import Kind
from agent_sandbox._protocol.messages import (
    MAX_BLOB_BYTES,
    MAX_OUTPUT_FILES,
    CallDisplay,
    CallEnded,
    CallText,
    Exec,
    Failure,
    FileBatch,
    RunCode,
    TextField,
)
from agent_sandbox._protocol.stream import ChannelBroken, Chunk, Stream, StreamClosed
from agent_sandbox._result import Display, ErrorInfo, Result

MAX_DISPLAYS = 32
_MAX_DISPLAY_BYTES = 32 * MIB
_MAX_ERROR_NAME_LENGTH = 200
# The guest interrupts the code itself. If even that has not happened by then, the host ends it.
_GRACE_SECONDS = 10
_MIME = re.compile(r"[\w.+-]{1,64}/[\w.+-]{1,128}", re.ASCII)


class Pipes(Protocol):
    """A call's standard streams as bytes. Unlike `on_output`, a slow one holds the guest up."""

    async def read(self) -> bytes: ...
    async def write(self, stream: StreamName, data: bytes) -> None: ...


class Call:
    def __init__(
        self,
        policy: Policy,
        live: LiveOutput | None = None,
        pipes: Pipes | None = None,
        after_loss: str = NEXT_CALL_IS_FRESH,
    ) -> None:
        self._after_loss = after_loss
        self.stream_id: int | None = None
        self.clock = Clock()
        self._policy = policy
        self._live = live
        self._pipes = pipes
        self._capture = Capture(policy.max_output_bytes)
        self._files = Listing(MAX_OUTPUT_FILES)
        self._blob = bytearray()
        self._texts: dict[TextField, str] = {}
        self._displays: list[Display] = []
        self._display_bytes = 0
        self._displays_left_out = 0
        self._ended = CallEnded()
        self._loss_reason: str | None = None
        self._timeout = 0.0
        self._duration = 0.0

    @property
    def memory_ran_out(self) -> bool:
        return self._ended.memory_ran_out

    @property
    def lacks_setup(self) -> bool:
        return self._ended.lacks_setup

    @property
    def documents(self) -> list[str]:
        return self._ended.documents or []

    @property
    def changed_outputs(self) -> list[FileEntry]:
        """The files under /outputs that it made or changed, unless they went with the guest."""
        if self._loss_reason is not None:
            return []
        return self._files.entries[:MAX_OUTPUT_FILES]

    async def run(self, guest: Guest, request: RunCode | Exec, stdin: bytes | None = None) -> None:
        self._timeout = request.timeout
        started = time.perf_counter()
        try:
            async with guest.request(request) as stream:
                self.stream_id = stream.id
                await self._exchange(stream, stdin, guest.machine.outages)
        except SandboxLostError:
            self._loss_reason = guest.loss_reason
            self._ended = CallEnded(
                timed_out=self._ended.timed_out,
                state_lost=True,
                killed_for_memory=guest.ran_out_of_memory,
            )
        self._duration = time.perf_counter() - started

    def result(self, sandbox_id: str = "", scope: tuple[str, ...] = ()) -> Result:
        """A Result with what this call alone decides, and no files yet."""
        output = self._capture.finish()
        status, error = self._status()
        value = self._texts.get("value")
        traceback = error.traceback if error is not None else ""
        return Result(
            status=status,
            stdout=output.stdout,
            raw_stdout=output.raw_stdout,
            stderr=output.stderr,
            value=value,
            text=_joined(output.in_order, traceback or value),
            error=error,
            exit_code=None if status == "timeout" else self._ended.exit_code,
            duration=self._duration,
            sandbox_id=sandbox_id,
            scope=scope,
            displays=self._displays,
            files=[],
            output_path=self._ended.output_path,
            state_lost=self._ended.state_lost,
            dropped_bytes=output.dropped_bytes,
            notes=self._notes(status),
        )

    async def _exchange(self, stream: Stream, stdin: bytes | None, outages: Outages | None) -> None:
        feeding = None
        if stdin is not None and self._pipes is not None:
            feeding = asyncio.create_task(_feed(stream, self._pipes))
        elif stdin is not None:
            if stdin:
                stream.write(Kind.DATA, stdin)
            stream.write(Kind.DATA, b"")
        try:
            async with self.clock.deadline(self._timeout + _GRACE_SECONDS, outages):
                self._ended = await self._read_to_the_end(stream)
        except DeadlineMissed:
            self._ended = CallEnded(timed_out=True)
            raise
        finally:
            if feeding is not None:
                feeding.cancel()

    async def _read_to_the_end(self, stream: Stream) -> CallEnded:
        while True:
            item = await stream.receive()
            if isinstance(item, CallEnded):
                return item
            if item is None:
                raise ProtocolError("a call that ended without a result")
            if isinstance(item, Message):
                self._take_message(item)
            elif item.kind is Kind.BLOB:
                self._take_blob(item.data)
            else:
                await self._take_output(item)

    def _take_blob(self, data: bytes) -> None:
        self._blob += data
        if len(self._blob) > MAX_BLOB_BYTES:
            raise ProtocolError("a value that is too large")

    async def _take_output(self, chunk: Chunk) -> None:
        name: StreamName = "stderr" if chunk.kind is Kind.STDERR else "stdout"
        self._capture.add(name, chunk.data)
        if self._live is not None:
            self._live.add(name, chunk.data)
        if self._pipes is not None:
            await self._pipes.write(name, chunk.data)

    def _take_message(self, message: Message) -> None:
        blob = self._blob
        self._blob = bytearray()
        if isinstance(message, CallText):
            self._texts[message.field] = blob.decode(errors="replace")
        elif isinstance(message, CallDisplay):
            self._take_display(message.mime, bytes(blob))
        elif isinstance(message, Failure):
            raise ProtocolError(f"a failure of its own: {message.problem[-300:]!r}")
        else:
            self._files.add(as_reply(message, FileBatch))

    def _take_display(self, mime: str, data: bytes) -> None:
        fits = self._display_bytes + len(data) <= _MAX_DISPLAY_BYTES
        if fits and len(self._displays) < MAX_DISPLAYS and _MIME.fullmatch(mime):
            self._displays.append(Display(mime=mime, data=data))
            self._display_bytes += len(data)
        else:
            self._displays_left_out += 1

    def _status(self) -> tuple[str, ErrorInfo | None]:
        ended = self._ended
        error_name = self._texts.get("name")
        if ended.timed_out:
            message = (
                f"The code ran past the time limit of {self._timeout:g} s and was stopped. "
                "Do less in each call, or run it in the background."
            )
            return "timeout", self._error("Timeout", message)
        if ended.killed_for_memory or (error_name or "").endswith("MemoryError"):
            return "out_of_memory", self._error("OutOfMemory", self._memory_advice())
        if self._loss_reason is not None:
            return "lost", self._error("SandboxLost", describe_loss(self._loss_reason))
        if ended.died:
            death = describe_interpreter_death(ended.exit_code)
            message = f"{death} The next call starts a new one; files are kept."
            return "error", self._error("InterpreterDied", message)
        if error_name is not None:
            message = self._texts.get("message", "")
            return "error", self._error(error_name[:_MAX_ERROR_NAME_LENGTH], message)
        return ("ok" if ended.exit_code == 0 else "error"), None

    def _error(self, name: str, message: str) -> ErrorInfo:
        if self._loss_reason is not None:
            message = f"{message} {self._after_loss}"
        return ErrorInfo(name=name, message=message, traceback=self._texts.get("traceback", ""))

    def _memory_advice(self) -> str:
        return (
            f"The sandbox ran out of memory: its limit is {self._policy.memory_mb} MiB. "
            "Work on the data in smaller pieces."
        )

    def _notes(self, status: str) -> list[str]:
        notes = []
        if self.memory_ran_out and status != "out_of_memory":
            notes.append(f"A process was killed. {self._memory_advice()}")
        if self._displays_left_out:
            notes.append(
                f"{self._displays_left_out} displays were left out: a call keeps at most "
                f"{MAX_DISPLAYS}, of {_MAX_DISPLAY_BYTES // MIB} MiB in all."
            )
        if self._files.overflowed and self._loss_reason is None:
            notes.append(
                f"Only the first {MAX_OUTPUT_FILES} files in /outputs were taken: pack them."
            )
        return notes


async def _feed(stream: Stream, pipes: Pipes) -> None:
    with suppress(StreamClosed, ChannelBroken):
        while data := await pipes.read():
            await stream.send(data)
        await stream.send(b"")


def _joined(output: str, ending: str | None) -> str:
    """The output, and then the ending on a line of its own."""
    if not ending:
        return output
    if not output or output.endswith("\n"):
        return output + ending
    return f"{output}\n{ending}"


def describe_interpreter_death(exit_code: int | None) -> str:
    exit_code = exit_code or 0
    how = f"exited with code {exit_code}"
    with suppress(ValueError):
        killer = signal.Signals(exit_code - 128)
        how = f"was killed by {killer.name} ({signal.strsignal(killer)})"
    return f"The interpreter {how}."
