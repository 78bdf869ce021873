"""One running interpreter, and the two pipes to the driver in it."""

import asyncio
import binascii
import json
import os
import signal
import subprocess
from collections.abc import Callable
from contextlib import suppress

from agent_sandbox._protocol.codec import ProtocolError, validator_for

from ..drivers.messages import Interrupt, Reply, Request, encode_request
from ..layout import PRIVATE, USER_ID, WORKSPACE
from ..pipes import READ_BYTES, make_fifo
from ..processes import Processes, new_mark, set_mark
from .languages import LANGUAGES

MAX_REPLY_BYTES = 32 * 1024 * 1024
OnDisplay = Callable[[str, bytes], None]
_validate_reply: Callable[[object], Reply] = validator_for(Reply)


class DriverProcess:
    def __init__(self, processes: Processes, language: str, stderr: int) -> None:
        """`stderr` gets whatever the interpreter prints as it starts."""
        self._language = LANGUAGES[language]
        self._loop = asyncio.get_running_loop()
        self._paths = [make_fifo(), make_fifo()]
        # Open for both reading and writing, a pipe neither waits for a peer nor reports its end.
        self._requests = os.open(self._paths[0], os.O_RDWR | os.O_NONBLOCK)
        self._replies = os.open(self._paths[1], os.O_RDWR | os.O_NONBLOCK)
        self._unsent = bytearray()
        self._unread = bytearray()
        self._reply: asyncio.Future[Reply | None] = self._loop.create_future()
        self._on_display: OnDisplay | None = None
        self._state_file = f"{PRIVATE}/{language}.state"
        with open(self._state_file, "a"):
            os.chown(self._state_file, USER_ID, USER_ID)
        self.mark = new_mark()
        self.setups: set[str] = set()
        """The ids of the setups that it has run."""
        self.pending_variables: dict[str, str] = {}
        """Those that have changed since it started, and that it has not been given."""
        self.has_current_tools = False
        argv = [*self._language.argv, *self._paths, self._state_file]
        stdio = (subprocess.DEVNULL, subprocess.DEVNULL, stderr)
        try:
            self.process = processes.start(argv, cwd=WORKSPACE, mark=self.mark, stdio=stdio)
        except OSError:
            self._close()
            raise
        self._loop.add_reader(self._replies, self._read)
        self.process.exited.add_done_callback(lambda _: self._close())

    @property
    def alive(self) -> bool:
        return not self.process.exited.done()

    @property
    def saved_its_state(self) -> bool:
        with open(self._state_file, "rb") as state:
            return self._language.exits_by_design and state.readline() == b"# complete\n"

    @property
    def exits_by_design(self) -> bool:
        return self._language.exits_by_design

    @property
    def reply(self) -> asyncio.Future[Reply | None]:
        """The final reply to the latest request, or to the start. None if the process ended."""
        return self._reply

    async def wait_for_reply(self, *, seconds: float) -> None:
        """Like `asyncio.wait`, but with fewer system calls."""
        woken = self._loop.create_future()

        def wake(*_: object) -> None:
            if not woken.done():
                woken.set_result(None)

        self._reply.add_done_callback(wake)
        timer = self._loop.call_later(seconds, wake)
        try:
            await woken
        finally:
            timer.cancel()

    def renew_mark(self) -> None:
        self.mark = new_mark()
        if self.alive:
            set_mark(self.process.pid, self.mark)

    def send(self, request: Request, on_display: OnDisplay | None = None) -> None:
        self._reply = self._loop.create_future()
        self._on_display = on_display
        if not self.alive:
            self._reply.set_result(None)
            return
        self._unsent += encode_request(request)
        self._write()

    def interrupt(self) -> None:
        if not self._language.interrupted_by_request:
            self.process.signal(signal.SIGINT)
        elif self.alive:
            self._unsent += encode_request(Interrupt())
            self._write()

    def _write(self, was_waiting: bool = False) -> None:
        with suppress(BlockingIOError):
            written = os.write(self._requests, self._unsent)
            del self._unsent[:written]
        if self._unsent:
            self._loop.add_writer(self._requests, self._write, True)
        elif was_waiting:
            self._loop.remove_writer(self._requests)

    def _read(self) -> None:
        try:
            data = os.read(self._replies, READ_BYTES)
        except BlockingIOError:
            return
        self._unread += data
        if b"\n" in data:
            lines = self._unread.split(b"\n")
            self._unread = lines.pop()
            for line in filter(None, lines):
                with suppress(ValueError, RecursionError, ProtocolError):
                    self._on_reply(_validate_reply(json.loads(line)))
        elif len(self._unread) > MAX_REPLY_BYTES:
            self._unread.clear()
            self.process.signal(signal.SIGKILL)

    def _on_reply(self, reply: Reply) -> None:
        if self._reply.done():
            return
        if reply["type"] != "display":
            self._reply.set_result(reply)
        elif self._on_display is not None:
            self._on_display(reply["mime"], binascii.a2b_base64(reply["base64"]))

    def _close(self) -> None:
        self._read()
        self._loop.remove_reader(self._replies)
        self._loop.remove_writer(self._requests)
        for path in self._paths:
            os.unlink(path)
        if not self._reply.done():
            self._reply.set_result(None)
        os.close(self._replies)
        os.close(self._requests)
