"""Keeps long output in files, so that a model can search what a token budget cut."""

import itertools
import os
import time
from collections import deque
from contextlib import suppress

from ..layout import PRIVATE

_FOLDER = f"{PRIVATE}/output"
_MIN_SAVED_BYTES = 200
_MAX_FILES = 64


class Transcript:
    """One call's output: all of it if it fits, and otherwise its head and its tail."""

    def __init__(self, max_bytes: int) -> None:
        self.began_ns = time.time_ns()
        self._head = bytearray()
        self._tail = bytearray()
        self._max_head_bytes = max_bytes * 3 // 4
        self._max_tail_bytes = max_bytes // 4
        self._dropped_bytes = 0

    def add(self, data: bytes) -> None:
        space = self._max_head_bytes - len(self._head)
        self._head += data[:space]
        self._tail += data[space:]
        excess = len(self._tail) - self._max_tail_bytes
        if excess > 0:
            del self._tail[:excess]
            self._dropped_bytes += excess

    def add_on_new_line(self, text: bytes) -> None:
        last_byte = bytes((self._tail or self._head)[-1:])
        self.add(text if last_byte in (b"", b"\n") else b"\n" + text)

    def parts(self) -> list[bytes | bytearray]:
        gap = b""
        if self._dropped_bytes:
            gap = b"\n[... %d bytes not kept ...]\n" % self._dropped_bytes
        return [self._head, gap, self._tail]


class Transcripts:
    """The latest calls' files, with the oldest removed to keep their total within a limit."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._numbers = itertools.count(1)
        self._files: deque[tuple[str, int]] = deque()

    def begin(self) -> Transcript:
        return Transcript(self._max_bytes // 2)

    def save(self, transcript: Transcript) -> str | None:
        """Returns the file's path, or None if the output is short or cannot be written."""
        parts = transcript.parts()
        size = sum(map(len, parts))
        if size < _MIN_SAVED_BYTES:
            return None
        while self._files and not self._has_space_for(size):
            oldest, _ = self._files.popleft()
            with suppress(FileNotFoundError):
                os.unlink(oldest)
        path = f"{_FOLDER}/{next(self._numbers)}.txt"
        try:
            os.makedirs(_FOLDER, exist_ok=True)
            self._files.append((path, size))
            with open(path, "wb") as file:
                file.writelines(parts)
        except OSError:
            return None
        return path

    def _has_space_for(self, size: int) -> bool:
        used = sum(file_size for _, file_size in self._files)
        return len(self._files) < _MAX_FILES and used + size <= self._max_bytes
