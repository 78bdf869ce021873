"""`agent-sandbox shell`: bash in a fresh sandbox, on the user's terminal."""

import os
import signal
import termios
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import typer

from agent_sandbox._bridge import run, schedule
from agent_sandbox._cli import options
from agent_sandbox._cli.console import show_note
from agent_sandbox._cli.escapes import Screen
from agent_sandbox._cli.exit_codes import SignalExit, exiting_cleanly
from agent_sandbox._cli.starting import check_alive, show_files, started
from agent_sandbox._cli.streams import STDIN, STDOUT, attach, write_all
from agent_sandbox._errors import FileError, InvalidArgumentError
from agent_sandbox._protocol.messages import TerminalSize
from agent_sandbox._sandbox.process import Process, spawn
from agent_sandbox._sandbox.sandbox import Sandbox

_PROMPT = r"\[\e[1;33m\]sandbox\[\e[0m\]:\[\e[1;34m\]$PWD\[\e[0m\]\$ "
_TERMINFO_FOLDERS = ("~/.terminfo", "/etc/terminfo", "/lib/terminfo", "/usr/share/terminfo")


def shell(
    inputs: options.Inputs = None,
    outputs: options.Outputs = None,
    policy_file: options.PolicyFile = None,
    variables: options.Variables = None,
    packages: options.Packages = None,
    minimal: options.Minimal = False,
    backend: options.BackendName = "auto",
    audit: options.AuditFile = None,
) -> None:
    """Open a terminal in a fresh sandbox.

    It has no time limit but the policy's max_lifetime. Its exit code is passed on.
    """
    with exiting_cleanly():
        if not (os.isatty(STDIN) and os.isatty(STDOUT)):
            raise InvalidArgumentError(
                "shell needs a terminal. In a pipeline, use `agent-sandbox run --language bash -`."
            )
        policy = options.policy_from(policy_file)
        environment = options.environment_from(variables, policy)
        sandbox = Sandbox(
            policy,
            image=options.image_from(packages, minimal),
            backend=backend,
            inputs=options.inputs_from(inputs),
            outputs=outputs,
            env=environment,
            audit=audit,
        )
        with started(sandbox) as guest:
            show_note(f"A sandbox on {sandbox.backend} ({sandbox.isolation}). `exit` discards it.")
            shell_environment = {"PS1": _PROMPT, **_terminal_type(), **environment}
            bash = run(
                spawn(sandbox._handle, ["/bin/bash", "--norc"], None, shell_environment, _size())
            )
            with _raw_terminal() as screen, _forwarding_resizes(bash):
                exit_code = run(attach(bash, screen, screen))
            check_alive(guest)
            show_files(sandbox.exec(": collect /outputs"), outputs)
    raise typer.Exit(exit_code)


def _terminal_type() -> dict[str, str]:
    """Pass the terminal's description in TERMINFO, since images have no terminfo files."""
    folders = [*filter(None, [os.environ.get("TERMINFO")]), *_TERMINFO_FOLDERS]
    for name in filter(None, (os.environ.get("TERM"), "xterm")):
        for folder in folders:
            with suppress(OSError):
                entry = Path(os.path.expanduser(folder), name[0], name).read_bytes()
                return {"TERM": name, "TERMINFO": f"hex:{entry.hex()}"}
    return {"TERM": "xterm"}


def _size() -> TerminalSize:
    rows, columns = termios.tcgetwinsize(STDOUT)
    return TerminalSize(rows=rows or 24, columns=columns or 80)


@contextmanager
def _forwarding_resizes(process: Process) -> Iterator[None]:
    def resize(*_: object) -> None:
        with suppress(termios.error):
            schedule(partial(process.stdin._resize, _size()))

    before = signal.signal(signal.SIGWINCH, resize)
    resize()
    try:
        yield
    finally:
        signal.signal(signal.SIGWINCH, before)


@contextmanager
def _raw_terminal() -> Iterator[Screen]:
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
