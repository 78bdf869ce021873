"""The exit codes that a command uses when a signal or a failure ends it, and not the guest."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from agent_sandbox._cli.console import show_error
from agent_sandbox._errors import SandboxError

# These follow the conventions of `timeout` and `docker run`.
TIMED_OUT = 124
SANDBOX_FAILED = 125
KILLED = 137
SIGPIPE = 13  # Windows has no such signal, and gets the same exit code for a closed pipe.
STOPPING_SIGNALS = [signal.SIGINT, signal.SIGTERM]
if sys.platform != "win32":
    STOPPING_SIGNALS += [signal.SIGHUP, signal.SIGQUIT]


class SignalExit(Exception):
    """The command must exit as if this signal had killed it, as SIGPIPE does when a pipe closes."""

    def __init__(self, number: int) -> None:
        self.number = number


@contextmanager
def exiting_cleanly() -> Iterator[None]:
    """Turn signals and errors into exits that close the sandbox and restore the terminal."""

    def stop(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # A second signal kills the process at once.
        raise SystemExit(128 + number)

    for number in STOPPING_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP, for example.
            signal.signal(number, stop)
    try:
        yield
    except SignalExit as signal_exit:
        raise typer.Exit(128 + signal_exit.number) from None
    except SandboxError as error:
        show_error(error)
        raise typer.Exit(SANDBOX_FAILED) from None
