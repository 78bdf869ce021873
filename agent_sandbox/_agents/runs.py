"""Agents' runs, as each integration reports them: who is calling, and when that is over."""

import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial

from agent_sandbox._agents.approvals import ReplayCache
from agent_sandbox._agents.history import History
from agent_sandbox._agents.lru import LruCache
from agent_sandbox._bridge import schedule
from agent_sandbox._pool.leases import close_group
from agent_sandbox._pool.request import Group

_resumable: LruCache[Hashable, "Run"] = LruCache(100_000)

frameworks: dict[str, Callable[[], bool]] = {}
"""For each loaded integration, a function that says whether its caller is inside a run."""


def new_id() -> str:
    return os.urandom(16).hex()


class Run:
    """One invocation of a graph, workflow or runner. Its sandboxes close when it ends."""

    def __init__(self, framework: str, *, nested: bool) -> None:
        self.id = new_id()
        """Names its sandboxes. A run that resumes another takes over that one's id."""
        self.invocation_id = self.id
        """Stays the same when this run resumes another."""
        self.is_top = not nested and not _is_inside_another(framework)
        self.has_ended = False
        self.is_paused = False
        self.agents: set[str] = set()
        """The names of the agents that have had a sandbox which ends with this run."""
        self.replay_caches: dict[Hashable, ReplayCache] = {}
        """For each step, the calls that a replay of the step must not make again."""
        self.loss_reason: str | None = None
        """Why an earlier sandbox, which its model will expect, is gone."""
        self.latest_loan: object = None
        """The sandbox of its latest call, from which another agent may inherit."""
        self._resume_token: Hashable = None

    @property
    def is_active(self) -> bool:
        return not (self.has_ended or self.is_paused)

    @property
    def group(self) -> Group:
        """The pools' name for the sandboxes that end with this run."""
        return ("run", self.id)

    def end(self) -> None:
        self.has_ended = True
        if _resumable.get(self._resume_token) is self:
            _resumable.pop(self._resume_token)
        if self.agents:
            schedule(partial(close_group, self.group))

    def allow_resume(self, token: Hashable) -> None:
        """Once this run is paused, let one later run that has the token take its sandboxes."""
        self._resume_token = token
        # If two runs have one token, either could get the other's sandboxes. So neither resumes.
        if _resumable.pop(token) is None:
            _resumable.put(token, self)

    def resume(self, token: Hashable) -> bool:
        """Take over from the paused run that has this token. A token works only once."""
        earlier = _resumable.get(token)
        if earlier is None or not earlier.is_paused:
            return False
        if _resumable.pop(token) is not earlier:
            return False
        self.id = earlier.id
        self.agents = earlier.agents
        self.replay_caches = earlier.replay_caches
        earlier.id = new_id()
        earlier.agents = set()
        earlier.replay_caches = {}
        return True


def _is_inside_another(framework: str) -> bool:
    return any(is_inside() for name, is_inside in list(frameworks.items()) if name != framework)


@dataclass(frozen=True)
class Caller:
    """Who makes a call. With no run it is the application itself, unless `is_unknown`.

    Attributes:
        run: The run of the agent that calls.
        path: The agents' names, from the top agent down to the one that calls.
        thread: The framework's own name for the conversation.
        is_unknown: An agent calls, but it cannot be identified.
        run_ids: For each name in `path`, the id of its run. They tell parallel runs apart.
        durable_id: A name for the run that is the same wherever it is resumed or continued, and
            is unique within its scope or thread. With it, a store keeps the run's sandbox.
        history: What the conversation shows of earlier calls.
    """

    run: Run | None = None
    path: tuple[str, ...] = ()
    thread: str | None = None
    is_unknown: bool = False
    run_ids: tuple[str, ...] = ()
    durable_id: str | None = None
    history: History = field(default=History(), compare=False)


APPLICATION = Caller()
UNKNOWN = Caller(is_unknown=True)
