"""A person's answer, and what is needed where a paused step is resumed by running it again."""

import asyncio
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from agent_sandbox._agents.replies import Reply, failure
from agent_sandbox._gate import Approved, Rejected

T = TypeVar("T")

_YES = ("approve", "approved", "yes", "y")
_CUT_SHORT = "This code was started earlier and cut short. It was not run again: check what it did."
_BAD_EDIT = (
    'a person tried to edit it, but gave no code. An edit is {"type": "edit", "edited_action": '
    '{"args": {"code": "<source code>"}}}'
)


@dataclass(frozen=True)
class Edited(Rejected):
    """A no to the code that was shown, and a yes to other code, which `Call.finish` runs.

    Attributes:
        arguments: The tool's arguments, as the person wrote them.
        tool: The name of the tool that they are for, if the answer gives one.
    """

    reason: str = "a person edited it"
    arguments: Mapping[str, object] = field(default_factory=dict)
    tool: object = None


def parse_answer(answer: object) -> Approved | Rejected:
    """Read a person's answer. Anything but a clear yes or an edit is a no."""
    message = None
    if isinstance(answer, Mapping):
        decisions = answer.get("decisions")
        if isinstance(decisions, list) and len(decisions) == 1:
            return parse_answer(decisions[0])
        if answer.get("type") == "edit":
            return _parse_edit(answer)
        message = answer.get("message")
        answer = answer.get("type")
    if answer is True or (isinstance(answer, str) and answer.strip().lower() in _YES):
        return Approved()
    reason = "a person did not approve it"
    return Rejected(f"{reason}: {message}" if message else reason)


def _parse_edit(answer: Mapping[str, object]) -> Rejected:
    """The arguments are in LangChain's `edited_action`, or in the answer's own `args`."""
    action = answer.get("edited_action", answer)
    if not isinstance(action, Mapping):
        return Rejected(_BAD_EDIT)
    arguments = action.get("args")
    if not isinstance(arguments, Mapping) or not arguments.keys() - {"language"}:
        return Rejected(_BAD_EDIT)
    return Edited(arguments=arguments, tool=action.get("name"))


class ReplayCache:
    """The replies to one step's calls, so that a replay of the step runs nothing twice."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._replies: dict[Hashable, Future[Any]] = {}
        self._occurrences: Counter[Hashable] = Counter()
        self._attempts: list[object] = []

    def key_of(self, call: tuple[Hashable, ...], *, attempt: object) -> Hashable:
        """A key that is the same in each replay, and differs between repeats in one attempt."""
        with self.lock:
            # The reference keeps a later attempt from getting this one's id().
            self._attempts.append(attempt)
            self._occurrences[id(attempt), call] += 1
            return (*call, self._occurrences[id(attempt), call])

    def has(self, key: Hashable) -> bool:
        return key in self._replies

    def once(self, key: Hashable, work: Callable[[], T]) -> T | Reply:
        with self._reserve(key) as future:
            if future is not None:
                future.set_result(work())
        outcome: T | Reply = self._replies[key].result()
        return outcome

    async def aonce(self, key: Hashable, work: Callable[[], Awaitable[T]]) -> T | Reply:
        with self._reserve(key) as future:
            if future is not None:
                future.set_result(await work())
        outcome: T | Reply = await asyncio.wrap_future(self._replies[key])
        return outcome

    async def wait_for_replies(self) -> None:
        """Wait until every call that has begun has its reply."""
        futures = list(self._replies.values())
        await asyncio.gather(*map(asyncio.wrap_future, futures))

    @contextmanager
    def _reserve(self, key: Hashable) -> Iterator[Future[Any] | None]:
        """Yields the future to fill, or None if the call has been made before."""
        future: Future[Any] = Future()
        # A running future cannot be cancelled by a waiter that gives up.
        future.set_running_or_notify_cancel()
        is_first = self._replies.setdefault(key, future) is future
        try:
            yield future if is_first else None
        finally:
            if not future.done():
                future.set_result(failure("CutShort", _CUT_SHORT))
