"""Keeps long output in files, so that a model can search what a token budget cut."""

import itertools
import os
from collections import deque
from contextlib import suppress

from .layout import PRIVATE

_FOLDER = f"{PRIVATE}/output"
_SHORTEST_KEPT = 200
_MAX_FILES = 64


class Transcript:
    """One call's output: all of it if it fits the cap, else its head and its tail."""

    def __init__(self, cap: int) -> None:
        self._head, self._tail = bytearray(), bytearray()
        self._head_cap, self._tail_cap = cap * 3 // 4, cap // 4
        self._missing = 0

    def add(self, data: bytes) -> None:
        room = self._head_cap - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        if (excess := len(self._tail) - self._tail_cap) > 0:
            del self._tail[:excess]
            self._missing += excess

    def add_ending(self, text: bytes) -> None:
        last_byte = bytes((self._tail or self._head)[-1:])
        self.add(text if last_byte in (b"", b"\n") else b"\n" + text)

    def parts(self) -> list[bytes | bytearray]:
        gap = b"\n[... %d bytes not kept ...]\n" % self._missing if self._missing else b""
        return [self._head, gap, self._tail]


class Transcripts:
    """The latest calls' files, with the oldest removed to keep their total under the cap."""

    def __init__(self, cap: int) -> None:
        self._cap = cap
        self._numbers = itertools.count(1)
        self._files: deque[tuple[str, int]] = deque()

    def begin(self) -> Transcript:
        return Transcript(self._cap // 2)

    def keep(self, transcript: Transcript) -> str | None:
        parts = transcript.parts()
        if (size := sum(map(len, parts))) < _SHORTEST_KEPT:
            return None
        while self._files and (
            len(self._files) >= _MAX_FILES or size + sum(n for _, n in self._files) > self._cap
        ):
            with suppress(FileNotFoundError):
                os.unlink(self._files.popleft()[0])
        path = f"{_FOLDER}/{next(self._numbers)}.txt"
        try:
            os.makedirs(_FOLDER, exist_ok=True)
            self._files.append((path, size))
            with open(path, "wb") as file:
                file.writelines(parts)
        except OSError:
            return None
        return path
