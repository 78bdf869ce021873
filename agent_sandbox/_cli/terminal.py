"""The user's terminal, as `shell` needs it. This module cannot be imported on Windows."""

import os
import signal
import termios
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from agent_sandbox._bridge import schedule
from agent_sandbox._cli.escapes import Screen
from agent_sandbox._cli.exit_codes import SignalExit
from agent_sandbox._cli.streams import STDIN, STDOUT, write_all
from agent_sandbox._errors import FileError
from agent_sandbox._sandbox.process import Process

_TERMINFO_FOLDERS = ("~/.terminfo", "/etc/terminfo", "/lib/terminfo", "/usr/share/terminfo")


def terminal_type() -> dict[str, str]:
    """Pass the terminal's description in TERMINFO, since images have no terminfo files."""
    folders = [*filter(None, [os.environ.get("TERMINFO")]), *_TERMINFO_FOLDERS]
    for name in filter(None, (os.environ.get("TERM"), "xterm")):
        for folder in folders:
            for initial in (name[0], f"{ord(name[0]):x}"):  # macOS uses the second form.
                with suppress(OSError):
                    entry = Path(os.path.expanduser(folder), initial, name).read_bytes()
                    return {"TERM": name, "TERMINFO": f"hex:{entry.hex()}"}
    return {"TERM": "xterm"}


def size() -> tuple[int, int]:
    """Its columns and rows."""
    rows, columns = termios.tcgetwinsize(STDOUT)
    return columns or 80, rows or 24


@contextmanager
def forwarding_resizes(process: Process) -> Iterator[None]:
    def resize(*_: object) -> None:
        with suppress(termios.error):
            schedule(partial(process._resize, *size()))

    before = signal.signal(signal.SIGWINCH, resize)
    resize()
    try:
        yield
    finally:
        signal.signal(signal.SIGWINCH, before)


@contextmanager
def raw_mode() -> Iterator[Screen]:
    modes = termios.tcgetattr(STDIN)
    screen = Screen()
    try:
        tty.setraw(STDIN, termios.TCSANOW)
        yield screen
    finally:
        with suppress(FileError, SignalExit, termios.error):  # The terminal may be gone.
            write_all(STDOUT, screen.reset())
            # Discard unread input, so that replies to the guest do not reach the host's shell.
            termios.tcsetattr(STDIN, termios.TCSAFLUSH, modes)
