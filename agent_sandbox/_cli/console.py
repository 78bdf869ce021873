"""The consoles that commands print to. Progress, warnings and errors go to standard error."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

from agent_sandbox._cli.escapes import escape_for_terminal

stdout = Console(soft_wrap=True, highlight=False, markup=False)
stderr = Console(soft_wrap=True, highlight=False, markup=False, stderr=True)


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else "dim"
        stderr.print(Text(escape_for_terminal(record.getMessage()), style=style))


@contextmanager
def showing_log() -> Iterator[None]:
    logger = logging.getLogger("agent_sandbox")
    handler = _ConsoleHandler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextmanager
def showing_progress(doing: str) -> Iterator[None]:
    with showing_log(), stderr.status(doing):
        yield


def show_note(text: str) -> None:
    stderr.print(Text(escape_for_terminal(text), style="dim"))


def show_warning(text: str) -> None:
    stderr.print(Text.assemble(("warning: ", "bold yellow"), escape_for_terminal(text)))


def show_error(error: Exception | str) -> None:
    message = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    stderr.print(Text.assemble(("error: ", "bold red"), escape_for_terminal(message)))
