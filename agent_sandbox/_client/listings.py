"""Checks the file names that a guest sends."""

from typing import Self

from agent_sandbox._client.guest import field
from agent_sandbox._protocol.frames import Note, ProtocolError

_LONGEST_PATH, _LONGEST_NAME = 4096, 255
MAX_PATH_CHARACTERS = 16 * 1024 * 1024


class FileEntry(str):
    """A name in a folder of the guest: a string that also has the entry's size and kind."""

    size: int
    is_dir: bool

    @classmethod
    def _of(cls, name: str, size: int, is_dir: bool) -> Self:
        entry = cls(name)
        entry.size, entry.is_dir = size, is_dir
        return entry

    @property
    def name(self) -> str:
        return str(self)


class Listing:
    """Collects entries, each a relative path that cannot climb out of its folder."""

    def __init__(self, most: int) -> None:
        self.entries: list[FileEntry] = []
        self._most = most
        self._characters = 0

    @property
    def overflowed(self) -> bool:
        return len(self.entries) > self._most

    def add(self, note: Note) -> None:
        for item in field(note, "files", list):
            self.entries.append(entry := _entry(item))
            self._characters += len(entry)
        if len(self.entries) > self._most + 1 or self._characters > MAX_PATH_CHARACTERS:
            raise ProtocolError("a listing that is too long")


def _entry(item: object) -> FileEntry:
    match item:
        case [str(path), int(size), bool(is_dir)] if 0 <= size < 2**63 and _stays_inside(path):
            return FileEntry._of(path, size, is_dir)
    raise ProtocolError("a file name that no folder can hold")


def _stays_inside(path: str) -> bool:
    try:
        path.encode(errors="surrogateescape")
    except UnicodeError:
        return False
    names = set(path.split("/"))
    fits = len(path) <= _LONGEST_PATH and max(map(len, names)) <= _LONGEST_NAME
    climbs = names & {"", ".", ".."}
    return fits and "\0" not in path and not climbs
