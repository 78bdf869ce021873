"""Which packages the policy allows, as what they depend on becomes known."""

import json
import re
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO

from agent_sandbox._policy.packages import Wanted, leading_package, normalised, parse_package

_EXTRA = re.compile(r"""extra\s*==\s*['"]([^'"]*)""")
_DEFAULT_BUILD_TOOLS = ("setuptools", "wheel")
_READING_SECONDS = 60

Requirement = tuple[Wanted, frozenset[str]]
"""A package, and the extras that bring it in; none if it is always needed."""


class Allowance:
    """The policy's packages, and those that the files fetched so far depend on."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._entries = [parse_package(entry) for entry in entries]
        self._requirements: dict[str, set[Requirement]] = {}
        self.is_total = any(entry.name == "*" for entry in self._entries)

    def learn(self, name: str, requirements: Iterable[Requirement]) -> None:
        self._requirements.setdefault(name, set()).update(requirements)

    def covers(self, name: str) -> bool:
        pending = [
            Wanted(known, entry.extras)
            for entry in self._entries
            for known in (name, *self._requirements)
            if entry.covers(known)
        ]
        seen = set(pending)
        while pending:
            if (wanted := pending.pop()).name == name:
                return True
            for needed, extras in self._requirements.get(wanted.name, ()):
                if needed not in seen and (not extras or extras & wanted.extras):
                    seen.add(needed)
                    pending.append(needed)
        return False


def requirements_in(filename: str, archive: IO[bytes]) -> list[Requirement]:
    """Blocks. What cannot be read names nothing, and the guest's pip will say what is wrong."""
    lines: list[str] = [] if filename.endswith(".whl") else [*_DEFAULT_BUILD_TOOLS]
    reader = [sys.executable, "-I", "-S", str(Path(__file__).with_name("reader.py")), filename]
    with suppress(subprocess.SubprocessError):
        lines += json.loads(
            subprocess.check_output(
                reader, stdin=archive, stderr=subprocess.DEVNULL, timeout=_READING_SECONDS
            )
        )
    return [
        (wanted, frozenset(map(normalised, _EXTRA.findall(line))))
        for line in lines
        if (wanted := leading_package(line)) is not None
    ]
