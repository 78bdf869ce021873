"""Reads host files into the stream that a guest unpacks as a tree. Blocks."""

import errno
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from agent_sandbox._protocol import trees
from agent_sandbox._protocol.frames import MAX_PAYLOAD
from agent_sandbox._protocol.trees import Entry

T = TypeVar("T")

# A piece is sent while the next is read, so a small one lets the guest begin early.
_MAX_PARTS_IN_PIECE = 1500
# The file may have become a link or a pipe since it was listed.
_OPEN = os.O_RDONLY | sum(getattr(os, name, 0) for name in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))


class Member(NamedTuple):
    """One entry of a tree.

    Attributes:
        path: Its path within the tree.
        source: Its path on the host.
        status: That of `source`, without following a link.
        content: What to send in place of the file's content, or of the link's target.
    """

    path: str
    source: str
    status: os.stat_result
    content: bytes | None = None


def parts_of(member: Member) -> tuple[Entry, Iterable[bytes]]:
    """Its entry, and its content."""
    status = member.status
    content = member.content
    if content is None and stat.S_ISREG(status.st_mode):
        entry = Entry(member.path, status.st_mode, status.st_mtime_ns, status.st_size)
        return entry, read_file(member.source, status.st_size)
    if content is None:
        content = link_target(member.source) if stat.S_ISLNK(status.st_mode) else b""
    return Entry(member.path, status.st_mode, status.st_mtime_ns, len(content)), [content]


def packed(member: Member) -> Iterator[bytes]:
    entry, content = parts_of(member)
    yield trees.header(entry)
    yield from content
    yield trees.trailer()


def in_pieces(members: Iterable[T], pack: Callable[[T], Iterable[bytes]]) -> Iterator[bytes]:
    """The whole stream. No piece is empty."""
    parts = []
    size = 0
    for member in members:
        for part in pack(member):
            parts.append(part)
            size += len(part)
            if size >= MAX_PAYLOAD or len(parts) >= _MAX_PARTS_IN_PIECE:
                yield b"".join(parts)
                parts.clear()
                size = 0
    yield b"".join([*parts, trees.END])


def read_file(path: str, size: int) -> Iterator[bytes]:
    fd = os.open(path, _OPEN)
    try:
        yield from trees.file_content(fd, size, path)
    finally:
        os.close(fd)


def link_target(path: str) -> bytes:
    return os.fsencode(os.readlink(path).replace(os.sep, "/"))


def members_to_upload(source: Path, name: str) -> tuple[list[Member], list[str]]:
    """The file or folder under that name, and the paths within it that are left out."""
    top = source.resolve(strict=True)
    if not (top.is_file() or top.is_dir()):
        raise OSError(errno.EINVAL, "it is neither a regular file nor a folder")
    members = []
    left_out = []
    pending = [(name, top)]
    while pending:
        relative, path = pending.pop()
        member = Member(relative, str(path), path.lstat())
        mode = member.status.st_mode
        if stat.S_ISDIR(mode):
            members.append(member)
            pending += [(f"{relative}/{child.name}", child) for child in path.iterdir()]
        elif stat.S_ISREG(mode):
            members.append(member)
        elif stat.S_ISLNK(mode) and (target := _target_inside(path, top)):
            members.append(member._replace(content=target))
        else:
            left_out.append(path.relative_to(top).as_posix())
    return members, left_out


def _target_inside(link: Path, top: Path) -> bytes | None:
    """A target that also works in a copy of `top`. None if the link leads out of it."""
    destination = Path(os.path.realpath(link))
    if not destination.is_relative_to(top):
        return None
    written = os.readlink(link)
    depth = len(link.relative_to(top).parts) - 1
    climbs_out = Path(os.path.normpath(written)).parts.count("..") > depth
    if os.path.isabs(written) or climbs_out:
        written = os.path.relpath(destination, link.parent)
    return os.fsencode(written.replace(os.sep, "/"))
