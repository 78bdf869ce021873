"""Holds a call's output in bounded memory, and passes it to the application as it comes."""

import asyncio
import codecs
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from agent_sandbox._bridge import call_on_caller
from agent_sandbox._result import OutputChunk

StreamName = Literal["stdout", "stderr"]
OnOutput = Callable[[OutputChunk], object]

# A segment is output of one stream with none of the other between. Each has an overhead.
_MAX_SEGMENTS = 100_000
_LINE_SECONDS = 0.05
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_Segments = deque[tuple[StreamName, bytearray]]


@dataclass(frozen=True)
class Captured:
    stdout: str
    stderr: str
    in_order: str
    dropped_bytes: int
    raw_stdout: bytes | None = None


_NOTHING = Captured("", "", "", 0)


class Capture:
    """Keeps the head and the tail, half of the limit each."""

    def __init__(self, limit: int) -> None:
        self._head: _Segments = deque()
        self._tail: _Segments = deque()
        self._head_bytes_left = limit // 2
        self._tail_bytes_left = limit - limit // 2
        self._dropped = 0

    def add(self, stream: StreamName, data: bytes) -> None:
        if self._head_bytes_left > 0:
            first = data[: self._head_bytes_left]
            data = data[len(first) :]
            _append(self._head, stream, first)
            self._head_bytes_left -= len(first)
            if len(self._head) >= _MAX_SEGMENTS:
                self._head_bytes_left = 0
        _append(self._tail, stream, data)
        self._tail_bytes_left -= len(data)
        while self._tail_bytes_left < 0 or len(self._tail) > _MAX_SEGMENTS:
            oldest = self._tail[0][1]
            excess = len(oldest)
            if self._tail_bytes_left < 0:
                excess = min(excess, -self._tail_bytes_left)
            del oldest[:excess]
            self._tail_bytes_left += excess
            self._dropped += excess
            if not oldest:
                self._tail.popleft()

    def finish(self) -> Captured:
        if not (self._head or self._tail or self._dropped):
            return _NOTHING
        raw_stdout = self._stdout_unless_text()
        decoders = new_decoders()
        pieces = _decode(self._head, decoders)
        gap_at = len(pieces)
        if self._dropped:
            self._drop_split_characters(decoders)
        pieces += _decode(self._tail, decoders)
        pieces += [
            (stream, decoder.decode(b"", final=True)) for stream, decoder in decoders.items()
        ]
        streams = {name: "".join(text for s, text in pieces if s == name) for name in decoders}
        if self._dropped:
            pieces.insert(gap_at, ("stdout", f"\n[... {self._dropped} bytes dropped ...]\n"))
        elif not streams["stderr"]:
            return Captured(streams["stdout"], "", streams["stdout"], 0, raw_stdout)
        in_order = "".join(text for _, text in pieces)
        return Captured(streams["stdout"], streams["stderr"], in_order, self._dropped, raw_stdout)

    def _stdout_unless_text(self) -> bytes | None:
        """Its bytes, where decoding will lose some of them."""
        segments = [data for name, data in (*self._head, *self._tail) if name == "stdout"]
        if all(map(bytearray.isascii, segments)):
            return None
        try:
            for _ in codecs.iterdecode(map(bytes, segments), "utf-8"):
                pass
        except UnicodeDecodeError:
            return b"".join(segments)
        return None

    def _drop_split_characters(self, decoders: dict[StreamName, codecs.IncrementalDecoder]) -> None:
        for stream, decoder in decoders.items():
            self._dropped += len(decoder.getstate()[0])
            decoder.reset()
            first = next((data for name, data in self._tail if name == stream), None)
            if first:
                partial = len(first[:3]) - len(first[:3].lstrip(_CONTINUATION_BYTES))
                del first[:partial]
                self._dropped += partial


class LiveOutput:
    """Feeds `on_output`. A slow callback gets larger chunks, and never holds the guest up."""

    def __init__(self, on_output: OnOutput, limit: int) -> None:
        self._on_output = on_output
        self._limit = limit
        self._waiting: _Segments = deque()
        self._waiting_bytes = 0
        self._decoders = new_decoders()
        self._arrived = asyncio.Event()
        self._ended = False

    def add(self, stream: StreamName, data: bytes) -> None:
        if self._waiting_bytes < self._limit and len(self._waiting) < _MAX_SEGMENTS:
            _append(self._waiting, stream, data)
            self._waiting_bytes += len(data)
            self._arrived.set()

    def end(self) -> None:
        self._ended = True
        self._arrived.set()

    async def deliver(self) -> None:
        while self._waiting or not self._ended:
            if not self._waiting:
                self._arrived.clear()
                await self._arrived.wait()
                continue
            await self._wait_for_rest_of_line()
            stream, data = self._waiting.popleft()
            self._waiting_bytes -= len(data)
            await self._pass_on(stream, self._decoders[stream].decode(data))
        for stream, decoder in self._decoders.items():
            await self._pass_on(stream, decoder.decode(b"", final=True))

    async def _wait_for_rest_of_line(self) -> None:
        """One `print` writes each of its words apart."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_LINE_SECONDS):
                while (
                    len(self._waiting) == 1
                    and self._waiting[0][1][-1:] != b"\n"
                    and not self._ended
                ):
                    self._arrived.clear()
                    await self._arrived.wait()

    async def _pass_on(self, stream: StreamName, text: str) -> None:
        if text:
            await call_on_caller(self._on_output, OutputChunk._of(stream, text))


def new_decoders() -> dict[StreamName, codecs.IncrementalDecoder]:
    new = codecs.getincrementaldecoder("utf-8")
    return {"stdout": new("replace"), "stderr": new("replace")}


def _append(segments: _Segments, stream: StreamName, data: bytes) -> None:
    if segments and segments[-1][0] == stream:
        segments[-1][1].extend(data)
    elif data:
        segments.append((stream, bytearray(data)))


def _decode(
    segments: _Segments, decoders: dict[StreamName, codecs.IncrementalDecoder]
) -> list[tuple[StreamName, str]]:
    pieces = []
    # They are consumed one by one, so that bytes and text are not both held in full.
    while segments:
        stream, data = segments.popleft()
        pieces.append((stream, decoders[stream].decode(data)))
    return pieces
