"""Reads, writes and edits a text file. What an edit does not name keeps its bytes."""

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO

from ..files.trees import partial_beside

MAX_LINE_CHARACTERS = 2000
_SNIFFED_BYTES = 8192
_MAX_LINE_BYTES = 1 << 20
_MAX_LISTED = 200
_MAX_PLACES_NAMED = 10


def read(path: str, offset: int, limit: int | None, max_characters: int) -> None:
    """Print numbered lines, and last the count of all lines, from which the host makes a note."""
    if os.path.isdir(path):
        entries = sorted(os.scandir(path), key=lambda entry: entry.name)
        names = [entry.name + "/" * entry.is_dir() for entry in entries[:_MAX_LISTED]]
        sys.exit(f"{path} is a folder, with {len(entries)} entries: {', '.join(names)}")
    count = 0
    with open_regular(path) as file:
        if is_binary(file):
            size = os.fstat(file.fileno()).st_size
            sys.exit(f"{path} has {size:,} bytes that are not UTF-8 text. Read it with code.")
        for count, line in enumerate(lines_of(file), 1):
            if max_characters > 0 and offset <= count and (limit is None or count < offset + limit):
                shown = f"{count}\t{shortened(line, MAX_LINE_CHARACTERS)}"
                max_characters -= len(shown)
                print(shown)
    print(count)


def write(path: str, content: str) -> None:
    data = content.encode(errors="replace")
    os.makedirs(os.path.dirname(path), exist_ok=True)
    _replace(path, data)
    print(f"Wrote {len(data):,} bytes to {path}.")


def edit(path: str, old_text: str, new_text: str, replace_all: bool) -> None:
    with open_regular(path) as file:
        content = file.read()
    old = old_text.encode(errors="replace")
    new = new_text.encode(errors="replace")
    # A model is shown no carriage returns, and writes none.
    has_crlf = content.count(b"\r\n") * 2 > content.count(b"\n")
    if b"\r" not in old + new and _with_crlf(old) in content and (has_crlf or old not in content):
        old = _with_crlf(old)
        new = _with_crlf(new)
    count = content.count(old)
    if count == 0:
        sys.exit(f"Nothing was changed: `old_text` is not in {path}. {_near_miss(content, old)}")
    lines = ", ".join(map(str, _line_numbers(content, old)))
    if count > 1 and not replace_all:
        sys.exit(
            f"Nothing was changed: `old_text` is in {path} {count} times, at lines {lines}. "
            "Include more of the lines around it, or set `replace_all`."
        )
    _replace(path, content.replace(old, new))
    print(f"Edited {path} at line {lines}." if count == 1 else f"Edited {count} places in {path}.")


def open_regular(path: str) -> BinaryIO:
    """A pipe or a device might never end."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        sys.exit(f"{path} is not a regular file.")
    return open(path, "rb")


def is_binary(file: BinaryIO) -> bool:
    start = file.read(_SNIFFED_BYTES)
    file.seek(0)
    return b"\0" in start


def lines_of(file: BinaryIO) -> Iterator[str]:
    """Only the start of a huge line is kept."""
    while line := file.readline(_MAX_LINE_BYTES):
        end = line
        while end and not end.endswith(b"\n"):
            end = file.readline(_MAX_LINE_BYTES)
        yield line.decode("utf-8-sig", "replace").removesuffix("\n").removesuffix("\r")


def shortened(line: str, size: int) -> str:
    return line if len(line) <= size else f"{line[:size]}[... the rest of this line is cut]"


def _with_crlf(text: bytes) -> bytes:
    return text.replace(b"\n", b"\r\n")


def _line_numbers(content: bytes, part: bytes) -> Iterator[int]:
    start = content.find(part)
    for _ in range(_MAX_PLACES_NAMED):
        if start < 0:
            return
        yield content.count(b"\n", 0, start) + 1
        start = content.find(part, start + len(part))


def _near_miss(content: bytes, old: bytes) -> str:
    if old.strip() and b" ".join(old.split()) in b" ".join(content.split()):
        return "It is there with other white space. Read the file, and copy that exactly."
    return "Read the file, and copy the text exactly, without the line numbers."


def _replace(path: str, content: bytes) -> None:
    """In one step, so that a full disk leaves the old content. A link is followed."""
    path = os.path.realpath(path)
    mode = None
    with suppress(FileNotFoundError), open_regular(path), open(path, "ab") as existing:
        mode = stat.S_IMODE(os.fstat(existing.fileno()).st_mode)
    temporary = partial_beside(path)
    try:
        with open(temporary, "xb") as file:
            file.write(content)
        if mode is not None:
            os.chmod(temporary, mode)
        os.replace(temporary, path)
    except OSError as error:
        with suppress(OSError):
            os.unlink(temporary)
        raise OSError(error.errno, error.strerror, path) from None
