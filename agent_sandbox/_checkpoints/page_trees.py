"""A stored tree of files: its entries, and where each page of their content is.

A tree is named by its own SHA-256, and holds its packs' hashes. So whoever vouches for a tree's
name vouches for all of its content.
"""

import hashlib
import os
import stat
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, NonNegativeInt, StringConstraints

from agent_sandbox._checkpoints.encoder import BLOCK_PAGES, EXTENT, HASH_BYTES, TABLE_ROW, zstd
from agent_sandbox._store.objects import Objects

Kind = Literal["folder", "file", "symlink", "hardlink"]
Sha256 = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]


class Damaged(Exception):
    """Something that was stored is missing, or is not what was written."""


class Entry(NamedTuple):
    """`target` is a symbolic link's, or the path of the file that a hard link repeats."""

    path: str
    kind: Kind
    size: int = 0
    is_executable: bool = False
    mtime_ns: int = 0
    target: str = ""


class Pack(BaseModel):
    """A pack is named by its table's hash."""

    model_config = ConfigDict(frozen=True)

    table_hash: Sha256
    table_start: NonNegativeInt
    hashes_hash: Sha256
    pages: NonNegativeInt

    @property
    def table_size(self) -> int:
        return -(-self.pages // BLOCK_PAGES) * TABLE_ROW.size

    @property
    def hashes_range(self) -> tuple[int, int]:
        return self.table_start + self.table_size, self.pages * HASH_BYTES


Source = Pack | str
"""A string names a file of the template's snapshot."""


class _Header(BaseModel):
    entries: list[tuple[bytes, Kind, NonNegativeInt, bool, NonNegativeInt, bytes]]
    sources: dict[int, Source]

    # A file's name need not be UTF-8.
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")


@dataclass(frozen=True)
class Tree:
    entries: list[Entry]
    sources: dict[int, Source]
    extents: bytes
    """The pages of each file in turn. No extent spans two files."""

    def pages_by_pack(self) -> Counter[Pack]:
        """How many pages the tree takes from each pack."""
        by_number: Counter[int] = Counter()
        for number, _, count in EXTENT.iter_unpack(self.extents):
            by_number[number] += count
        pages: Counter[Pack] = Counter()
        for number, count in by_number.items():
            if isinstance(source := self.sources.get(number), Pack):
                pages[source] += count
        return pages

    def write(self, objects: Objects, folder: str) -> str:
        """Returns its name. Blocks."""
        entries = [
            (os.fsencode(path), kind, size, is_executable, mtime_ns, os.fsencode(target))
            for path, kind, size, is_executable, mtime_ns, target in self.entries
        ]
        header = _Header(entries=entries, sources=self.sources).model_dump_json().encode()
        data = zstd.compress(header + b"\n" + self.extents)
        name = hashlib.sha256(data).hexdigest()
        objects.write(f"{folder}/trees/{name}", data)
        return name

    @classmethod
    def read(cls, objects: Objects, folder: str, name: str) -> Self:
        """Blocks."""
        data = verified(objects.read(f"{folder}/trees/{name}"), name)
        try:
            text, _, extents = zstd.decompress(data).partition(b"\n")
            header = _Header.model_validate_json(text)
        except (zstd.ZstdError, ValueError):
            raise Damaged from None
        entries = [
            Entry._make((os.fsdecode(path), *facts, os.fsdecode(target)))
            for path, *facts, target in header.entries
        ]
        return cls(entries, header.sources, extents)


def verified(data: bytes | None, sha256: str) -> bytes:
    if data is None or hashlib.sha256(data).hexdigest() != sha256:
        raise Damaged
    return data


def pack_name(folder: str, pack: Pack) -> str:
    return f"{folder}/packs/{pack.table_hash}"


def scan(tops: Mapping[str, Path]) -> dict[Entry, Path]:
    """The entries of the files and folders that `tops` names, each folder before its content."""
    found = {}
    first_links: dict[tuple[int, int], str] = {}
    for name, path, status in _walk(tops):
        inode = (status.st_dev, status.st_ino)
        if stat.S_ISDIR(status.st_mode):
            entry = Entry(name, "folder")
        elif stat.S_ISLNK(status.st_mode):
            entry = Entry(name, "symlink", target=os.readlink(path))
        elif inode in first_links:
            entry = Entry(name, "hardlink", target=first_links[inode])
        else:
            first_links[inode] = name
            is_executable = bool(status.st_mode & stat.S_IXUSR)
            entry = Entry(name, "file", status.st_size, is_executable, max(status.st_mtime_ns, 0))
        found[entry] = path
    return found


def contents_of(folder: Path) -> dict[str, Path]:
    return {path.name: path for path in folder.iterdir()}


def _walk(tops: Mapping[str, Path]) -> Iterator[tuple[str, Path, os.stat_result]]:
    pending = sorted(tops.items(), reverse=True)
    while pending:
        name, path = pending.pop()
        status = path.lstat()
        yield name, path, status
        if stat.S_ISDIR(status.st_mode):
            children = sorted(path.iterdir(), reverse=True)
            pending += [(f"{name}/{child.name}", child) for child in children]
