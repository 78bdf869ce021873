"""Compares a sandbox with what its conversation records. This one has no store, so it only tells.

It runs on the core.
"""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from agent_sandbox._agents.history import History, Mark
from agent_sandbox._agents.narrowing import EffectivePolicy
from agent_sandbox._bridge import call_on_caller
from agent_sandbox._pool.lease import Lease
from agent_sandbox._rendering.notices import DIVERGED
from agent_sandbox._store.layout import START

T = TypeVar("T")

REWOUND = "its conversation went back to an earlier point"
UNKNOWN_STATE = "unknown"
"""Stands for the state after a call that a history shows, and of which nothing is known here."""
_DIGEST_LENGTH = 12
_ELSEWHERE = "it belonged to another run or process"
_AHEAD = (
    f"{DIVERGED} It has also run code that is not in the conversation, so its variables and files "
    "may differ. Check them, or define them again."
)
_BEHIND = (
    f"{DIVERGED} The latest calls ran in another sandbox, and what they did is not in this one. "
    "Define again what you need."
)
_UNKNOWN = f"{DIVERGED} Check its variables and files, or define them again."
_NEW_FOR_THIS_AGENT = (
    "This interpreter is new, and is this agent's own: the variables and files of the other "
    "agents are not in it."
)


@dataclass(frozen=True)
class Access:
    """One use of a sandbox.

    Attributes:
        turn: The id of the scope's entry, or else of the run.
        invocation: The id of the run.
        summary: What it does, for a model to read. None if it changes nothing.
        gives_result: Whether its outcome is a Result.
        is_applications: Whether it is the application's, and goes on from the live state.
    """

    history: History
    agent: str
    tool: str
    digest: str
    turn: str
    invocation: str | None
    policy: EffectivePolicy
    summary: str | None
    gives_result: bool
    is_applications: bool = False

    @property
    def can_be_recorded(self) -> bool:
        """Whether the conversation will show this call."""
        return self.history.on_mark is not None or self.history.label is not None

    @cached_property
    def call_id(self) -> str | None:
        """What is equal only where a framework makes the same call again."""
        if self.history.call is None or self.history.batch is None or not self.gives_result:
            return None
        return hashlib.sha256(ascii((self.history.call, self.summary)).encode()).hexdigest()

    def recorded_in(self, marks: Sequence[Mark]) -> str | None:
        """The state that the latest of this sandbox's marks names."""
        for mark in reversed(marks):
            is_same_tool = mark.tool == self.tool or mark.digest == self.digest[:_DIGEST_LENGTH]
            if mark.agent == self.agent and is_same_tool:
                return mark.state
        return None

    async def recorded_earlier(self) -> str | None:
        """For a history with no mark: what a summary hides, or START. None if that is unknown."""
        if self.history.older_marks is None:
            return None
        marks = await call_on_caller(self.history.older_marks)
        return None if marks is None else self.recorded_in(marks) or START

    def mark(self, state: str, order: int) -> None:
        if self.history.on_mark is not None:
            digest = self.digest[:_DIGEST_LENGTH]
            self.history.on_mark(Mark(self.agent, self.tool, digest, state, order))


class Timeline:
    """The states of one sandbox are named by its id and a count of its calls."""

    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        self._lock = asyncio.Lock()
        self._calls = 0
        self._is_empty = not lease.is_detached
        self._marked = START
        """The state after the latest call that the conversation could record."""
        self._latest: Access | None = None
        """That call, without its marks."""

    async def run(
        self,
        access: Access,
        prepare: Callable[[], Awaitable[None]],
        work: Callable[[], Awaitable[T]],
    ) -> T:
        """`prepare` gives the sandbox its inputs."""
        async with self._lock:
            await self._compare(access)
            await prepare()
            if access.summary is not None:
                self._advance(access)
        return await work()

    def _advance(self, access: Access) -> None:
        if self._is_empty:
            note_hand_off(self.lease, access)
        self._is_empty = False
        self._calls += 1
        if access.can_be_recorded:
            self._marked = f"{self.lease.session.id}.{self._calls}"
            self._latest = _without_marks(access)
            access.mark(self._marked, self._calls)

    async def _compare(self, access: Access) -> None:
        history = access.history
        latest = self._latest
        if latest is not None:
            is_same_batch = history.batch is not None and history.batch == latest.history.batch
            if is_same_batch or history.source != latest.history.source:
                return
        recorded = access.recorded_in(history.marks)
        if recorded is None and history.labels:
            is_latest = latest is not None and latest.history.label == history.labels[-1]
            recorded = self._marked if is_latest else UNKNOWN_STATE
        if recorded is None and latest is not None and latest.invocation != access.invocation:
            recorded = await access.recorded_earlier()
        if recorded is not None and recorded != self._marked:
            await self._tell(recorded)
            # The model is told once, though its history may show this state at the next call too.
            self._marked = recorded

    async def _tell(self, recorded: str) -> None:
        session = self.lease.session
        if recorded == START and self.lease.is_detached:
            # The application's own sandbox is never emptied.
            session.state_loss.set_notice(_AHEAD)
        elif recorded == START:
            await session.start_over(
                REWOUND, inputs=(session.inputs.folder, session.inputs.versions)
            )
            session.state_loss.set_notice(None)
            self._is_empty = True
        elif session.state_loss.pending_notice is not None:
            return
        elif self._is_empty:
            session.state_loss.record(_ELSEWHERE)
        elif recorded.startswith(f"{session.id}."):
            session.state_loss.set_notice(_AHEAD)
        else:
            session.state_loss.set_notice(_UNKNOWN if recorded == UNKNOWN_STATE else _BEHIND)


def note_hand_off(lease: Lease, access: Access) -> None:
    """Call this before the first call in a sandbox."""
    has_others = any(mark.agent != access.agent for mark in access.history.marks)
    if has_others and not lease.session.is_inherited:
        lease.session.notices.append(_NEW_FOR_THIS_AGENT)


def _without_marks(access: Access) -> Access:
    """A history's callbacks refer to the whole of a framework's run, which must not be kept."""
    history = access.history
    kept = History(label=history.label, source=history.source, batch=history.batch)
    return replace(access, history=kept, summary=None)
