"""Prints the requirements that a package's archive names. None of its code is run.

This runs as a script, with bounded memory and time: Python's readers of zip, tar and TOML can be
made to take any amount of both. So it imports nothing of ours.
"""

import json
import re
import sys
import tarfile
import tomllib
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from email.parser import HeaderParser
from itertools import islice

_WHEEL_METADATA = re.compile(r"[^/]+\.dist-info/METADATA")
_SOURCE_METADATA = re.compile(
    r"[^/]+/(PKG-INFO|pyproject\.toml|(src/)?[^/]+\.egg-info/requires\.txt)"
)
_MAX_METADATA_BYTES = 2 * 1024 * 1024
_MAX_MEMORY_BYTES = 256 * 1024 * 1024
_MAX_REQUIREMENTS = 2000
_MAX_REQUIREMENT_CHARS = 500
# In requires.txt, a line and its section's extra are joined, and must fit in that limit together.
_MAX_LINE_CHARS = 300
_MAX_EXTRA_CHARS = 100


def _members(filename: str) -> Iterator[tuple[str, bytes]]:
    """Yield the path and content of each metadata file in the archive on standard input."""
    metadata = _WHEEL_METADATA if filename.endswith(".whl") else _SOURCE_METADATA
    if not filename.endswith(".tar.gz"):
        with zipfile.ZipFile(sys.stdin.buffer) as files:
            for path in filter(metadata.fullmatch, files.namelist()):
                yield path, files.open(path).read(_MAX_METADATA_BYTES)
        return
    with tarfile.open(fileobj=sys.stdin.buffer, mode="r|gz") as archive:
        for member in archive:
            if member.isreg() and metadata.fullmatch(member.name):
                file = archive.extractfile(member)
                yield member.name, file.read(_MAX_METADATA_BYTES) if file else b""


def _requirements(path: str, text: str) -> Iterator[object]:
    if path.endswith(".toml"):
        with suppress(ValueError, TypeError, AttributeError):
            project = tomllib.loads(text)
            yield from project.get("build-system", {}).get("requires", ())
            yield from project.get("project", {}).get("dependencies", ())
    elif path.endswith(".txt"):
        marker = ""
        for line in map(str.strip, text.splitlines()):
            if line.startswith("["):
                extra = line.strip("[]").partition(":")[0]
                marker = f"; extra == '{extra[:_MAX_EXTRA_CHARS]}'" if extra else ""
            elif line:
                yield line[:_MAX_LINE_CHARS] + marker
    else:
        yield from HeaderParser().parsestr(text).get_all("Requires-Dist", [])


def main() -> None:
    with suppress(ImportError, ValueError):
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    found = (
        str(line)
        for path, content in _members(sys.argv[1])
        for line in _requirements(path, content.decode(errors="replace"))
    )
    short = (line for line in found if len(line) <= _MAX_REQUIREMENT_CHARS)
    print(json.dumps(list(islice(short, _MAX_REQUIREMENTS))))


if __name__ == "__main__":
    main()
