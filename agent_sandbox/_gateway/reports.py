"""Tells the audit log what a guest reached, and the model too what it did not."""

from dataclasses import dataclass
from typing import Protocol

from agent_sandbox._bridge import run_to_completion
from agent_sandbox._gateway.access import Blocked, Unreachable
from agent_sandbox._gateway.pacing import Pace
from agent_sandbox._policy.network import authority

_MAX_NOTES = 5
# A request costs a guest nothing, so past a burst it waits for its turn in the log.
_EVENTS_A_SECOND, _BURST_SECONDS = 100, 10
_LONGEST_PATH_TOLD = 80
_LONGEST_PATH_LOGGED = 2000


class Log(Protocol):
    @property
    def is_on(self) -> bool: ...
    async def record(self, event: str, **fields: object) -> None: ...


class Reports:
    def __init__(self, log: Log) -> None:
        self._log, self._pace = log, Pace(_EVENTS_A_SECOND, _BURST_SECONDS)
        self._notes: dict[str, None] = {}
        self._untold = 0

    def tell(self, note: str) -> None:
        if len(self._notes) < _MAX_NOTES:
            self._notes[note] = None
        elif note not in self._notes:
            self._untold += 1

    async def record(self, event: str, **fields: object) -> None:
        """A guest that hangs up meanwhile neither avoids the event nor gets its stream back."""
        if self._log.is_on:
            await run_to_completion(self._record(event, fields))

    async def _record(self, event: str, fields: dict[str, object]) -> None:
        await self._pace.admit(1)
        await self._log.record(event, **fields)

    def take_notes(self) -> list[str]:
        notes, untold = [*self._notes], self._untold
        self._notes, self._untold = {}, 0
        return [*notes, f"{untold} more requests failed."] if untold else notes


@dataclass
class Attempt:
    """One lookup, connection or request, with as much as is known of it so far."""

    reports: Reports
    host: str
    port: int | None = None
    method: str | None = None
    path: str | None = None
    package: str | None = None

    def again(self) -> "Attempt":
        return Attempt(self.reports, self.host, self.port)

    async def begin(self, **more: object) -> None:
        """Before anything leaves the host. It raises where the log cannot be written."""
        await self.reports.record("request", **self._fields(), **more)

    async def end(self, **more: object) -> None:
        await self.reports.record("response", **self._fields(), **more)

    async def failed(self, error: Blocked | Unreachable) -> str:
        if isinstance(error, Blocked):
            self.reports.tell(words := f"The sandbox blocked {self}: {error}.")
            await self.reports.record("denial", **self._fields(), reason=str(error))
        else:
            self.reports.tell(words := f"The sandbox could not reach {self}: {error}.")
        return words

    def __str__(self) -> str:
        if self.package is not None:
            return f"the package {self.package}"
        place = authority(self.host, None if self.port in (80, 443) else self.port)
        if self.method is None:
            return place
        return f"{self.method[:20]} {place}{(self.path or '')[:_LONGEST_PATH_TOLD]}"

    def _fields(self) -> dict[str, object]:
        known = {
            "host": self.host,
            "port": self.port,
            "method": self.method and self.method[:20],
            "path": self.path and self.path[:_LONGEST_PATH_LOGGED],
            "package": self.package,
        }
        return {name: value for name, value in known.items() if value is not None}
