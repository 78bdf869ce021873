"""Finds the lines that match a regular expression, in the files that git would not ignore."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase

from agent_sandbox._protocol.ignoring import Rules, read_rules

from ..layout import WORKSPACE
from .files import is_binary, lines_of

_SKIPPED_FOLDERS = (".git", "node_modules", ".venv", "__pycache__")
_SHOWN_CHARACTERS = 240
_CHARACTERS_BEFORE = 80


def search(pattern: str, path: str, glob: str | None, max_characters: int) -> None:
    """Print the matching lines, and last their count, from which the host makes a note."""
    try:
        expression = re.compile(pattern)
    except re.error as error:
        sys.exit(f"`pattern` is not a regular expression: {error}. Escape it with backslashes.")
    count = 0
    for found in _files_at(path):
        spellings = (os.path.relpath(found, path), os.path.relpath(found, WORKSPACE), found)
        if not glob or any(_matches(each, glob.removeprefix("./")) for each in spellings):
            for shown in _matching_lines(found, expression):
                count += 1
                if max_characters > 0:
                    max_characters -= len(shown)
                    print(shown)
    print(count)


def _matching_lines(path: str, expression: re.Pattern[str]) -> Iterator[str]:
    name = path.removeprefix(f"{WORKSPACE}/").replace("\n", "\\n")
    with suppress(OSError), open(path, "rb") as file:
        for number, line in enumerate(() if is_binary(file) else lines_of(file), 1):
            if match := expression.search(line):
                yield f"{name}:{number}:{_around(line, match.start())}"


def _around(line: str, position: int) -> str:
    if len(line) <= _SHOWN_CHARACTERS:
        return line
    start = max(position - _CHARACTERS_BEFORE, 0)
    stop = start + _SHOWN_CHARACTERS
    return "…" * (start > 0) + line[start:stop] + "…" * (stop < len(line))


def _matches(relative: str, glob: str) -> bool:
    """A glob without a slash is for a file's name. `**/` may stand for no folder at all."""
    if choices := re.search(r"\{([^{}]*)\}", glob):
        before, after = glob[: choices.start()], glob[choices.end() :]
        return any(_matches(relative, before + each + after) for each in choices[1].split(","))
    if relative == ".":
        return True
    subject = relative if "/" in glob else os.path.basename(relative)
    return fnmatchcase(subject, glob.replace("**/", "*"))


def _files_at(path: str) -> Iterator[str]:
    os.stat(path)
    if os.path.isfile(path):
        yield path
        return
    top = WORKSPACE if f"{path}/".startswith(f"{WORKSPACE}/") else path
    folder = ""
    rules = Rules()
    for name in filter(None, path.removeprefix(top).split("/")):
        rules = rules.with_text(folder, read_rules(f"{top}/{folder}.gitignore"))
        folder += f"{name}/"
    yield from _walk(top.rstrip("/"), folder, rules)


def _walk(top: str, folder: str, rules: Rules) -> Iterator[str]:
    rules = rules.with_text(folder, read_rules(f"{top}/{folder}.gitignore"))
    with suppress(OSError):
        for entry in sorted(os.scandir(f"{top}/{folder}"), key=lambda entry: entry.name):
            is_folder = entry.is_dir(follow_symlinks=False)
            if entry.name in _SKIPPED_FOLDERS or rules.ignores(
                folder + entry.name, is_folder=is_folder
            ):
                continue
            if is_folder:
                yield from _walk(top, f"{folder}{entry.name}/", rules)
            elif entry.is_file(follow_symlinks=False):
                yield entry.path
