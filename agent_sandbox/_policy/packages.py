"""The entries of `Policy.allow_install`, and the requirements that packages name."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

NAME = re.compile(r"[a-z0-9]([a-z0-9-]{0,126}[a-z0-9])?")
_ENTRY = re.compile(r"\s*([A-Za-z0-9*][A-Za-z0-9*._-]{0,127})\s*(?:\[([\w\s.,-]*)\])?\s*")


class Wanted(NamedTuple):
    """A package's name, or a glob for it, and the extras whose dependencies come with it."""

    name: str
    extras: frozenset[str] = frozenset()

    def covers(self, name: str) -> bool:
        return fnmatchcase(name, self.name)

    def __str__(self) -> str:
        return f"{self.name}[{','.join(sorted(self.extras))}]" if self.extras else self.name


def normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name.strip()).lower()


def leading_package(requirement: str) -> Wanted | None:
    if (match := _ENTRY.match(requirement)) is None:
        return None
    extras = filter(None, map(normalised, (match[2] or "").split(",")))
    return Wanted(normalised(match[1]), frozenset(extras))


def parse_package(entry: str) -> Wanted:
    if not _ENTRY.fullmatch(entry) or (wanted := leading_package(entry)) is None:
        raise ValueError(
            f"{entry!r} is not a package's name. Write it without a version, like 'requests', "
            "'httpx[http2]', 'types-*' or '*'"
        )
    return wanted


def allows(entries: Iterable[str], requirement: str) -> bool:
    """Its extras count too, since they bring further packages."""
    asked = leading_package(requirement)
    return asked is not None and any(
        entry.name == "*" or (entry.covers(asked.name) and asked.extras <= entry.extras)
        for entry in map(parse_package, entries)
    )


def intersection(outer: Iterable[str], inner: Iterable[str]) -> tuple[str, ...]:
    """Two globs that merely overlap, as `a*` and `*b` do, give nothing: never more than both."""
    common = []
    for a, b in ((parse_package(a), parse_package(b)) for b in inner for a in outer):
        if name := b.name if a.covers(b.name) else a.name if b.covers(a.name) else None:
            everything = [other.extras for one, other in ((a, b), (b, a)) if one.name == "*"]
            common.append(str(Wanted(name, (a.extras & b.extras).union(*everything))))
    return tuple(dict.fromkeys(common))
