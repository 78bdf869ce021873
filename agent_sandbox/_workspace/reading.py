"""Reads the changes that a guest has sent. Any of them may be hostile. Blocks."""

import errno
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from agent_sandbox._checkpoints.keys import key_path
from agent_sandbox._client.listings import MAX_PATH_CHARACTERS
from agent_sandbox._client.transfers import MAX_ENTRIES
from agent_sandbox._errors import FileError, file_error, some_of
from agent_sandbox._protocol import trees
from agent_sandbox._protocol.codec import ProtocolError
from agent_sandbox._protocol.messages import MAX_PATH_LENGTH, stays_inside_its_folder
from agent_sandbox._protocol.trees import Blob, Entry
from agent_sandbox._workspace.folder import folders_of
from agent_sandbox._workspace.versions import Signer

_MAX_DEPTH = 64
_TOO_MANY = "Remove them, or list them in .gitignore."


class Change(NamedTuple):
    """`old` is None for an added file, and `new` for a deleted one. The rest locates `new`."""

    path: str
    old: Blob | None
    new: Blob | None
    offset: int
    size: int

    def content(self, source: BinaryIO) -> Iterator[bytes]:
        source.seek(self.offset)
        return trees.read_content(source, self.size)


def read_changes(file: Path) -> list[Change]:
    """They are sorted by path."""
    signer = Signer()
    changes: dict[str, Change] = {}
    names: set[str] = set()
    characters = 0
    try:
        with file.open("rb") as source:
            while entry := trees.read_entry(source):
                if entry.path in changes:
                    raise ProtocolError("a file twice")
                changes[entry.path] = _read_change(entry, source, signer)
                new_names = {entry.path, *folders_of(entry.path)} - names
                names |= new_names
                characters += sum(map(len, new_names))
                if len(names) > MAX_ENTRIES or characters > MAX_PATH_CHARACTERS:
                    raise _refusal(errno.E2BIG, f"too many files have changed. {_TOO_MANY}")
    except ProtocolError as error:
        raise _refusal(errno.EBADMSG, f"the sandbox sent {error}.") from None
    return sorted(change for change in changes.values() if change.old != change.new)


def _read_change(entry: Entry, source: BinaryIO, signer: Signer) -> Change:
    path = entry.path
    if not stays_inside_its_folder(path):
        raise ProtocolError("a file name that no folder can hold")
    if path.count("/") >= _MAX_DEPTH:
        problem = f"{some_of([path])} lies more than {_MAX_DEPTH} folders deep."
        raise _refusal(errno.ENAMETOOLONG, problem)
    offset = source.tell()
    new = _read_blob(entry, source)
    version = trees.read_version(source)
    try:
        old = signer.blob_in(path, version) if version else None
    except ValueError:
        raise _refusal(
            errno.EBADMSG,
            f"the key {key_path()} does not vouch for the earlier version of {some_of([path])}. "
            "Give every host that shares a sandbox the same key.",
        ) from None
    return Change(path, old, new, offset, entry.size)


def _read_blob(entry: Entry, source: BinaryIO) -> Blob | None:
    if not (entry.mode or entry.size):
        return None
    if entry.mode != trees.git_mode(entry.mode):
        raise ProtocolError("what is neither a file nor a link")
    content = trees.read_content(source, entry.size)
    if not stat.S_ISLNK(entry.mode):
        return trees.blob_of(entry.mode, entry.size, content)
    if not 0 < entry.size < MAX_PATH_LENGTH or b"\0" in (target := b"".join(content)):
        raise ProtocolError("a link that no folder can hold")
    return trees.blob_of(entry.mode, entry.size, [target])


def _refusal(code: int, problem: str) -> FileError:
    return file_error(code, f"Cannot collect the changes: {problem}")
