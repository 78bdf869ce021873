"""What approval needs in frameworks that resume a paused step by running it again from its top."""

import asyncio
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager

from agent_sandbox._agents.binding import Approved, Rejected
from agent_sandbox._agents.replies import Reply, failure
from agent_sandbox._agents.tool import Call
from agent_sandbox._gate import Allow, Deny

_YES = ("approve", "approved", "yes", "y")
_CUT_SHORT = "This code was started earlier and cut short. It was not run again: check what it did."


def verdict(answer: object) -> Allow | Deny:
    """Anything but a clear yes is a no."""
    message = None
    if isinstance(answer, Mapping):
        several, kind, message = map(answer.get, ("decisions", "type", "message"))
        if isinstance(several, list) and len(several) == 1:
            return verdict(several[0])
        answer = kind
    if answer is True or (isinstance(answer, str) and answer.strip().lower() in _YES):
        return Approved()
    return Rejected("a person did not approve it" + (f": {message}" if message else ""))


class Ledger:
    """What one step has done, so that a replay of it runs nothing twice."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._replies: dict[Hashable, Future[Reply]] = {}
        self._seen: Counter[Hashable] = Counter()
        self._attempts: list[object] = []

    def entry(self, call: Call, call_id: str | None = None, *, attempt: object) -> Hashable:
        """A name for this call that is the same in each replay, and tells repeats apart."""
        name = call_id, call.request.code, call.request.language
        with self.lock:
            self._attempts.append(attempt)  # kept, so that no later attempt gets its id
            self._seen[id(attempt), name] += 1
            return *name, self._seen[id(attempt), name]

    def has(self, entry: Hashable) -> bool:
        return entry in self._replies

    def once(self, entry: Hashable, work: Callable[[], Reply]) -> Reply:
        with self._first_time(entry) as first:
            if first:
                first.set_result(work())
        return self._replies[entry].result()

    async def aonce(self, entry: Hashable, work: Callable[[], Awaitable[Reply]]) -> Reply:
        with self._first_time(entry) as first:
            if first:
                first.set_result(await work())
        return await asyncio.wrap_future(self._replies[entry])

    async def quiet(self) -> None:
        """Wait until every call that has begun has its reply."""
        await asyncio.gather(*map(asyncio.wrap_future, list(self._replies.values())))

    @contextmanager
    def _first_time(self, entry: Hashable) -> Iterator[Future[Reply] | None]:
        future: Future[Reply] = Future()
        future.set_running_or_notify_cancel()  # so that a waiter who gives up cannot cancel it
        try:
            yield future if self._replies.setdefault(entry, future) is future else None
        finally:
            if not future.done():
                future.set_result(failure("CutShort", _CUT_SHORT))
