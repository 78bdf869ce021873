"""Reads a log back, and checks its chain. Whoever had the file may have put anything in it."""

import codecs
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from agent_sandbox._audit import chain
from agent_sandbox._audit.events import MAX_ITEMS, VERSION, Event
from agent_sandbox._errors import InvalidArgumentError, host_files


@dataclass(frozen=True)
class Line:
    number: int
    event: Event | None
    """None if the line cannot be read."""
    flaw: str | None = None
    """Why the chain does not hold here."""


def read(path: Path) -> Iterator[Line]:
    """Every event, and the first of each run of lines that are none and that nothing explains."""
    previous: str | None = None
    stray, stray_at, has_events = hashlib.sha256(), 0, False
    number, data = 0, b""
    for number, data in enumerate(_lines(path), 1):
        if (event := _parsed(data, number, path)) is None:
            stray.update(data)
            stray_at = stray_at or (number if data.strip() else 0)
            continue
        if stray_at and (event["event"], event.get("sha256")) != ("torn", stray.hexdigest()):
            yield Line(stray_at, None, "it is not an event")
        yield Line(number, event, _flaw(data, event, previous))
        previous, stray, stray_at, has_events = event.get("hash"), hashlib.sha256(), 0, True
    if stray_at and not has_events and (number > 1 or not data.startswith(chain.OPENING)):
        raise _foreign(path)
    if stray_at and stray_at == number and not data.endswith(b"\n"):
        yield Line(stray_at, None, "it is incomplete: the file was cut, or its writer died")
    elif stray_at:
        yield Line(stray_at, None, "it is not an event")


def _lines(path: Path) -> Iterator[bytes]:
    with host_files(f"read {path}"), path.open("rb") as file:
        if file.peek(3).startswith(codecs.BOM_UTF8):
            file.read(3)
        if file.peek(1).lstrip()[:1] not in (b"{", b""):  # before reading a line of any length
            raise _foreign(path)
        yield from file


def _foreign(path: Path) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{path} is not an audit log, which has one event on each line, as JSON in UTF-8. "
        "Name the file that was given as audit=, unpacked if it has been compressed."
    )


def _parsed(data: bytes, number: int, path: Path) -> Event | None:
    try:
        event = json.loads(data)
    except (ValueError, RecursionError):
        return None
    if not (isinstance(event, dict) and isinstance(event.get("event"), str)):
        return None
    if type(version := event.get("version")) is int and version > VERSION:
        raise InvalidArgumentError(
            f"Line {number} of {path} is of version {version}, and this release reads up to "
            f"{VERSION}. Upgrade agent-microvm."
        )
    scope, runs = event.get("scope"), event.get("runs")
    is_whole = (
        version == VERSION
        and isinstance(event.get("time"), str)
        and all(isinstance(event.get(name), str | None) for name in ("sandbox", "operation"))
        and isinstance(scope, list)
        and isinstance(runs, list)
        and len(scope) == len(runs) <= MAX_ITEMS
        and all(isinstance(name, str | None) for name in scope + runs)
    )
    return event if is_whole else None


def _flaw(data: bytes, event: Event, previous: str | None) -> str | None:
    seal = chain.SEAL.search(data)
    if seal is None or seal[1].decode() != chain.digest(data[: seal.start()]):
        return "it was changed after it was written"
    if event.get("prev") == previous:
        return None
    if previous is None:
        return "the lines that came before it are missing"
    return "it does not follow the line before it, so lines were removed, added or moved"
