"""The core's one event loop, and the bridges that reach it from any thread or loop."""

import asyncio
import concurrent.futures
import contextvars
import inspect
import os
import queue
import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from agent_sandbox import _gevent
from agent_sandbox._errors import raise_if_out_of_files
from agent_sandbox._protocol.event_loop import new_event_loop

T = TypeVar("T")
_Job = Callable[[], Any]
_SIGNAL_SECONDS = 0.2

_loop: asyncio.AbstractEventLoop | None = None
_loop_lock = threading.Lock()
# A forked child keeps these for ever: closing one would alter the epoll set of the parent.
_parents_loops: list[asyncio.AbstractEventLoop | None] = []
_background: set[asyncio.Task[Any]] = set()
_find_caller: contextvars.ContextVar["FindCaller"] = contextvars.ContextVar("agent_sandbox.caller")


class WaitingCaller(NamedTuple):
    """The thread or the task that waits for work on the core.

    Attributes:
        submit: From the core, runs a callback there.
        context: The one in which it made the call.
        loop: Its event loop, if it awaits the call.
    """

    submit: Callable[[_Job], Awaitable[Any]]
    context: contextvars.Context
    loop: asyncio.AbstractEventLoop | None


FindCaller = Callable[[], AbstractAsyncContextManager[WaitingCaller]]


class NoMoreThreads(RuntimeError):
    """A worker thread could not be started, so its job has not run."""


def core_loop() -> asyncio.AbstractEventLoop:
    global _loop
    with _loop_lock:
        if _loop is not None:
            return _loop
        loop = _gevent.new_event_loop() if _gevent.is_active() else new_event_loop()
        _loop = loop
    # Under gevent, starting a thread lets other greenlets run, so no lock may be held.
    thread = partial(contextvars.Context().run, _run_forever, loop)
    threading.Thread(target=thread, name="agent-sandbox", daemon=True).start()
    return loop


def _run_forever(loop: asyncio.AbstractEventLoop) -> None:
    with _gevent.own_asyncio_state():
        loop.run_forever()


def run(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` on the core loop and block, serving its callbacks on this thread meanwhile."""
    jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()

    def on_this_thread(job: _Job) -> Awaitable[Any]:
        outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()
        jobs.put(partial(run_into, outcome, partial(_call_and_wait, job)))
        return asyncio.wrap_future(outcome)

    caller = WaitingCaller(on_this_thread, contextvars.copy_context(), None)
    with _PortalCall(work, caller, lambda: jobs.put(None)) as call:
        while job := _next_job(jobs):
            job()
        return call.result()


async def arun(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` on the core loop, and its callbacks on the loop that awaits this."""
    loop = asyncio.get_running_loop()
    context = contextvars.copy_context()

    def on_this_loop(job: _Job) -> Awaitable[Any]:
        submit = asyncio.run_coroutine_threadsafe
        return asyncio.wrap_future(context.copy().run(submit, _call_and_await(job), loop))

    def signal_end() -> None:
        # The caller may have given up, and closed its loop since.
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(ended.set)

    ended = asyncio.Event()
    with _PortalCall(work, WaitingCaller(on_this_loop, context, loop), signal_end) as call:
        await ended.wait()
        return call.result()


async def call_on_caller(callback: Callable[..., Any], *arguments: object) -> Any:
    """Run the application's callback, sync or async, on the thread or loop of its call."""
    job = partial(callback, *arguments)
    if asyncio.get_running_loop() is not _loop:
        return await _call_and_await(job)
    async with caller_present() as caller:
        return await caller.submit(job)


def caller_present() -> AbstractAsyncContextManager[WaitingCaller]:
    """On the core: whoever waits for this work. A paused call has nobody, so then this waits."""
    return _find_caller.get()()


def with_changing_caller(work: Coroutine[Any, Any, T], find_caller: FindCaller) -> asyncio.Task[T]:
    """From the core, start work that one caller may leave and another take up."""
    context = contextvars.copy_context()
    context.run(_find_caller.set, find_caller)
    return in_background(work, context)


def in_background(
    work: Coroutine[Any, Any, T], context: contextvars.Context | None = None
) -> asyncio.Task[T]:
    """From the core, start a task that outlives the call. By default it has none of its context."""
    task = asyncio.get_running_loop().create_task(work, context=context or contextvars.Context())
    _background.add(task)
    task.add_done_callback(_background.discard)
    task.add_done_callback(_mark_exception_retrieved)
    return task


def schedule(work: Callable[[], Coroutine[Any, Any, object]]) -> None:
    """From anywhere, even a finaliser, have the core do something if it has been started."""
    loop = _loop
    if loop is not None:
        loop.call_soon_threadsafe(lambda: in_background(work()))


async def first_of(*futures: asyncio.Future[Any]) -> None:
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)


async def run_to_completion(work: Coroutine[Any, Any, T]) -> T:
    """A cancellation takes effect only once the work is over, so that it is never left running."""
    task = asyncio.ensure_future(work)
    task.add_done_callback(_mark_exception_retrieved)
    try:
        return await asyncio.shield(task)
    finally:
        while not task.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([task])


async def in_thread(job: Callable[..., T], *arguments: object) -> T:
    """Run blocking work on a daemon thread, so that a long build never holds up an exit."""
    return await asyncio.wrap_future(start_thread(partial(job, *arguments)))


class _PortalCall(Generic[T]):
    """A caller's work on the core. It is cancelled if the caller leaves early, as on Ctrl-C.

    `run_coroutine_threadsafe` does the same through two more futures, at a cost to each call.
    """

    task: asyncio.Task[T]

    def __init__(
        self,
        work: Coroutine[Any, Any, T],
        caller: WaitingCaller,
        on_end: Callable[[], object],
    ) -> None:
        self._work = work
        self._caller = caller
        self._on_end = on_end
        self._loop = core_loop()
        self._ended = False

    def __enter__(self) -> "_PortalCall[T]":
        self._loop.call_soon_threadsafe(self._start)
        return self

    def __exit__(self, *_: object) -> None:
        if not self._ended:
            self._loop.call_soon_threadsafe(lambda: self.task.cancel())

    def result(self) -> T:
        try:
            return self.task.result()
        except OSError as error:
            # Nearly any step can meet this limit.
            raise_if_out_of_files(error)
            raise

    def _start(self) -> None:
        # This runs in a copy of the caller's context, so the caller never sees the value.
        _find_caller.set(lambda: nullcontext(self._caller))
        self.task = self._loop.create_task(self._work)
        self.task.add_done_callback(self._end)

    def _end(self, task: asyncio.Task[T]) -> None:
        _mark_exception_retrieved(task)
        self._ended = True
        self._on_end()


def _next_job(jobs: queue.SimpleQueue[_Job | None]) -> _Job | None:
    """A signal that lands on another thread, or just before the wait, does not interrupt it."""
    while True:
        try:
            return jobs.get(timeout=_SIGNAL_SECONDS)
        except queue.Empty:
            pass


def _mark_exception_retrieved(task: asyncio.Task[Any]) -> None:
    """Without this, asyncio would log a failure that nobody was left to hear of."""
    if not task.cancelled():
        task.exception()


def start_thread(job: Callable[[], T]) -> concurrent.futures.Future[T]:
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()

    def work() -> None:
        try:
            with _gevent.own_asyncio_state():
                run_into(outcome, job)
        except BaseException as error:
            outcome.set_exception(error)

    try:
        threading.Thread(target=work, name="agent-sandbox-worker", daemon=True).start()
    except RuntimeError as error:
        raise NoMoreThreads(str(error)) from None
    return outcome


def run_into(outcome: concurrent.futures.Future[T], job: Callable[[], T]) -> None:
    if outcome.set_running_or_notify_cancel():
        try:
            outcome.set_result(job())
        except StopIteration as error:
            # asyncio cannot carry this exception, and the waiter would never wake.
            wrapped = RuntimeError("a callback raised StopIteration")
            wrapped.__cause__ = error
            outcome.set_exception(wrapped)
        except Exception as error:
            outcome.set_exception(error)


async def _call_and_await(job: _Job) -> Any:
    value = job()
    return await value if inspect.isawaitable(value) else value


def _call_and_wait(job: _Job) -> Any:
    value = job()
    if not inspect.isawaitable(value):
        return value
    # This thread may be inside a running loop already, as in Jupyter.
    awaiting = partial(contextvars.copy_context().run, asyncio.run, _call_and_await(lambda: value))
    return start_thread(awaiting).result()


def _forget_parent() -> None:
    global _loop, _loop_lock
    _parents_loops.append(_loop)
    _loop = None
    _loop_lock = threading.Lock()


def after_fork(action: Callable[[], object]) -> None:
    # Windows has no fork.
    with suppress(AttributeError):
        os.register_at_fork(after_in_child=action)


after_fork(_forget_parent)
