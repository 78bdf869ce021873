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
    """Use the first source that does not raise ToolFailed. A configured path has no fallback."""
    if configured := configured_file(variable):
        try:
            return adopt(configured)
        except ToolFailed as error:
            raise BackendUnavailableError(f"{error}. Correct {variable}, or unset it.") from None
    installed = [Path(path).absolute() for path in map(shutil.which, names) if path]
    sources: list[Callable[[], T]] = [partial(adopt, path) for path in installed]
    sources.extend(fetches)
    problems = []
    for source in sources:
        try:
            return source()
        except ToolFailed as error:
            problems.append(str(error))
    why = f": {'; '.join(problems)}" if problems else ""
    raise BackendUnavailableError(f"{missing}{why}. {remedy}")
