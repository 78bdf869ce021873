"""Reads a log file and verifies its hash chain. The file's content is untrusted."""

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
    problem: str | None = None
    """Why the chain is broken here, if it is."""


def read(path: Path) -> Iterator[Line]:
    """Yield every event, and the first line of each stretch of unreadable lines.

    Such a stretch is not reported if the `torn` event after it accounts for it.
    """
    previous: str | None = None
    has_events = False
    unreadable_hash = hashlib.sha256()
    first_unreadable: int | None = None
    number = 0
    data = b""
    for number, data in enumerate(_lines(path), 1):
        event = _parse_event(data, number, path)
        if event is None:
            unreadable_hash.update(data)
            if first_unreadable is None and data.strip():
                first_unreadable = number
            continue
        if first_unreadable is not None and not _accounts_for(event, unreadable_hash.hexdigest()):
            yield Line(first_unreadable, None, "it is not an event")
        yield Line(number, event, _chain_problem(data, event, previous))
        previous = event.get("hash")
        has_events = True
        unreadable_hash = hashlib.sha256()
        first_unreadable = None

    if first_unreadable is None:
        return
    is_torn_first_event = number == 1 and data.startswith(chain.LINE_PREFIX)
    if not has_events and not is_torn_first_event:
        raise _not_an_audit_log(path)
    if first_unreadable == number and not data.endswith(b"\n"):
        yield Line(number, None, "it is incomplete: the file was cut, or its writer died")
    else:
        yield Line(first_unreadable, None, "it is not an event")


def _accounts_for(event: Event, fragment_hash: str) -> bool:
    return bool(event["event"] == "torn" and event.get("sha256") == fragment_hash)


def _lines(path: Path) -> Iterator[bytes]:
    with host_files(f"read {path}"), path.open("rb") as file:
        if file.peek(3).startswith(codecs.BOM_UTF8):
            file.read(3)
        # This check comes first, because another kind of file may be one enormous line.
        if file.peek(1).lstrip()[:1] not in (b"{", b""):
            raise _not_an_audit_log(path)
        yield from file


def _not_an_audit_log(path: Path) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{path} is not an audit log, which has one event on each line, as JSON in UTF-8. "
        "Name the file that was given as audit=, unpacked if it has been compressed."
    )


def _parse_event(data: bytes, number: int, path: Path) -> Event | None:
    try:
        event = json.loads(data)
    except (ValueError, RecursionError):
        return None
    if not (isinstance(event, dict) and isinstance(event.get("event"), str)):
        return None
    version = event.get("version")
    if type(version) is int and version > VERSION:
        raise InvalidArgumentError(
            f"Line {number} of {path} is of version {version}, and this release reads up to "
            f"{VERSION}. Upgrade agent-microvm."
        )
    scope = event.get("scope")
    runs = event.get("runs")
    is_valid = (
        version == VERSION
        and isinstance(event.get("time"), str)
        and all(isinstance(event.get(name), str | None) for name in ("sandbox", "operation"))
        and isinstance(scope, list)
        and isinstance(runs, list)
        and len(scope) == len(runs) <= MAX_ITEMS
        and all(isinstance(name, str | None) for name in scope + runs)
    )
    return event if is_valid else None


def _chain_problem(data: bytes, event: Event, previous: str | None) -> str | None:
    match = chain.HASH_SUFFIX.search(data)
    if match is None or match[1].decode() != chain.digest(data[: match.start()]):
        return "it was changed after it was written"
    if event.get("prev") == previous:
        return None
    if previous is None:
        return "the lines that came before it are missing"
    return "it does not follow the line before it, so lines were removed, added or moved"
