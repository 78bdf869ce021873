"""Decides which packages may be installed: those that the policy names, and their dependencies."""

import json
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO

from agent_sandbox._policy.packages import Dependency, PackageSpec, parse_entry, parse_requirement

_DEFAULT_BUILD_TOOLS = ("setuptools", "wheel")
_READER_TIMEOUT_SECONDS = 60


class Allowlist:
    """The policy's packages, and those that the files fetched so far depend on."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._entries = [parse_entry(entry) for entry in entries]
        self._dependencies: dict[str, set[Dependency]] = {}
        self.allows_everything = any(entry.name == "*" for entry in self._entries)

    def add_dependencies(self, name: str, dependencies: Iterable[Dependency]) -> None:
        self._dependencies.setdefault(name, set()).update(dependencies)

    def allows(self, name: str) -> bool:
        """Search the known dependency graph for `name`, starting from the policy's entries."""
        pending = [
            PackageSpec(known, entry.extras)
            for entry in self._entries
            for known in (name, *self._dependencies)
            if entry.matches(known)
        ]
        seen = set(pending)
        while pending:
            package = pending.pop()
            if package.name == name:
                return True
            for dependency, for_extras in self._dependencies.get(package.name, ()):
                is_needed = not for_extras or not for_extras.isdisjoint(package.extras)
                if is_needed and dependency not in seen:
                    seen.add(dependency)
                    pending.append(dependency)
        return False


def requirements_in(filename: str, archive: IO[bytes]) -> list[Dependency]:
    """Read the dependencies that a wheel or a source archive declares. This blocks.

    An unreadable archive declares none, and the guest's pip will say what is wrong with it.
    """
    lines: list[str] = [] if filename.endswith(".whl") else list(_DEFAULT_BUILD_TOOLS)
    reader = Path(__file__).with_name("reader.py")
    with suppress(subprocess.SubprocessError):
        output = subprocess.check_output(
            [sys.executable, "-I", "-S", str(reader), filename],
            stdin=archive,
            stderr=subprocess.DEVNULL,
            timeout=_READER_TIMEOUT_SECONDS,
        )
        lines += json.loads(output)
    parsed = map(parse_requirement, lines)
    return [dependency for dependency in parsed if dependency is not None]
