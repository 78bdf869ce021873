"""Points the standard streams at each call's own pipes."""

from __future__ import annotations

import codecs
import fcntl
import io
import os
import sys
import termios
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from threading import get_ident
from typing import Any, TextIO

from . import jobs
from .import_hooks import after_import

_ORDER_WAIT_SECONDS = 1.0
_EMPTY = bytes(4)
_MAIN_THREAD = get_ident()


class Streams:
    """What a thread prints is dropped unless it works for the current call.

    It works for the call that started it. One that is waiting for work when a call begins, as a
    server or a listener is, works for that call.
    """

    def __init__(self) -> None:
        self._call = 0
        self.last_written = 1
        self._texts: dict[int, TextIO] = {}
        self._stdin: TextIO | None = None
        self._paths = ("", "")
        self._originals = [os.open(os.devnull, os.O_RDWR) for _ in range(3)]
        self.repair()
        codecs.register_error("sandbox", _replace_surrogates)
        self._track_threads()
        after_import("concurrent.futures.thread", self._track_executors)
        self._restore()
        sys.__stdout__ = sys.stdout  # type: ignore[assignment, misc]
        sys.__stderr__ = sys.stderr  # type: ignore[assignment, misc]

    def attach(self, stdout: str, stderr: str) -> None:
        self._call += 1
        if threading.active_count() > 1:
            for thread in jobs.waiting_for_work():
                thread._sandbox_call = self._call  # type: ignore[attr-defined]
        if self._paths != (stdout, stderr):
            self._paths = (stdout, stderr)
            for target, path in ((1, stdout), (2, stderr)):
                os.close(self._originals[target])
                self._originals[target] = os.open(path, os.O_WRONLY)
            self.repair()
        self._restore()

    def flush(self) -> None:
        for text in (sys.stdout, sys.stderr, *self._texts.values()):
            with suppress(Exception):
                text.flush()

    def repair(self) -> None:
        """Undo whatever the code did to descriptors 0 to 2."""
        for target, fd in enumerate(self._originals):
            os.dup2(fd, target)

    def is_current(self) -> bool:
        return self._call_of_thread() == self._call

    def write(self, fd: int, data: Any) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        if self.is_current():
            if fd == 2 or self.last_written == 2:
                _wait_until_read(1 if fd == 2 else 2)
            self.last_written = fd
            while rest:
                written = os.write(fd, rest)
                rest = rest[written:]
        return size

    def _restore(self) -> None:
        for fd in (1, 2):
            if not _usable(self._texts.get(fd)):
                raw = _Raw(fd, self)
                self._texts[fd] = io.TextIOWrapper(raw, "utf-8", "sandbox", write_through=True)
        if self._stdin is None or not _usable(self._stdin):
            self._stdin = open(0, closefd=False)  # noqa: SIM115
        sys.stdin = self._stdin
        sys.stdout = self._texts[1]
        sys.stderr = self._texts[2]

    def _call_of_thread(self) -> int:
        return getattr(threading.current_thread(), "_sandbox_call", self._call)

    def _track_threads(self) -> None:
        original_start = threading.Thread.start

        def start(thread: Any) -> None:
            thread._sandbox_call = self._call_of_thread()
            original_start(thread)

        threading.Thread.start = start  # type: ignore[assignment, method-assign]

    def _track_executors(self, module: Any) -> None:
        """A pool's thread outlives the call that started it, and works for whoever submits."""
        original_submit = module.ThreadPoolExecutor.submit

        def submit(pool: Any, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            call = self._call_of_thread()

            def run_for_call() -> Any:
                threading.current_thread()._sandbox_call = call  # type: ignore[attr-defined]
                return job(*args, **kwargs)

            return original_submit(pool, run_for_call)

        module.ThreadPoolExecutor.submit = submit


class _Raw(io.RawIOBase):
    """Unbuffered, so that nothing is lost to a kill or reordered against a child's output."""

    def __init__(self, fd: int, streams: Streams) -> None:
        self._fd = fd
        self._streams = streams
        self.name = "<stdout>" if fd == 1 else "<stderr>"

    def write(self, data: Any) -> int:
        # The main thread always works for the current call. A loop of prints takes this short way.
        is_in_order = self._fd == 1 == self._streams.last_written
        if is_in_order and type(data) is bytes and get_ident() == _MAIN_THREAD:
            written = os.write(1, data)
            if written < len(data):
                written += self._streams.write(1, data[written:])
            return written
        return self._streams.write(self._fd, data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._fd

    def close(self) -> None:
        """Stay open: logging handlers and the like hold this stream from one call to the next."""


def _wait_until_read(fd: int) -> None:
    """Let the other pipe be read first, since two pipes keep no order between them."""
    deadline = None
    with suppress(OSError):
        while fcntl.ioctl(fd, termios.FIONREAD, _EMPTY) != _EMPTY:
            deadline = deadline or time.monotonic() + _ORDER_WAIT_SECONDS
            if time.monotonic() > deadline:
                return
            time.sleep(0.00005)


def _usable(text: TextIO | None) -> bool:
    try:
        return text is not None and not text.closed
    except ValueError:  # It has been detached.
        return False


def _replace_surrogates(error: UnicodeError) -> tuple[bytes, int]:
    if not isinstance(error, UnicodeEncodeError):
        raise error
    return "\ufffd".encode() * (error.end - error.start), error.end
