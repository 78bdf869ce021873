"""Tells the audit log what a guest reached, and the model too what it did not."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from agent_sandbox._errors import FileError
from agent_sandbox._gateway.access import Blocked, Unreachable
from agent_sandbox._policy.network import authority

Record = Callable[..., Awaitable[None]]

_MOST_NOTES = 5
# Between two results. A denial costs a guest nothing, and must not fill the host's disk.
_MOST_DENIALS_LOGGED = 1000
_LONGEST_PATH_TOLD = 80
_LONGEST_PATH_LOGGED = 2000


class Reports:
    def __init__(self, record: Record) -> None:
        self.record = record
        self._notes: dict[str, None] = {}
        self._untold = self._denials = 0

    def tell(self, note: str) -> None:
        if len(self._notes) < _MOST_NOTES:
            self._notes[note] = None
        elif note not in self._notes:
            self._untold += 1

    async def log_denial(self, fields: dict[str, object]) -> None:
        self._denials += 1
        if self._denials <= _MOST_DENIALS_LOGGED:
            await self.record("denial", **fields)

    async def take_notes(self) -> list[str]:
        notes, untold, unlogged = [*self._notes], self._untold, self._denials - _MOST_DENIALS_LOGGED
        self._notes, self._untold, self._denials = {}, 0, 0
        if unlogged > 0:
            with suppress(FileError):  # the call that this follows has run, and keeps its result
                await self.record("denial", reason=f"{unlogged} more denials were not logged")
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
            await self.reports.log_denial(self._fields() | {"reason": str(error)})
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
