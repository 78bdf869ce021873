"""Learns what a package depends on by reading its files as data. None of its code is run."""

import re
import tarfile
import tomllib
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from email.parser import HeaderParser
from typing import IO

from agent_sandbox._policy.packages import Wanted, leading_package, normalised, parse_package

_WHEEL_METADATA = re.compile(r"[^/]+\.dist-info/METADATA")
_SOURCE_METADATA = re.compile(
    r"[^/]+/(PKG-INFO|pyproject\.toml|(src/)?[^/]+\.egg-info/requires\.txt)"
)
_EXTRA = re.compile(r"""extra\s*==\s*['"]([^'"]*)""")
_DEFAULT_BUILD_TOOLS = ("setuptools", "wheel")
_LARGEST_METADATA = 2 * 1024 * 1024
_MOST_UNPACKED = 1024 * 1024 * 1024
_MOST_MEMBERS = 100_000
_MOST_REQUIREMENTS = 2000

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
    is_wheel = filename.endswith(".whl")
    lines: list[str] = [] if is_wheel else [*_DEFAULT_BUILD_TOOLS]
    damage = (OSError, EOFError, ValueError, RuntimeError, zlib.error)
    with suppress(*damage, zipfile.BadZipFile, tarfile.TarError):
        read = _from_tar if filename.endswith(".tar.gz") else _from_zip
        for path, content in read(archive, _WHEEL_METADATA if is_wheel else _SOURCE_METADATA):
            lines += _lines_of(path, content.decode(errors="replace"))
            if len(lines) > _MOST_REQUIREMENTS:
                break
    return [
        (wanted, frozenset(map(normalised, _EXTRA.findall(line[:1000]))))
        for line in lines[:_MOST_REQUIREMENTS]
        if (wanted := leading_package(line[:1000])) is not None
    ]


def _from_zip(archive: IO[bytes], wanted: re.Pattern[str]) -> Iterator[tuple[str, bytes]]:
    with zipfile.ZipFile(archive) as files:
        for member in [m for m in files.infolist() if wanted.fullmatch(m.filename)][:4]:
            if member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # bounded reads
                with files.open(member) as file:
                    yield member.filename, file.read(_LARGEST_METADATA)


def _from_tar(archive: IO[bytes], wanted: re.Pattern[str]) -> Iterator[tuple[str, bytes]]:
    with tarfile.open(fileobj=archive, mode="r|gz", tarinfo=_BoundedMember) as files:
        for count, member in enumerate(files):
            if count > _MOST_MEMBERS or member.offset_data + member.size > _MOST_UNPACKED:
                return
            if member.isreg() and wanted.fullmatch(member.name):
                file = files.extractfile(member)
                yield member.name, file.read(_LARGEST_METADATA) if file else b""


class _BoundedMember(tarfile.TarInfo):
    """tarfile reads a long name or an extended header whole, whatever size it claims."""

    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        is_header = self.type not in (tarfile.REGTYPE, tarfile.AREGTYPE)
        if self.size < 0 or self.type == tarfile.GNUTYPE_SPARSE or (is_header and self.size > 4096):
            raise tarfile.ReadError("an outsized header")
        member: tarfile.TarInfo = super()._proc_member(archive)  # type: ignore[misc]
        return member


def _lines_of(path: str, text: str) -> list[str]:
    if path.endswith(".toml"):
        with suppress(ValueError, LookupError, TypeError):
            return [str(line) for line in tomllib.loads(text)["build-system"]["requires"]]
        return []
    if not path.endswith(".txt"):
        return [str(line) for line in HeaderParser().parsestr(text).get_all("Requires-Dist", [])]
    lines, marker = [], ""
    for line in map(str.strip, text.splitlines()):
        if line.startswith("["):
            extra = line.strip("[]").partition(":")[0]
            marker = f"; extra == '{extra}'" if extra else ""
        elif line:
            lines.append(line + marker)
    return lines
