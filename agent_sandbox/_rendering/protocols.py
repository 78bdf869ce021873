"""The attributes of a result that rendering reads.

`Result.render` calls into this package, so importing `Result` here would make an import cycle.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol


class ErrorLike(Protocol):
    name: str
    message: str
    traceback: str


class DisplayLike(Protocol):
    mime: str
    data: bytes


class FileLike(Protocol):
    path: str
    size: int
    host_path: Path | None


class ResultLike(Protocol):
    status: str
    stdout: str
    stderr: str
    value: str | None
    text: str
    exit_code: int | None
    output_path: str | None
    state_lost: bool
    dropped_bytes: int
    notes: list[str]

    @property
    def ok(self) -> bool: ...

    @property
    def error(self) -> ErrorLike | None: ...

    @property
    def displays(self) -> Sequence[DisplayLike]: ...

    @property
    def files(self) -> Sequence[FileLike]: ...
