"""How the commands that pass on a guest's exit code end when it is not the guest that ends them."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from agent_sandbox._cli.console import show_error
from agent_sandbox._errors import SandboxError

# As `timeout` and `docker run` have them.
TIMED_OUT, OUR_FAILURE, KILLED = 124, 125, 137
STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class Stopped(Exception):
    """The output's reader has gone, which would have killed an ordinary program by this signal."""

    def __init__(self, number: int) -> None:
        self.number = number


@contextmanager
def ending_cleanly() -> Iterator[None]:
    """A signal unwinds the block, so that the sandbox closes and the terminal is restored."""

    def stop(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # a second one does not wait for that
        raise SystemExit(128 + number)

    for number in STOPPING_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, stop)
    try:
        yield
    except Stopped as stopped:
        raise typer.Exit(128 + stopped.number) from None
    except SandboxError as error:
        show_error(error)
        raise typer.Exit(OUR_FAILURE) from None
