"""Sorts the entries of `Policy.allow_install` by their installer. packages.py reads pip's."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from agent_sandbox._policy import packages
from agent_sandbox._protocol.messages import Installer

_NAMES: dict[Installer, re.Pattern[str]] = {
    "npm": re.compile(r"(@[\w*][\w.*~-]{0,100}/)?[\w*][\w.*~-]{0,200}", re.ASCII),
    "apt": re.compile(r"[a-z0-9*][a-z0-9+.*-]{0,127}"),
}
_EXAMPLES = {"npm": "'npm:vite', 'npm:@types/*' or 'npm:*'", "apt": "'apt:jq' or 'apt:*'"}


def check_entry(entry: str) -> None:
    """Raise a ValueError that says how to write the entry, if it is not one."""
    for installer, pattern in _NAMES.items():
        if entry.startswith(f"{installer}:"):
            if not pattern.fullmatch(entry.partition(":")[2]):
                raise ValueError(
                    f"{entry!r} is not a package's name. Write it without a version, like "
                    f"{_EXAMPLES[installer]}"
                )
            return
    if ":" in entry:
        raise ValueError(f"{entry!r} has an unknown prefix. Use 'npm:', 'apt:', or none for pip")
    packages.parse_entry(entry)


def is_name(installer: Installer, text: str) -> bool:
    return "*" not in text and _NAMES[installer].fullmatch(text) is not None


def entries_for(installer: Installer, entries: Iterable[str]) -> list[str]:
    """Return that installer's entries, without their prefix."""
    wanted = "" if installer == "pip" else installer
    split = (entry.rpartition(":") for entry in entries)
    return [name for prefix, _, name in split if prefix == wanted]


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Anyone can make a scope of npm's, so only a bare `*` crosses into one."""
    return any(
        pattern == "*" or (fnmatchcase(name, pattern) and ("/" in name) == ("/" in pattern))
        for pattern in patterns
    )


def intersection(outer: tuple[str, ...], inner: tuple[str, ...]) -> tuple[str, ...]:
    """Return entries that allow no more than both lists do."""
    common = list(packages.intersection(entries_for("pip", outer), entries_for("pip", inner)))
    for installer in _NAMES:
        outers = entries_for(installer, outer)
        inners = entries_for(installer, inner)
        names = [name for name in inners if matches(name, outers)]
        names += [name for name in outers if matches(name, inners)]
        common += [f"{installer}:{name}" for name in names]
    return tuple(dict.fromkeys(common))
