"""Parses the entries of `Policy.allow_install`, and the requirements that packages declare.

`packaging` is imported on first use, because it is slow to import and most policies never need it.
"""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

_MAX_NAME_CHARS = 128
# An archive may declare thousands of requirements, and `packaging` is slow on long or nested ones.
_MAX_PARSED_CHARS = 200
_MAX_PARSED_PARENTHESES = 8
# A name that may contain `*`, and then any extras. PEP 508 has no globs.
_NAME_AND_EXTRAS = re.compile(r"\s*([A-Za-z0-9*][A-Za-z0-9*._-]{0,127})\s*(?:\[([\w\s.,-]*)\])?\s*")
# `packaging` can evaluate a marker, but has no public way to list the extras that it tests.
_EXTRA_IN_MARKER = re.compile(r"""extra\s*==\s*['"]([^'"]*)""")


class PackageSpec(NamedTuple):
    """A package's name, or a glob for it, and the extras whose dependencies come with it."""

    name: str
    extras: frozenset[str] = frozenset()

    def matches(self, name: str) -> bool:
        return fnmatchcase(name, self.name)

    def __str__(self) -> str:
        return f"{self.name}[{','.join(sorted(self.extras))}]" if self.extras else self.name


class Dependency(NamedTuple):
    """A package that another package requires."""

    package: PackageSpec
    for_extras: frozenset[str] = frozenset()
    """The extras of the other package that need it. Empty if it is always needed."""


def normalize_name(name: str) -> str:
    """Return the canonical spelling of the name of a package or an extra."""
    from packaging.utils import canonicalize_name

    return canonicalize_name(name.strip())


def is_valid_name(name: str) -> bool:
    """Return whether this is a package's name in its canonical spelling."""
    from packaging.utils import is_normalized_name

    return len(name) <= _MAX_NAME_CHARS and is_normalized_name(name)


def parse_entry(entry: str) -> PackageSpec:
    """Parse an entry of `allow_install`, or raise a ValueError that says how to write one."""
    match = _NAME_AND_EXTRAS.fullmatch(entry)
    if match is None:
        raise ValueError(
            f"{entry!r} is not a package's name. Write it without a version, like 'requests', "
            "'httpx[http2]', 'types-*' or '*'"
        )
    return _spec_from_match(match)


def parse_requirement(text: str) -> Dependency | None:
    """Parse an untrusted requirement. Return None if it names no package.

    Of its marker, only the extras count. The guest's pip evaluates the rest, for its own Python.
    """
    return _parse_standard(text) or _parse_leniently(text)


def allows(entries: Iterable[str], requirement: str) -> bool:
    """Return whether an entry allows the requirement, and its extras, which add more packages."""
    parsed = parse_requirement(requirement)
    if parsed is None:
        return False
    asked = parsed.package
    return any(
        entry.name == "*" or (entry.matches(asked.name) and asked.extras <= entry.extras)
        for entry in map(parse_entry, entries)
    )


def intersection(outer: Iterable[str], inner: Iterable[str]) -> tuple[str, ...]:
    """Return entries that allow no more than both lists do.

    Two globs that only overlap, such as `a*` and `*b`, contribute nothing.
    """
    outer_specs = [parse_entry(entry) for entry in outer]
    common = [_intersect(a, b) for b in map(parse_entry, inner) for a in outer_specs]
    return tuple(dict.fromkeys(str(spec) for spec in common if spec is not None))


def _intersect(a: PackageSpec, b: PackageSpec) -> PackageSpec | None:
    if a.matches(b.name):
        name = b.name
    elif b.matches(a.name):
        name = a.name
    else:
        return None
    extras = a.extras & b.extras
    # A bare `*` allows every extra.
    if a.name == "*":
        extras |= b.extras
    if b.name == "*":
        extras |= a.extras
    return PackageSpec(name, extras)


def _parse_standard(text: str) -> Dependency | None:
    from packaging.requirements import Requirement

    if len(text) > _MAX_PARSED_CHARS or text.count("(") > _MAX_PARSED_PARENTHESES:
        return None
    # `packaging` reads a marker's strings as Python literals, where a bad escape prints a warning.
    if "\\" in text:
        return None
    try:
        requirement = Requirement(text)
        marker = str(requirement.marker or "")
    except (ValueError, SyntaxError):
        return None
    return Dependency(_spec(requirement.name, requirement.extras), _extras_in(marker))


def _parse_leniently(text: str) -> Dependency | None:
    """Read what `packaging` refuses or was not given, such as an old package's `pytz>dev`."""
    match = _NAME_AND_EXTRAS.match(text)
    if match is None:
        return None
    return Dependency(_spec_from_match(match), _extras_in(text))


def _extras_in(marker: str) -> frozenset[str]:
    return frozenset(map(normalize_name, _EXTRA_IN_MARKER.findall(marker)))


def _spec_from_match(match: re.Match[str]) -> PackageSpec:
    name, extras = match.groups(default="")
    return _spec(name, extras.split(","))


def _spec(name: str, extras: Iterable[str]) -> PackageSpec:
    normalized_extras = frozenset(normalize_name(extra) for extra in extras if extra.strip())
    return PackageSpec(normalize_name(name), normalized_extras)
