"""What an event is made of. docs/audit.md describes each kind."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from agent_sandbox._gate import GateRequest
from agent_sandbox._policy import Policy, effective_disk_mb
from agent_sandbox._result import Result

Event = dict[str, Any]

VERSION = 1
LONGEST_TEXT = 1024
MAX_ITEMS = 256
ENVELOPE = {"version", "time", "event", "sandbox", "scope", "runs", "operation", "prev", "hash"}


@dataclass(frozen=True)
class Actor:
    """An agent's path. Beside each name is the id of that invocation, where it is one."""

    scope: tuple[str, ...] = ()
    runs: tuple[str | None, ...] = ()

    def shared_with(self, other: "Actor") -> "Actor":
        """As much of the path as is true of both."""
        scope, runs = [], []
        for at, (name, others) in enumerate(zip(self.scope, other.scope, strict=False)):
            if name != others:
                break
            scope.append(name)
            runs.append(self.runs[at] if self.runs[at] == other.runs[at] else None)
        return Actor(tuple(scope), tuple(runs))


def new_event(
    kind: str, sandbox: str | None, actor: Actor, operation: str | None, fields: Event
) -> Event:
    if taken := ENVELOPE & fields.keys():
        raise ValueError(f"Every event has {min(taken)!r} already.")
    return {
        "version": VERSION,
        "time": datetime.now(UTC).isoformat(timespec="microseconds"),
        "event": kind,
        "sandbox": sandbox,
        "scope": _bounded(actor.scope),
        "runs": _bounded(actor.runs),
        "operation": operation,
    } | {
        # Code is kept whole, or padding would hide what it does.
        name: _whole_characters(value) if name == "code" else _bounded(value)
        for name, value in fields.items()
        if value is not None
    }


def request_fields(request: GateRequest) -> Event:
    stdin = request.stdin
    stdin = stdin.encode(errors="replace") if isinstance(stdin, str) else stdin
    return {
        "kind": request.kind,
        "language": request.language,
        "code": request.code,
        "path": request.path,
        "env": sorted(request.env) if request.env else None,
        "stdin_bytes": None if stdin is None else len(stdin),
    }


def result_fields(result: Result) -> Event:
    """Nothing that the code printed, returned or raised with: that may be anyone's data."""
    return {
        "status": result.status,
        "exit_code": result.exit_code,
        "error": result.error and result.error.name,
        "output_chars": len(result.text),
        "state_lost": result.state_lost,
    }


def policy_fields(policy: Policy) -> Event:
    """Every limit in force, set or not. Of a mapping, which may hold secrets, only the names."""
    limits = {name: sorted(v) if isinstance(v, Mapping) else v for name, v in policy}
    return limits | {"disk_mb": effective_disk_mb(policy)}


def _bounded(value: object) -> object:
    if value is None or isinstance(value, bool | int | float):
        return value
    if isinstance(value, Mapping):
        return {_bounded(k): _bounded(v) for k, v in islice(value.items(), MAX_ITEMS)}
    if isinstance(value, Collection) and not isinstance(value, str | bytes):
        return [_bounded(item) for item in islice(value, MAX_ITEMS)]
    text = str(value)
    return _whole_characters(text if len(text) <= LONGEST_TEXT else f"{text[:LONGEST_TEXT]}…")


def _whole_characters(text: str) -> str:
    """Strict JSON parsers refuse a lone surrogate, so one could make a whole log unreadable."""
    return text.encode(errors="backslashreplace").decode()
