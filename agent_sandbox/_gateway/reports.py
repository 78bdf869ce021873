"""Reports a guest's network activity to the audit log, and its failures to the model too."""

from dataclasses import dataclass
from typing import Protocol

from agent_sandbox._bridge import run_to_completion
from agent_sandbox._gateway.access import Blocked, Unreachable
from agent_sandbox._gateway.rate_limit import RateLimiter
from agent_sandbox._policy.network import WEB_PORTS, host_and_port

_MAX_NOTES = 5
# Requests cost a guest nothing, so they are rate-limited to keep it from flooding the log.
_EVENTS_PER_SECOND = 100
_BURST_SECONDS = 10
_MAX_METHOD_CHARS = 20
_MAX_SHOWN_PATH_CHARS = 80
_MAX_LOGGED_PATH_CHARS = 2000


class Log(Protocol):
    """The part of the audit log that the gateway uses."""

    @property
    def is_on(self) -> bool: ...
    async def record(self, event: str, **fields: object) -> None: ...


class Reports:
    """Writes one sandbox's network events, and collects the notes for its model."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._limiter = RateLimiter(_EVENTS_PER_SECOND, _BURST_SECONDS)
        self._notes: dict[str, None] = {}  # This is a set that keeps its order.
        self._dropped_notes = 0

    def add_note(self, note: str) -> None:
        if len(self._notes) < _MAX_NOTES:
            self._notes[note] = None
        elif note not in self._notes:
            self._dropped_notes += 1

    async def record(self, event: str, **fields: object) -> None:
        """Write an event, even if this task is cancelled meanwhile.

        So a guest that hangs up neither avoids the event nor frees its stream any sooner.
        """
        if self._log.is_on:
            await run_to_completion(self._record(event, fields))

    async def _record(self, event: str, fields: dict[str, object]) -> None:
        await self._limiter.admit(1)
        await self._log.record(event, **fields)

    def take_notes(self) -> list[str]:
        """Return the notes that have been collected, and start anew."""
        notes = list(self._notes)
        if self._dropped_notes:
            notes.append(f"{self._dropped_notes} more requests failed.")
        self._notes = {}
        self._dropped_notes = 0
        return notes


@dataclass
class Attempt:
    """One lookup, connection or request, with as much as is known of it so far."""

    reports: Reports
    host: str
    port: int | None = None
    method: str | None = None
    path: str | None = None
    package: str | None = None

    def next_request(self) -> "Attempt":
        """Return a new attempt for the next request on the same connection."""
        return Attempt(self.reports, self.host, self.port)

    async def begin(self, **more: object) -> None:
        """Record the request before anything leaves the host. Raise if the log fails."""
        await self.reports.record("request", **self._fields(), **more)

    async def end(self, **more: object) -> None:
        await self.reports.record("response", **self._fields(), **more)

    async def failed(self, error: Blocked | Unreachable) -> str:
        """Report the failure, and return the message that the model gets."""
        if isinstance(error, Blocked):
            message = f"The sandbox blocked {self}: {error.reason}."
            self.reports.add_note(message)
            await self.reports.record("denial", **self._fields(), reason=error.reason)
        else:
            message = f"The sandbox could not reach {self}: {error.reason}."
            self.reports.add_note(message)
        return message

    def __str__(self) -> str:
        if self.package is not None:
            return f"the package {self.package}"
        destination = host_and_port(self.host, None if self.port in WEB_PORTS else self.port)
        if self.method is None:
            return destination
        path = (self.path or "")[:_MAX_SHOWN_PATH_CHARS]
        return f"{self.method[:_MAX_METHOD_CHARS]} {destination}{path}"

    def _fields(self) -> dict[str, object]:
        known = {
            "host": self.host,
            "port": self.port,
            "method": None if self.method is None else self.method[:_MAX_METHOD_CHARS],
            "path": None if self.path is None else self.path[:_MAX_LOGGED_PATH_CHARS],
            "package": self.package,
        }
        return {name: value for name, value in known.items() if value is not None}
