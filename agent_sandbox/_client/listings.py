"""Collects the file names that a guest sends, within a bound."""

import stat
from typing import Self

from agent_sandbox._protocol.codec import ProtocolError
from agent_sandbox._protocol.messages import FileBatch

MAX_PATH_CHARACTERS = 16 * 1024 * 1024


class FileEntry(str):
    """A name in a folder of the guest: a string that also describes what it names.

    Attributes:
        size: The file's size in bytes. It is 0 for a folder.
        is_dir: Whether it is a folder. A link to a folder is not.
        is_link: Whether it is a symbolic link.
        mode: Its permissions, such as `0o644`.
        mtime: When it was last written, in seconds since 1970.
    """

    size: int
    is_dir: bool
    is_link: bool
    mode: int
    mtime: float
    _is_file: bool

    @classmethod
    def _of(cls, name: str, size: int, mode: int = stat.S_IFREG, mtime_ns: int = 0) -> Self:
        entry = cls(name)
        entry.size = size
        entry.is_dir = stat.S_ISDIR(mode)
        entry.is_link = stat.S_ISLNK(mode)
        entry.mode = stat.S_IMODE(mode)
        entry.mtime = mtime_ns / 1e9
        entry._is_file = stat.S_ISREG(mode)
        return entry

    @property
    def name(self) -> str:
        """The name as a plain string."""
        return str(self)


class Listing:
    """Takes one entry more than `max_entries`, which is how a guest says that there are more."""

    def __init__(self, max_entries: int) -> None:
        self.entries: list[FileEntry] = []
        self._max_entries = max_entries
        self._characters = 0

    @property
    def overflowed(self) -> bool:
        return len(self.entries) > self._max_entries

    def add(self, batch: FileBatch) -> None:
        for path, size, mode, mtime_ns in batch.files:
            self.entries.append(FileEntry._of(path, size, mode, mtime_ns))
            self._characters += len(path)
        if len(self.entries) > self._max_entries + 1 or self._characters > MAX_PATH_CHARACTERS:
            raise ProtocolError("a listing that is too long")
