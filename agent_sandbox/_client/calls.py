"""One `run_code` or `exec`: reads what the guest reports, and makes a Result of it."""

import asyncio
import re
import signal
import time
from contextlib import suppress
from typing import Any, Protocol

from agent_sandbox._client.capture import Capture, LiveOutput, StreamName
from agent_sandbox._client.guest import DeadlineMissed, Guest, deadline, field
from agent_sandbox._client.listings import Listing
from agent_sandbox._errors import SandboxLostError
from agent_sandbox._policy import MIB, Policy
from agent_sandbox._protocol.frames import Kind, Note, ProtocolError
from agent_sandbox._protocol.stream import ChannelBroken, Stream, StreamClosed
from agent_sandbox._result import Display, ErrorInfo

MAX_DISPLAYS = 32
MAX_FILES = 10_000
_MAX_DISPLAY_BYTES = 32 * MIB
_MAX_BLOB_BYTES = 16 * MIB
# The guest interrupts the code itself. If even that has not happened by then, the host ends it.
_GRACE_SECONDS = 10
_TEXTS = ("value", "name", "message", "traceback")
_MIME = re.compile(r"[\w.+-]{1,64}/[\w.+-]{1,128}", re.ASCII)
_OUTPUT_PATH = re.compile(r"/run/sandbox/output/[0-9]{1,12}\.txt")


class Pipes(Protocol):
    """A call's standard streams as bytes. Unlike `on_output`, a slow one holds the guest up."""

    async def read(self) -> bytes: ...
    async def write(self, stream: StreamName, data: bytes) -> None: ...


class Call:
    def __init__(
        self, policy: Policy, timeout: float, live: LiveOutput | None, pipes: Pipes | None = None
    ) -> None:
        self._pipes = pipes
        self.files = Listing(MAX_FILES)
        self._policy, self._timeout, self._live = policy, timeout, live
        self._capture = Capture(policy.max_output_bytes)
        self._blob = bytearray()
        self._texts: dict[str, str] = {}
        self._displays: list[Display] = []
        self._display_bytes = self._displays_left_out = 0
        self._ended: Note = {}
        self._loss = ""
        self._duration = 0.0

    async def run(self, guest: Guest, op: str, stdin: bytes | None, **fields: object) -> None:
        started = time.perf_counter()
        try:
            async with guest.request(op, timeout=self._timeout, **fields) as stream:
                feeding = None
                if stdin is not None and self._pipes is not None:
                    feeding = asyncio.create_task(_feed(stream, self._pipes))
                elif stdin is not None:
                    for piece in (stdin, b"") if stdin else (b"",):
                        stream.write(Kind.DATA, piece)
                try:
                    async with deadline(self._timeout + _GRACE_SECONDS):
                        await self._read(stream)
                except DeadlineMissed:
                    self._ended = {"timed_out": True}
                    raise
                finally:
                    if feeding is not None:
                        feeding.cancel()
        except SandboxLostError:
            self._loss = guest.channel.broken or ""
            self.files.entries.clear()  # they went with the guest
            self._ended |= {"state_lost": True, "killed_for_memory": guest.ran_out_of_memory}
        self._duration = time.perf_counter() - started

    @property
    def memory_ran_out(self) -> bool:
        return bool(self._ended.get("memory_ran_out"))

    async def _read(self, stream: Stream) -> None:
        while not self._ended:
            if (item := await stream.receive()) is None:
                raise ProtocolError("a call that ended without a result")
            if isinstance(item, dict):
                self._take_note(item)
            elif item[0] is Kind.BLOB:
                self._blob += item[1]
                if len(self._blob) > _MAX_BLOB_BYTES:
                    raise ProtocolError("a value that is too large")
            else:
                name: StreamName = "stderr" if item[0] is Kind.STDERR else "stdout"
                self._capture.add(name, item[1])
                if self._live is not None:
                    self._live.add(name, item[1])
                if self._pipes is not None:
                    await self._pipes.write(name, item[1])

    def _take_note(self, note: Note) -> None:
        blob, self._blob = self._blob, bytearray()
        if note.get("text") in _TEXTS:
            self._texts[note["text"]] = blob.decode(errors="replace")
        elif "display" in note:
            self._take_display(field(note, "display", str), bytes(blob))
        elif "files" in note:
            self.files.add(note)
        elif "errno" in note:
            raise ProtocolError(f"a failure of its own: {field(note, 'problem', str)[-300:]!r}")
        else:
            self._ended = _checked_ending(field(note, "ended", dict))

    def _take_display(self, mime: str, data: bytes) -> None:
        has_room = self._display_bytes + len(data) <= _MAX_DISPLAY_BYTES
        if has_room and len(self._displays) < MAX_DISPLAYS and _MIME.fullmatch(mime):
            self._displays.append(Display(mime=mime, data=data))
            self._display_bytes += len(data)
        else:
            self._displays_left_out += 1

    def outcome(self) -> dict[str, Any]:
        """The fields of the Result that this call alone decides."""
        output = self._capture.finish()
        status, error = self._verdict()
        value = self._texts.get("value")
        text = output.in_order
        if ending := (error and error.traceback) or value:
            text += ending if not text or text.endswith("\n") else f"\n{ending}"
        return {
            "status": status,
            "stdout": output.stdout,
            "stderr": output.stderr,
            "value": value,
            "text": text,
            "error": error,
            "exit_code": None if status == "timeout" else self._ended.get("exit_code"),
            "duration": self._duration,
            "displays": self._displays,
            "output_path": self._ended.get("output_path"),
            "state_lost": self._ended.get("state_lost", False),
            "dropped_bytes": output.dropped_bytes,
            "notes": self._notes(status),
        }

    def _verdict(self) -> tuple[str, ErrorInfo | None]:
        ended, texts = self._ended, self._texts
        traceback = texts.get("traceback", "")

        def failure(status: str, name: str, message: str) -> tuple[str, ErrorInfo]:
            if self._loss:
                message += " The next call starts a fresh sandbox, without this one's files."
            return status, ErrorInfo(name=name, message=message, traceback=traceback)

        if ended.get("timed_out"):
            return failure(
                "timeout",
                "Timeout",
                f"The code ran past the time limit of {self._timeout:g} s and was stopped. "
                "Do less in each call, or run it in the background.",
            )
        if ended.get("killed_for_memory") or texts.get("name", "").endswith("MemoryError"):
            return failure("out_of_memory", "OutOfMemory", self._memory_advice())
        if self._loss:
            return failure("lost", "SandboxLost", f"The sandbox was lost because {self._loss}.")
        if ended["died"]:
            return failure("error", "InterpreterDied", _death(ended["exit_code"] or 0))
        if "name" in texts:
            message = texts.get("message", "")
            return "error", ErrorInfo(
                name=texts["name"][:200], message=message, traceback=traceback
            )
        return "ok" if ended["exit_code"] == 0 else "error", None

    def _memory_advice(self) -> str:
        return (
            f"The sandbox ran out of memory: its limit is {self._policy.memory_mb} MiB, and files "
            "in /workspace, /outputs and /tmp count towards it. Work on the data in smaller pieces."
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
        if self.files.overflowed:
            del self.files.entries[MAX_FILES:]
            notes.append(f"Only the first {MAX_FILES} files in /outputs were taken: pack them.")
        return notes


async def _feed(stream: Stream, pipes: Pipes) -> None:
    with suppress(StreamClosed, ChannelBroken):
        while data := await pipes.read():
            await stream.send(data)
        await stream.send(b"")


def _checked_ending(ended: Note) -> Note:
    flags = ("timed_out", "died", "state_lost", "killed_for_memory", "memory_ran_out")
    checked: Note = {flag: field(ended, flag, bool) for flag in flags}
    checked["exit_code"] = (
        None if ended.get("exit_code") is None else field(ended, "exit_code", int)
    )
    if not 0 <= (checked["exit_code"] or 0) < 256:
        raise ProtocolError("an exit code that no process has")
    if ended.get("output_path") is not None:
        checked["output_path"] = field(ended, "output_path", str)
        if not _OUTPUT_PATH.fullmatch(checked["output_path"]):
            raise ProtocolError("an output file in the wrong place")
    return checked


def _death(exit_code: int) -> str:
    how = f"exited with code {exit_code}"
    with suppress(ValueError):
        killer = signal.Signals(exit_code - 128)
        how = f"was killed by {killer.name} ({signal.strsignal(killer)})"
    return f"The interpreter {how}. The next call starts a new one; files are kept."
