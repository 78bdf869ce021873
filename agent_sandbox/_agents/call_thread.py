"""One thread for all of a stored call's work on the journal, from its start to its checkpoint."""

import asyncio
import concurrent.futures
import queue
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

from agent_sandbox._bridge import run_into, start_thread
from agent_sandbox._store.objects import Release

T = TypeVar("T")


class CallThread:
    """Until it is ended, it also keeps the process from exiting.

    Python waits for a thread that is no daemon, before it runs the handlers that end guests. This
    one holds up an exit for at most `patience` seconds after its last job.
    """

    def __init__(self, patience: float) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._claims = ExitStack()
        seconds = min(patience, threading.TIMEOUT_MAX)
        threading.Thread(
            target=self._serve, args=[seconds], name="agent-sandbox-call", daemon=False
        ).start()

    def run(self, job: Callable[[], T]) -> asyncio.Future[T]:
        """Jobs run in the order in which they were given."""
        outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
        self._jobs.put(partial(run_into, outcome, job))
        return asyncio.wrap_future(outcome)

    def claim(self, job: Callable[[], Release | None]) -> asyncio.Future[bool]:
        """Whether `job` made a claim. `end` releases it, even if the caller has given up."""

        def keep_claim() -> bool:
            release = job()
            if release is not None:
                self._claims.callback(release)
            return release is not None

        return self.run(keep_claim)

    def end(self) -> asyncio.Future[None]:
        """Call this once. It takes effect whether or not it is awaited."""
        released = self.run(self._claims.close)
        self._jobs.put(None)
        return asyncio.shield(released)

    def _serve(self, patience: float | None) -> None:
        try:
            while job := self._jobs.get(timeout=patience):
                job()
        except queue.Empty:
            start_thread(partial(self._serve, None))
