"""Keeps track of how /workspace differs from its base, which is what the host last had.

The base is a file in the guest, so it follows each fork, save and checkpoint. The code can change
it, but the host signs each version in it.
"""

import errno
import json
import os
import stat
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO, TypedDict

from agent_sandbox._protocol import trees
from agent_sandbox._protocol.ignoring import Rules, read_rules
from agent_sandbox._protocol.messages import Done, MarkApplied, PackChanges, UnpackWorkspace
from agent_sandbox._protocol.stream import Stream
from agent_sandbox._protocol.trees import Entry

from ..layout import HAS_ROOT, WORKSPACE, as_user
from . import children
from .trees import partial_beside, unpacked

_HOME = "/tmp/.home"
_BASE = "/tmp/.workspace-base"
_FORMAT = 1


class _Base(TypedDict):
    format: int
    outer_rules: list[tuple[str, str]]
    versions: dict[str, str]
    stamps: dict[str, str]
    """A file that still has its stamp need not be read."""


def home_outside(path_variable: str) -> dict[str, str]:
    """Make a home that keeps installs and caches out of the tree, and return its variables."""
    with as_user():
        os.makedirs(_HOME, exist_ok=True)
    return {"HOME": _HOME, "PATH": path_variable.replace(f"{WORKSPACE}/", f"{_HOME}/")}


async def unpack(stream: Stream, request: UnpackWorkspace) -> None:
    await children.receive_into(partial(_unpack, request), stream)
    stream.write_reply(request, Done())


async def pack_changes(stream: Stream, request: PackChanges) -> None:
    await children.send_from(partial(_pack_changes, request), stream)
    stream.write_reply(request, Done())


async def mark_applied(stream: Stream, request: MarkApplied) -> None:
    await children.receive_into(_mark_applied, stream)
    stream.write_reply(request, Done())


def _unpack(request: UnpackWorkspace, source: BinaryIO) -> None:
    versions = {path: version for path, version in unpacked(WORKSPACE, source) if version}
    stamps = {path: _stamp(os.lstat(path)) for path in versions}
    _save(_Base(format=_FORMAT, outer_rules=request.outer_rules, versions=versions, stamps=stamps))


def _mark_applied(source: BinaryIO) -> None:
    children.become_user()
    base = _load()
    while entry := trees.read_entry(source):
        base["stamps"].pop(entry.path, None)
        base["versions"].pop(entry.path, None)
        if version := trees.read_version(source):
            base["versions"][entry.path] = version
    _save(base)


def _pack_changes(request: PackChanges, pipe: BinaryIO) -> None:
    # Where the code may use sudo, some of its files are for root alone to read.
    if not HAS_ROOT:
        children.become_user()
    base = _load()
    os.chdir(WORKSPACE)
    bytes_left = request.max_bytes
    for count, entry in enumerate(_changes(base, request.max_bytes)):
        bytes_left -= entry.size
        if bytes_left < 0:
            raise OSError(errno.EFBIG, "")
        pipe.write(trees.header(entry))
        pipe.writelines(_content(entry))
        pipe.write(trees.trailer(base["versions"].get(entry.path, "")))
        if count == request.max_entries:
            break
    pipe.write(trees.END)


def _changes(base: _Base, max_bytes: int) -> Iterator[Entry]:
    unseen = dict(base["versions"])
    for path, status in _files(base):
        version = unseen.pop(path, None)
        if version is not None and base["stamps"].get(path) == _stamp(status):
            continue
        entry = Entry(path, trees.git_mode(status.st_mode), size=status.st_size)
        # A huge sparse file would take for ever to read.
        if version is None or entry.size > max_bytes or not _has_version(entry, version):
            yield entry
    for path in unseen:
        yield Entry(path, mode=0)


def _files(base: _Base) -> Iterator[tuple[str, os.stat_result]]:
    """Each file and link that is in the base, or that git does not ignore."""
    known = base["versions"]
    known_folders = {""}
    for path in known:
        while (path := path.rpartition("/")[0]) not in known_folders:
            known_folders.add(path)
    # A folder has no rules if it is ignored as a whole.
    pending: list[tuple[str, Rules | None]] = [("", Rules.from_outside(base["outer_rules"]))]
    while pending:
        folder, rules = pending.pop()
        entries = {entry.name: entry for entry in os.scandir(folder or ".")}
        if entries.pop(".git", None):
            rules = Rules().with_text(folder, read_rules(f"{folder}.git/info/exclude"))
        if rules is not None and ".gitignore" in entries:
            rules = rules.with_text(folder, read_rules(f"{folder}.gitignore"))
        for name, entry in entries.items():
            path = folder + name
            if entry.is_dir(follow_symlinks=False):
                if rules is not None and not rules.ignores(path, is_folder=True):
                    pending.append((f"{path}/", rules))
                elif path in known_folders:
                    pending.append((f"{path}/", None))
            elif path in known or (rules is not None and not rules.ignores(path, is_folder=False)):
                status = entry.stat(follow_symlinks=False)
                if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                    yield path, status


def _has_version(entry: Entry, version: str) -> bool:
    mode, digest = trees.blob_of(entry.mode, entry.size, _content(entry))
    return version.startswith(f"{mode:o} {digest} ")


def _content(entry: Entry) -> Iterator[bytes]:
    if stat.S_ISLNK(entry.mode):
        yield os.fsencode(os.readlink(entry.path))
    elif entry.size:
        with open(entry.path, "rb", buffering=0) as file:
            yield from trees.file_content(file.fileno(), entry.size, entry.path)


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_mode} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _load() -> _Base:
    try:
        with open(_BASE, "rb") as file:
            base: _Base = json.load(file)
    except (FileNotFoundError, ValueError):
        raise OSError(errno.ENODATA, "") from None
    if base["format"] != _FORMAT:
        raise OSError(errno.ENODATA, "")
    return base


def _save(base: _Base) -> None:
    path = partial_beside(_BASE)
    with open(path, "w", encoding="ascii") as file:
        file.write(json.dumps(base))
    os.rename(path, _BASE)
