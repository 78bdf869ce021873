"""The languages, and the conversation with one running interpreter.

A language is a driver, started with the paths of two pipes. On the first it reads requests:
`run STDOUT_PATH STDERR_PATH SIZE`, a newline, and SIZE bytes of code. On the second it writes one
JSON object to a line: `{}` once it is ready, then for each request any number of
`{"display": MIME, "data": BASE64}` and one `{"exit_code": N, "value": TEXT, "error": {"name",
"message", "traceback"}}`, where only the exit code is required. SIGINT interrupts the code.
"""

import asyncio
import binascii
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from agent_sandbox._protocol.frames import Note

from .layout import PRIVATE, PROGRAMS, USER_ID, WORKSPACE
from .pipes import READ_BYTES, make_fifo
from .processes import Processes, new_mark, set_mark

_DRIVERS = os.path.join(os.path.dirname(__file__), "drivers")
_PYTHON_DRIVER = (
    f"import sys; sys.path[0] = {sys.path[0]!r}; "
    f"from {__package__}.drivers.python.main import main; del sys.path[0]; main()"
)
# The loop runs from line 1 of no file, so that errors give line numbers within the code.
_BASH_DRIVER = 'source "$0"; set --; eval "$__sandbox_loop"'
# The driver uses Node's own parser and `import()`. The heap's only limit is the sandbox's.
_NODE = (
    *(PROGRAMS["node"], "--expose-internals", "--experimental-vm-modules"),
    "--max-old-space-size=1048576",
)
LONGEST_REPLY = 32 * 1024 * 1024


@dataclass(frozen=True)
class Language:
    argv: tuple[str, ...]
    exits_by_design: bool = False
    """Its code may end the process. The driver then saves its state in a file, named by a third
    argument, whose first line is `# complete`; the next process picks that up."""
    interrupted_by_request: bool = False
    """It is sent the request `interrupt 0`, which has no reply of its own, in place of SIGINT."""


LANGUAGES = {
    "python": Language((PROGRAMS["python"], "-c", _PYTHON_DRIVER)),
    "bash": Language(
        ("/bin/bash", "-c", _BASH_DRIVER, f"{_DRIVERS}/bash.sh"), exits_by_design=True
    ),
    "javascript": Language((*_NODE, f"{_DRIVERS}/node.js"), interrupted_by_request=True),
    "r": Language((PROGRAMS["Rscript"], "--no-init-file", f"{_DRIVERS}/r.R")),
}


class Interpreter:
    def __init__(self, processes: Processes, name: str, complaints: int) -> None:
        self._language = LANGUAGES[name]
        self._loop = asyncio.get_running_loop()
        self._paths = [make_fifo(), make_fifo()]
        # Open for both reading and writing, a pipe neither waits for a peer nor reports its end.
        self._requests, self._replies = (os.open(p, os.O_RDWR | os.O_NONBLOCK) for p in self._paths)
        self._unsent, self._unread = bytearray(), bytearray()
        self._reply: asyncio.Future[Note | None] = self._loop.create_future()
        self._on_display: Callable[[str, bytes], None] | None = None
        self._state_file = f"{PRIVATE}/{name}.state"
        with open(self._state_file, "a"):
            os.chown(self._state_file, USER_ID, USER_ID)
        self.mark = new_mark()
        argv = [*self._language.argv, *self._paths, self._state_file]
        try:
            stdio = (subprocess.DEVNULL, subprocess.DEVNULL, complaints)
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
    def reply(self) -> asyncio.Future[Note | None]:
        """The answer to the latest request, or to the start; None if the process ended first."""
        return self._reply

    async def answered(self, *, within: float) -> None:
        """What `asyncio.wait` does, less its system calls."""
        woken = self._loop.create_future()

        def wake(*_: object) -> None:
            if not woken.done():
                woken.set_result(None)

        self._reply.add_done_callback(wake)
        timer = self._loop.call_later(within, wake)
        try:
            await woken
        finally:
            timer.cancel()

    def mark_anew(self) -> None:
        self.mark = new_mark()
        if self.alive:
            set_mark(self.process.pid, self.mark)

    def ask(
        self, verb: str, body: bytes, on_display: Callable[[str, bytes], None] | None = None
    ) -> None:
        self._reply, self._on_display = self._loop.create_future(), on_display
        if not self.alive:
            self._reply.set_result(None)
            return
        self._unsent += b"%s %d\n%s" % (verb.encode(), len(body), body)
        self._write()

    def interrupt(self) -> None:
        if not self._language.interrupted_by_request:
            self.process.signal(signal.SIGINT)
        elif self.alive:
            self._unsent += b"interrupt 0\n"
            self._write()

    def _write(self, resumed: bool = False) -> None:
        with suppress(BlockingIOError):
            del self._unsent[: os.write(self._requests, self._unsent)]
        if self._unsent:
            self._loop.add_writer(self._requests, self._write, True)
        elif resumed:
            self._loop.remove_writer(self._requests)

    def _read(self) -> None:
        try:
            data = os.read(self._replies, READ_BYTES)
        except BlockingIOError:
            return
        self._unread += data
        if b"\n" in data:
            *lines, self._unread = self._unread.split(b"\n")
            for line in lines:
                with suppress(ValueError, KeyError, TypeError, RecursionError):
                    self._take(json.loads(line))
        elif len(self._unread) > LONGEST_REPLY:
            self._unread.clear()
            self.process.signal(signal.SIGKILL)

    def _take(self, message: Note) -> None:
        if self._reply.done() or not isinstance(message, dict):
            return
        if "display" not in message:
            self._reply.set_result(message)
        elif self._on_display is not None:
            self._on_display(message["display"], binascii.a2b_base64(message["data"]))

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
