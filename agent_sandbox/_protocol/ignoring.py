"""Git's rules for ignoring files. Both ends use them, and a guest may have no git."""

import errno
import fnmatch
import glob
import os
import re
import stat
from collections.abc import Callable, Iterable
from typing import BinaryIO, NamedTuple

_MAX_FILE_BYTES = 1024 * 1024
# Each path is tried against every rule, so a hostile file could keep the host busy for hours.
_MAX_STEPS = 5000
_PARTS = re.compile(r"\\(.)|\[([!^]?)(\]?(?:\[:[a-z]+:\]|[^\]]){0,255})\]")
_CLASSES = {"alnum": "a-zA-Z0-9", "alpha": "a-zA-Z", "digit": "0-9", "lower": "a-z", "upper": "A-Z"}
_Step = Callable[[str], object] | None
"""A test of one name in a path, or None for any number of names."""


class _Pattern(NamedTuple):
    steps: tuple[_Step, ...]
    is_negated: bool
    only_folders: bool

    def matches(self, names: list[str]) -> bool:
        last = self.steps[-1]
        if last is not None and not last(names[-1]):
            return False
        # A regular expression would take exponential time over a hostile pattern.
        ends = {0}
        for step in self.steps:
            if step is None:
                ends = set(range(min(ends), len(names) + 1))
            else:
                ends = {end + 1 for end in ends if end < len(names) and step(names[end])}
            if not ends:
                return False
        return len(names) in ends


class _File(NamedTuple):
    """`above` leads from its folder down to the top of the tree, and `below` from there to it."""

    above: str
    below: str
    patterns: list[_Pattern]


class Rules(NamedTuple):
    """What holds in one folder of a tree. The files are in order of precedence."""

    files: tuple[_File, ...] = ()
    ignores_case: bool = False

    @classmethod
    def from_outside(cls, texts: Iterable[tuple[str, str]], ignores_case: bool = False) -> "Rules":
        """From files above the tree: each one's way down to the tree, and its text."""
        rules = cls(ignores_case=ignores_case)
        for above, text in texts:
            rules = rules.with_text("", text, above)
        return rules

    def with_text(self, folder: str, text: str, above: str = "") -> "Rules":
        """`folder` is relative to the tree, and is empty or ends in a slash. Raises OSError."""
        lines = _lines_of(text)
        if not lines:
            return self
        steps = sum(len(pattern.steps) for file in self.files for pattern in file.patterns)
        if steps + sum(line.count("/") + 2 for line in lines) > _MAX_STEPS:
            raise OSError(errno.E2BIG, "there are too many rules", f"{folder}.gitignore")
        flags = re.IGNORECASE if self.ignores_case else re.NOFLAG
        file = _File(above, folder, [_pattern(line, flags) for line in lines])
        return self._replace(files=(file, *self.files))

    def ignores(self, path: str, *, is_folder: bool) -> bool:
        """The caller has found that none of the folders on the way is ignored."""
        for above, below, patterns in self.files:
            names = (above + path[len(below) :]).split("/")
            for pattern in patterns:
                if (is_folder or not pattern.only_folders) and pattern.matches(names):
                    return not pattern.is_negated
        return False


def read_rules(path: str) -> str:
    """As with git, what is missing or is not a regular file has no rules."""
    try:
        if not stat.S_ISREG(os.lstat(path).st_mode):
            return ""
    except (FileNotFoundError, NotADirectoryError):
        return ""
    with open(path, "rb") as file:
        return rules_in(file)


def rules_in(file: BinaryIO, size: int = _MAX_FILE_BYTES) -> str:
    """The text of at most `size` bytes, from the file's position on."""
    return file.read(min(size, _MAX_FILE_BYTES)).decode("utf-8-sig", errors="surrogateescape")


def _lines_of(text: str) -> list[str]:
    """The last line comes first, since it wins."""
    lines = (line.removesuffix("\r") for line in reversed(text.split("\n")))
    return [line for line in lines if line.strip(" /!") and not line.startswith("#")]


def _pattern(line: str, flags: re.RegexFlag) -> _Pattern:
    body = line.rstrip(" ")
    if body.endswith("\\") and body != line:
        body += " "
    path = body.removeprefix("!").removesuffix("/")
    names = path.removeprefix("/").split("/") if "/" in path else ["**", path]
    if names[-1] == "**":
        names.append("*")
    steps = tuple(None if name == "**" else _test_of(name, flags) for name in names)
    return _Pattern(steps, body.startswith("!"), body.endswith("/"))


def _test_of(name: str, flags: re.RegexFlag) -> _Step:
    return re.compile(fnmatch.translate(_PARTS.sub(_for_fnmatch, name)), flags).match


def _for_fnmatch(part: re.Match[str]) -> str:
    escaped, negation, members = part.groups()
    if escaped is not None:
        return glob.escape(escaped)
    for name, spelled_out in _CLASSES.items():
        members = members.replace(f"[:{name}:]", spelled_out)
    return f"[{'!' if negation else ''}{members}]"
