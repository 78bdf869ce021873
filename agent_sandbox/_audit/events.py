"""The audit's events and their fields.

Every event has these fields:

- `version`: 1. New kinds and fields may appear within a version, and later releases read earlier
  logs.
- `time`: ISO 8601, in UTC. Lines from several writers may be slightly out of order.
- `event`: its kind, from the next list.
- `sandbox`: the sandbox's id. It is null for a tool's gate decisions, approvals and refusals, which
  come before a sandbox is chosen.
- `scope`: the scopes' keys and then the agents' names, as in `Result.scope`.
- `runs`: for each name in `scope`, the id of that agent's invocation, or null. It tells parallel
  sub-agents of one name apart.
- `operation`: an id that an operation shares with its `result` and with what happens during it, or
  null.
- `prev`, `hash`: in a file, the chain. `hash` is the SHA-256 of the line's bytes up to `,"hash":`.
  Those include `prev`, the hash of the event before, which is null in a file's first.

These are the kinds and their fields. A field with no value is left out.

- `start`, before any code: `backend`, `isolation`, `packages`, `policy` (every limit in force),
  `env`, and the host process's `pid`. A fork has `forked_from`, a load `loaded_from` and
  `files_only`, and a checkpoint `restored_from` (its id's last 8 characters) and `files_only`.
- `gate`, when the gate has answered: `decision` (`allow`, `deny`, `ask`), `reason`, and the
  request's fields as in `call`. A step that a framework replays asks again.
- `approval`, when a person has answered an `Ask`: `approved`, and the request's fields. The OpenAI
  Agents SDK does not tell a tool of a rejection, so that shows as an `ask` with no sequel.
- `call`, before code runs: `kind` (`code`, `exec`, `spawn`, `setup`, or a file tool's `read` or
  `write`), `code`, `language`, `path` (the working folder, or that tool's file), `env`,
  `stdin_bytes`, `timeout`.
- `tool`, before a host tool runs: `tool`, `arguments`, and `call`, the operation of the code that
  called it. Its `gate`, `approval` and `denial` have the first two.
- `answer`, when a person has answered a host tool's own question: `tool`, `arguments`.
- `late_end`, when a host tool has ended after its time-out or a cancellation: `tool`, `status`.
- `transfer`, before data moves: `kind` (`read`, `write`, `list`, `stat`, `move`, `remove`,
  `upload`, `download`, `inputs`, `outputs`, `workspace`, `changes`, `apply`, `forward`, or a
  `connection` to a forward), `path`, `target`, `host_path`, `port`. Inputs have `files` and
  `count`.
- `pause`, `resume`, `fork`, `save`, `checkpoint`, `restore`, before the application's call of that
  name: `fork` (the copy's id), `host_path` (the save), `checkpoint` (its id's last 8 characters). A
  call that resumes a sandbox gives no `resume`.
- `result`, after any of those, a call, a tool or a transfer: `status` (a `Result`'s, `cancelled`,
  or `failed` with a `problem`) and `duration`. A call has `exit_code`, `error` (its name),
  `output_chars` and `state_lost`. A transfer has `bytes`, `files`, `count` and `host_port`.
- `request`, before a request or a plain TCP connection leaves the host: `host`, `port`, `method`,
  `path` with its query, and `secrets`, the names of those put in. For pip, `host` is `the package
  index` and `package` is the name.
- `response`, after it, also if it failed: `host`, `port`, `method`, `path`, `status`, `bytes_sent`,
  `bytes_received`.
- `denial`, when the gate, a person or the gateway has refused: `reason`, and the fields of what was
  refused.
- `limit`, when one was reached: `limit` (the setting's name, such as `timeout` or a pool's
  `max_live`) and `value`. `disk_mb`, `max_processes` and `bandwidth_kbps` give none.
- `suspend`, `wake`, when a pool has moved the sandbox to disk or brought it back.
- `end`, when a guest has ended: `reason`, `lost`. A guest that replaces it has another `start`. A
  process that is killed writes no `end`.
- `torn`, when a writer found the file's last line incomplete: `bytes` and `sha256` of the fragment,
  which stays in the file.

Code is kept whole, and a tool's arguments up to about 16,000 characters. Other text is cut at 1,024
characters, and lists at 256 items. After events could not be written, the sandbox's next one counts
them in `missed`.

A request or an end has no caller. It gets the `scope` of the call that is running, or else as much
of it as the sandbox's users have in common. Where tools with different `audit` share a sandbox,
each call goes to its own tool's, and the rest to the latest. A tool with none also uses the latest.
"""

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
