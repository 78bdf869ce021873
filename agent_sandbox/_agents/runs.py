"""Agents' runs, as each integration reports them: who is calling, and when that is over."""

import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

from agent_sandbox._bridge import schedule
from agent_sandbox._pool.leases import end_run
from agent_sandbox._pool.recent import Recent

_parked: Recent[Hashable, "Run"] = Recent(100_000)

frameworks: dict[str, Callable[[], bool]] = {}
"""For each integration that is loaded, whether the code that asks is inside one of its runs."""


class Run:
    """One invocation of a graph, workflow or runner. Its sandboxes go when it ends."""

    def __init__(self, framework: str, *, nested: bool) -> None:
        self.id = os.urandom(16).hex()
        self.is_top = not nested and not any(
            inside() for name, inside in list(frameworks.items()) if name != framework
        )
        self.ended = self.paused = False
        self._ticket: Hashable = None
        self.agents: set[str] = set()
        """The names of its agents that have had a sandbox that ends with it."""
        self.ledgers: dict[Hashable, Any] = {}
        """By step, what it has done that a replay of it must not do again."""
        self.loss: str | None = None
        """Why an earlier sandbox that its model will expect is gone."""

    def is_working(self) -> bool:
        return not (self.ended or self.paused)

    def end(self) -> None:
        self.ended = True
        if _parked.get(self._ticket) is self:
            _parked.pop(self._ticket)
        if self.agents:
            schedule(partial(end_run, self.id))

    def park(self, ticket: Hashable) -> None:
        """Let one later run that shows this ticket carry on with these sandboxes."""
        self._ticket = ticket
        if _parked.pop(ticket) is None:  # with two for one ticket, either could get the other's
            _parked.put(ticket, self)

    def resume(self, ticket: Hashable) -> bool:
        """Take over from the run that was parked under the ticket, which is then spent."""
        earlier = _parked.get(ticket)
        if not (earlier and earlier.paused and _parked.pop(ticket) is earlier):
            return False
        self.id, self.agents, self.ledgers = earlier.id, earlier.agents, earlier.ledgers
        earlier.id, earlier.agents, earlier.ledgers = os.urandom(16).hex(), set(), {}
        return True


@dataclass(frozen=True)
class Caller:
    """Who makes a call. With no run, it is the application itself, unless `unknown`."""

    run: Run | None = None
    path: tuple[str, ...] = ()
    """Agents' names, from the top agent down to the one that calls."""
    thread: Hashable = None
    """The framework's own name for the conversation."""
    unknown: bool = False
    run_ids: tuple[str, ...] = ()
    """For each name in `path`, the id of its run. They tell parallel invocations apart."""


APPLICATION = Caller()
UNKNOWN = Caller(unknown=True)
