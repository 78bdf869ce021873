"""Writes changes as a patch in git's format. Blocks."""

import base64
import io
import os
import re
import stat
import string
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from agent_sandbox._protocol import trees
from agent_sandbox._protocol.trees import Blob
from agent_sandbox._workspace.folder import can_be_written, place_of
from agent_sandbox._workspace.line_diff import hunks
from agent_sandbox._workspace.reading import Change

_MAX_TEXT_BYTES = 4 * 1024 * 1024
_NO_DIGEST = "0" * 40
_TO_ESCAPE = re.compile(rb'[^ -~]|["\\]')
# In a binary patch, each line begins with a letter for the number of its bytes.
_LENGTHS = (string.ascii_uppercase + string.ascii_lowercase).encode()


def old_texts(top: Path, changes: list[Change]) -> dict[str, bytes]:
    """The earlier versions that are text, as far as the host still has them."""
    texts = {
        change.path: _old_text(top, change.path, change.old) for change in changes if change.old
    }
    return {path: text for path, text in texts.items() if text is not None}


def patch_of(changes: list[Change], old_texts: dict[str, bytes], source: BinaryIO) -> bytes:
    """Git refuses a whole patch for one name like `.git`, so such files are left out."""
    patch = io.BytesIO()
    for change in changes:
        if can_be_written(change.path):
            for step in _steps(change):
                before = old_texts.get(step.path) if step.old else b""
                patch.writelines(_file_patch(step, before, source))
    return patch.getvalue()


def _steps(change: Change) -> list[Change]:
    """A file cannot become a link in one step."""
    old, new = change.old, change.new
    if old and new and stat.S_IFMT(old.mode) != stat.S_IFMT(new.mode):
        return [change._replace(new=None, size=0), change._replace(old=None)]
    return [change]


def _file_patch(change: Change, before: bytes | None, source: BinaryIO) -> Iterator[bytes]:
    old, new = change.old, change.new
    old_name = _quoted(f"a/{change.path}")
    new_name = _quoted(f"b/{change.path}")
    yield b"diff --git %s %s\n" % (old_name, new_name)
    yield _mode_lines(change).encode()
    digests = [blob.digest if blob else _NO_DIGEST for blob in (old, new)]
    if digests[0] == digests[1]:
        return
    same_mode = f" {old.mode:o}" if old and new and old.mode == new.mode else ""
    yield f"index {digests[0]}..{digests[1]}{same_mode}\n".encode()
    after = b"".join(change.content(source))
    if before is None or not _is_text(after):
        yield from _literal(after)
    elif before != after:
        yield b"--- %s\n" % (old_name if old else b"/dev/null")
        yield b"+++ %s\n" % (new_name if new else b"/dev/null")
        yield from hunks(io.BytesIO(before).readlines(), io.BytesIO(after).readlines())


def _mode_lines(change: Change) -> str:
    old, new = change.old, change.new
    if old and new:
        return "" if old.mode == new.mode else f"old mode {old.mode:o}\nnew mode {new.mode:o}\n"
    if new:
        return f"new file mode {new.mode:o}\n"
    assert old is not None
    return f"deleted file mode {old.mode:o}\n"


def _old_text(top: Path, path: str, old: Blob) -> bytes | None:
    with place_of(top, path) as place:
        status = place and place.status()
        if not place or not status or status.st_size > _MAX_TEXT_BYTES:
            return None
        if stat.S_IFMT(status.st_mode) != stat.S_IFMT(old.mode):
            return None
        content = b"".join(place.content(status))
    is_old = trees.blob_of(status.st_mode, len(content), [content]).digest == old.digest
    return content if is_old and _is_text(content) else None


def _is_text(content: bytes) -> bool:
    return len(content) <= _MAX_TEXT_BYTES and b"\0" not in content


def _literal(content: bytes) -> Iterator[bytes]:
    yield b"GIT binary patch\nliteral %d\n" % len(content)
    packed = zlib.compress(content)
    for start in range(0, len(packed), len(_LENGTHS)):
        part = packed[start : start + len(_LENGTHS)]
        yield b"%c%s\n" % (_LENGTHS[len(part) - 1], base64.b85encode(part, pad=True))
    yield b"\n"


def _quoted(path: str) -> bytes:
    name = os.fsencode(path)
    escaped = _TO_ESCAPE.sub(lambda found: b"\\%03o" % found[0][0], name)
    return name if escaped == name and b" " not in name else b'"%s"' % escaped
