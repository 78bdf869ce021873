"""Where `audit=` sends events: a file, or a function of the application's."""

import asyncio
import copy
import errno
import inspect
import os
from collections.abc import Awaitable, Callable, Hashable
from pathlib import Path

from agent_sandbox._audit import logfile
from agent_sandbox._audit.events import Event
from agent_sandbox._errors import FileError

Audit = str | os.PathLike[str] | Callable[[Event], object]
Sink = Path | Callable[[Event], object]

_REMEDIES: dict[int | None, str] = {
    errno.ENOSPC: "Free some space on that disk.",
    errno.EDQUOT: "Free some space on that disk.",
    errno.EINVAL: "Give audit= a file of its own, or a function.",
    errno.EAGAIN: "Find that program, and let it finish.",
}


def worker_key(sink: Sink) -> Hashable:
    """Return the key of the sink's worker. A callable object may not be hashable."""
    return sink if isinstance(sink, Path) or inspect.isroutine(sink) else id(sink)


def write(sink: Sink, event: Event) -> None:
    """Write the event, blocking until that is done.

    A failure is a plain FileError, so that nobody mistakes it for a file missing in the guest.
    """
    if isinstance(sink, Path):
        try:
            logfile.append(sink, event)
        except OSError as error:
            remedy = _REMEDIES.get(error.errno, "Check the path and its permissions.")
            raise failure(sink, error.strerror or str(error), remedy, error.errno) from error
        return
    try:
        returned = sink(copy.deepcopy(event))
        if inspect.isawaitable(returned):
            asyncio.run(_awaited(returned))
    except BaseException as error:
        raise failure(sink, f"it raised {type(error).__name__}", "Mend that function.") from error


def failure(sink: Sink, why: str, remedy: str, code: int | None = None) -> FileError:
    where = f"the audit log {sink}" if isinstance(sink, Path) else "the audit function"
    message = f"Cannot write to {where}: {why}. Nothing runs until that works. {remedy}"
    return FileError(code or errno.EIO, message)


async def _awaited(pending: Awaitable[object]) -> None:
    await pending
