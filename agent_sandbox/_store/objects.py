"""Named objects that several processes share. A folder and a bucket both provide them.

Every method blocks. A write is all or nothing. A fault raises FileError, and never looks like a
missing object.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from agent_sandbox._errors import FileError, InvalidArgumentError, file_error

FORMAT = "agent-microvm store"
VERSION = 1
_MARKER = "store.json"

Release = Callable[[], object]


class Listed(NamedTuple):
    name: str
    size: int
    modified: float


class Versioned(NamedTuple):
    """An object's content, and what `swap` needs to tell whether it has changed since."""

    data: bytes
    version: object


class Objects(ABC):
    poll_seconds: float
    """How often a worker may ask whether a conversation has been deleted."""

    def __init__(self, location: str) -> None:
        self.location = location
        self._is_open = False

    def open(self) -> None:
        """Make the store if it is new, and check its version. Call this before anything else."""
        if self._is_open:
            return
        self._connect()
        marker = self.read(_MARKER)
        if marker is None:
            self.write(_MARKER, json.dumps({"format": FORMAT, "version": VERSION}).encode())
        else:
            self._check_version(marker)
        self._is_open = True

    def is_present(self) -> bool:
        return self.exists(_MARKER)

    def check_present(self) -> None:
        """Call this before trusting that something is missing: the whole store may be."""
        if not self.is_present():
            raise self.fault(None, "it is no longer there. Mount it again, or restart this program")

    def fault(self, code: int | None, problem: str) -> FileError:
        return file_error(code, f"Cannot use the store at {self.location}: {problem}.")

    def read(self, name: str) -> bytes | None:
        found = self.read_versioned(name)
        return None if found is None else found.data

    def update(self, name: str, change: Callable[[bytes | None], bytes]) -> bytes:
        """Apply `change` to the latest content, however many processes do so at once."""
        while True:
            found = self.read_versioned(name)
            data = change(None if found is None else found.data)
            if (found is not None and found.data == data) or self.swap(name, data, found):
                return data

    @abstractmethod
    def exists(self, name: str) -> bool: ...

    @abstractmethod
    def read_versioned(self, name: str) -> Versioned | None: ...

    @abstractmethod
    def read_ranges(self, name: str, ranges: Sequence[tuple[int, int]]) -> list[bytes] | None:
        """Each range is a start and a size. What lies past the object's end is left out."""

    @abstractmethod
    def write(self, name: str, content: bytes | Path, *, durably: bool = True) -> None:
        """Only what is written `durably` is sure to outlast a power cut."""

    @abstractmethod
    def swap(self, name: str, data: bytes, expected: Versioned | None) -> bool:
        """Write an object only if it is still as it was read. None means that it was missing."""

    @abstractmethod
    def claim(self, name: str, data: bytes) -> Release | None:
        """Make an object, and hold it until it is released or this process ends.

        Returns None if another process was first.
        """

    @abstractmethod
    def is_claimed(self, name: str) -> bool: ...

    @abstractmethod
    def list(self, folder: str) -> Iterator[Listed]:
        """Every object beneath a folder, at any depth."""

    @abstractmethod
    def delete(self, names: Sequence[str]) -> None:
        """Missing objects are ignored."""

    @abstractmethod
    def _connect(self) -> None: ...

    def _check_version(self, marker: bytes) -> None:
        try:
            fields = json.loads(marker)
            version = fields["version"] if fields["format"] == FORMAT else None
        except (ValueError, LookupError, TypeError):
            version = None
        if version is None:
            raise InvalidArgumentError(
                f"{self.location} has a {_MARKER} that is damaged or is not this library's. "
                "Choose another location."
            )
        if version != VERSION:
            raise InvalidArgumentError(
                f"The store at {self.location} is of version {version!r:.20}, and this release "
                f"reads up to {VERSION}. Upgrade agent-microvm."
            )
