"""Progress and errors, on standard error."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

stdout = Console(soft_wrap=True, highlight=False, markup=False)
stderr = Console(soft_wrap=True, highlight=False, markup=False, stderr=True)


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else "dim"
        stderr.print(Text(record.getMessage(), style=style))


@contextmanager
def showing_progress(doing: str) -> Iterator[None]:
    logger, handler = logging.getLogger("agent_sandbox"), _Lines()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with stderr.status(doing):
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def show_error(error: Exception) -> None:
    message = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    stderr.print(Text.assemble(("error: ", "bold red"), message))
