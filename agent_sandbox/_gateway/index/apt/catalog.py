"""What apt's lists say of each package: its files, and what it needs. Reading them blocks."""

import gzip
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from agent_sandbox._policy import installs

_FIELD = re.compile(
    r"^(Package|Version|Filename|Size|Depends|Pre-Depends|Provides): *(.*)", re.MULTILINE
)
# Each name comes first, or after a comma or a bar. A version or an architecture may follow it.
_RELATION = re.compile(r"(?:^|[,|])\s*([a-z0-9][a-z0-9+.-]*)")


class Release(NamedTuple):
    package: str
    version: str
    size: int


class Catalog:
    def __init__(self, lists: Iterable[Path], listing: Path) -> None:
        """`listing` gets all of the lists as one, which is what the guest's apt reads."""
        self.listing = listing
        self.files: dict[str, Release] = {}
        self._needs: dict[str, str] = defaultdict(str)
        self._providers: dict[str, list[str]] = defaultdict(list)
        with gzip.open(listing, "wt", compresslevel=1, encoding="utf-8") as merged:
            for path in lists:
                for paragraph in _paragraphs(path):
                    self._add(dict(_FIELD.findall(paragraph)))
                    merged.write(f"{paragraph}\n")

    def allowed_by(self, patterns: list[str]) -> set[str]:
        """The packages that match, and all that they may need."""
        if "*" in patterns:
            return set(self._needs)
        pending = [
            name for name in (*self._needs, *self._providers) if installs.matches(name, patterns)
        ]
        allowed = set(pending)
        while pending:
            name = pending.pop()
            is_real = name in self._needs
            needed = (
                _RELATION.findall(self._needs[name]) if is_real else self._providers.get(name, [])
            )
            pending += set(needed) - allowed
            allowed.update(needed)
        return allowed

    def _add(self, fields: dict[str, str]) -> None:
        if not {"Package", "Version", "Filename"} <= fields.keys():
            return
        name = fields["Package"]
        size = int(fields["Size"]) if fields.get("Size", "").isdecimal() else 0
        self.files[fields["Filename"].removeprefix("./")] = Release(name, fields["Version"], size)
        self._needs[name] += f",{fields.get('Pre-Depends', '')},{fields.get('Depends', '')}"
        for provided in _RELATION.findall(fields.get("Provides", "")):
            self._providers[provided].append(name)


def _paragraphs(path: Path) -> Iterator[str]:
    lines: list[str] = []
    with path.open(encoding="utf-8", errors="replace") as file:
        for line in file:
            if line.strip():
                lines.append(line.rstrip("\n") + "\n")
            elif lines:
                yield "".join(lines)
                lines = []
    if lines:
        yield "".join(lines)
