"""Finds a backend's program: where it is configured, on the PATH, or by fetching it."""

import shutil
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TypeVar

from agent_sandbox._errors import BackendUnavailableError
from agent_sandbox._provision.tools import ToolFailed, configured_file

T = TypeVar("T")


def find_program(
    variable: str,
    names: Iterable[str],
    adopt: Callable[[Path], T],
    fetches: Iterable[Callable[[], T]] = (),
    *,
    missing: str,
    remedy: str,
) -> T:
    """The first source that does not raise ToolFailed. One that is configured has no second."""
    if configured := configured_file(variable):
        try:
            return adopt(configured)
        except ToolFailed as error:
            raise BackendUnavailableError(f"{error}. Correct {variable}, or unset it.") from None
    sources: list[Callable[[], T]] = []
    sources += [partial(adopt, Path(p).absolute()) for p in map(shutil.which, names) if p]
    problems = []
    for source in (*sources, *fetches):
        try:
            return source()
        except ToolFailed as error:
            problems.append(str(error))
    why = f": {'; '.join(problems)}" if problems else ""
    raise BackendUnavailableError(f"{missing}{why}. {remedy}")
