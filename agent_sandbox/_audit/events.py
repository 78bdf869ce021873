"""Builds events and their fields. docs/audit.md describes each kind."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from agent_sandbox._gate import GateRequest
from agent_sandbox._policy import Policy
from agent_sandbox._rendering.values import recorded
from agent_sandbox._result import Result

Event = dict[str, Any]

VERSION = 1
MAX_TEXT_CHARS = 1024
MAX_ITEMS = 256
ENVELOPE = {"version", "time", "event", "sandbox", "scope", "runs", "operation", "prev", "hash"}


@dataclass(frozen=True)
class Actor:
    """Who caused an event: the path of scopes and agents, and each agent's invocation id."""

    scope: tuple[str, ...] = ()
    runs: tuple[str | None, ...] = ()

    def common_prefix(self, other: "Actor") -> "Actor":
        """Return the common prefix of the two paths, with the invocation ids that agree."""
        scope = []
        runs = []
        for index, (name, other_name) in enumerate(zip(self.scope, other.scope, strict=False)):
            if name != other_name:
                break
            scope.append(name)
            runs.append(self.runs[index] if self.runs[index] == other.runs[index] else None)
        return Actor(tuple(scope), tuple(runs))


def new_event(
    kind: str, sandbox: str | None, actor: Actor, operation: str | None, fields: Event
) -> Event:
    """Build an event. Fields that are None are left out, and long ones are truncated."""
    reserved = ENVELOPE & fields.keys()
    if reserved:
        raise ValueError(f"Every event has {min(reserved)!r} already.")
    event: Event = {
        "version": VERSION,
        "time": datetime.now(UTC).isoformat(timespec="microseconds"),
        "event": kind,
        "sandbox": sandbox,
        "scope": _truncate(actor.scope),
        "runs": _truncate(actor.runs),
        "operation": operation,
    }
    for name, value in fields.items():
        if value is not None:
            event[name] = _bounded(name, value)
    return event


def request_fields(request: GateRequest) -> Event:
    """Describe a request, without the values of its environment or its standard input."""
    stdin = request.stdin
    if isinstance(stdin, str):
        stdin = stdin.encode(errors="replace")
    return {
        "kind": request.kind,
        "language": request.language,
        "code": request.code,
        "path": request.path,
        "env": sorted(request.env) if request.env else None,
        "stdin_bytes": None if stdin is None else len(stdin),
        "tool": request.tool,
        "arguments": request.arguments,
    }


def result_fields(result: Result) -> Event:
    """Describe a result, without its output, value or error message, which may be private."""
    return {
        "status": result.status,
        "exit_code": result.exit_code,
        "error": result.error.name if result.error else None,
        "output_chars": len(result.text),
        "state_lost": result.state_lost,
    }


def policy_fields(policy: Policy) -> Event:
    """Describe every limit in force. A mapping may hold secrets, so only its keys are given."""
    return {name: sorted(value) if isinstance(value, Mapping) else value for name, value in policy}


def _bounded(name: str, value: Any) -> object:
    if name == "code":
        # Code is never truncated, or padding could hide what it does.
        return _escape_surrogates(value)
    return recorded(value) if name == "arguments" else _truncate(value)


def _truncate(value: object) -> object:
    if value is None or isinstance(value, bool | int | float):
        return value
    if isinstance(value, Mapping):
        return {_truncate(key): _truncate(item) for key, item in islice(value.items(), MAX_ITEMS)}
    if isinstance(value, Collection) and not isinstance(value, str | bytes):
        return [_truncate(item) for item in islice(value, MAX_ITEMS)]
    text = str(value)
    if len(text) > MAX_TEXT_CHARS:
        text = f"{text[:MAX_TEXT_CHARS]}…"
    return _escape_surrogates(text)


def _escape_surrogates(text: str) -> str:
    """Strict JSON parsers refuse a lone surrogate, so one could make a whole log unreadable."""
    return text.encode(errors="backslashreplace").decode()
