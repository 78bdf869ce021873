"""Runs one of the application's functions for the core: on a thread, or on the caller's loop."""

import asyncio
import concurrent.futures
import inspect
import queue
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any

from agent_sandbox._bridge import after_fork, start_thread

# A loop of calls reuses one thread, since starting one takes longer than a trivial call.
_IDLE_SECONDS = 5.0
_idle_workers: list[queue.SimpleQueue[Callable[[], object]]] = []
_idle_workers_lock = threading.Lock()


class Raised(Exception):
    """Carries what a function raised. A bare SystemExit would end the core's loop."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class Running:
    """A function that has been started.

    Attributes:
        ended: Done when the function really has ended, which may be long after `cancel`. Its only
            exception is `Raised`.
    """

    def __init__(self) -> None:
        self.ended: concurrent.futures.Future[Any] = concurrent.futures.Future()
        # A running future cannot be cancelled by a waiter that gives up.
        self.ended.set_running_or_notify_cancel()
        self._task: asyncio.Task[None] | None = None
        self._is_cancelled = False

    def start_blocking(
        self,
        function: Callable[[], object],
        context: Context,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        """If it returns an awaitable, as a decorated async function does, that runs on `loop`."""
        _submit(partial(context.run, self._call, function, loop))

    def start_async(
        self,
        function: Callable[[], Awaitable[object]],
        context: Context,
        loop: asyncio.AbstractEventLoop | None,
    ) -> None:
        """Without the caller's loop, it gets one of its own."""
        if loop is None:
            self.start_blocking(function, context)
        else:
            loop.call_soon_threadsafe(self._start_task, function, context=context)

    def cancel(self) -> None:
        """A blocking function that has begun runs on, since nothing can stop a thread."""
        self._is_cancelled = True
        if (task := self._task) is not None:
            # Its loop may have closed.
            with suppress(RuntimeError):
                task.get_loop().call_soon_threadsafe(task.cancel)

    def check_not_cancelled(self) -> None:
        if self._is_cancelled:
            raise asyncio.CancelledError

    def _start_task(self, function: Callable[[], Awaitable[object]]) -> None:
        self._task = asyncio.create_task(self._await(function))
        # A task that is cancelled before its first step never runs its own handlers.
        self._task.add_done_callback(lambda _: self._fail(asyncio.CancelledError()))

    def _call(self, function: Callable[[], object], loop: asyncio.AbstractEventLoop | None) -> None:
        try:
            self.check_not_cancelled()
            result = function()
            if not inspect.isawaitable(result):
                self.ended.set_result(result)
            elif loop is None:
                asyncio.run(self._await(lambda: result))
            else:
                loop.call_soon_threadsafe(self._start_task, lambda: result)
        except BaseException as error:
            self._fail(error)

    async def _await(self, function: Callable[[], Awaitable[object]]) -> None:
        self._task = asyncio.current_task()
        try:
            self.check_not_cancelled()
            self.ended.set_result(await function())
        except BaseException as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        if not self.ended.done():
            self.ended.set_exception(Raised(error))


def _submit(job: Callable[[], object]) -> None:
    """Unlike an executor's, these threads are daemons, so a hung tool never holds up an exit."""
    with _idle_workers_lock:
        jobs = _idle_workers.pop() if _idle_workers else None
    if jobs is None:
        jobs = queue.SimpleQueue()
        start_thread(partial(_work, jobs))
    jobs.put(job)


def _work(jobs: queue.SimpleQueue[Callable[[], object]]) -> None:
    while True:
        try:
            jobs.get(timeout=_IDLE_SECONDS)()
        except queue.Empty:
            with _idle_workers_lock:
                if jobs in _idle_workers:
                    _idle_workers.remove(jobs)
                    return
        else:
            with _idle_workers_lock:
                _idle_workers.append(jobs)


def _forget_parent() -> None:
    global _idle_workers_lock
    _idle_workers.clear()
    _idle_workers_lock = threading.Lock()


after_fork(_forget_parent)
