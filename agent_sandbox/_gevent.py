"""Makes asyncio work under gevent, whose threads are greenlets that share one real thread.

asyncio keeps the running loop for each real thread, so the application would take our loop for its
own. A real thread is no way out: gevent's `subprocess` works only on the main one.
"""

import asyncio
import os
import selectors
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Self

# From Python 3.14 the current task also belongs to the thread, and not to its loop.
_TASK_IS_THE_THREADS = sys.version_info >= (3, 14)


def is_active() -> bool:
    """Ask at each use: `gunicorn --preload` patches only after it has imported the application."""
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_module_patched("threading"))


def running_loop() -> asyncio.AbstractEventLoop | None:
    """Return the loop that this thread runs. asyncio would also name another greenlet's."""
    loop = asyncio._get_running_loop()
    if loop is None or not is_active():
        return loop
    own_id = threading.get_ident()
    return loop if getattr(loop, "_thread_id", own_id) == own_id else None


def new_event_loop() -> asyncio.AbstractEventLoop:
    """Return a loop that lets other greenlets run while it waits."""
    pid = os.getpid()

    class Selector(import_module("gevent.selectors").GeventSelector):  # type: ignore[misc]
        def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
            ready: list[tuple[selectors.SelectorKey, int]] = super().select(timeout)
            # Unlike a thread, a greenlet outlives a fork, and would read the parent's sockets.
            if os.getpid() != pid:
                import_module("gevent.event").Event().wait()
            return ready

    return asyncio.SelectorEventLoop(Selector())


@contextmanager
def own_asyncio_state() -> Iterator[None]:
    """In one of our threads, hide its loop from other greenlets, and theirs from it."""
    if not is_active():
        yield
        return
    greenlet = import_module("greenlet")
    _switcher.install(greenlet)
    _switcher.add(greenlet.getcurrent())
    try:
        yield
    finally:
        _switcher.remove(greenlet.getcurrent())


@dataclass(frozen=True)
class _State:
    """What asyncio keeps for a real thread."""

    loop: asyncio.AbstractEventLoop | None = None
    task: asyncio.Task[Any] | None = None
    generator_hooks: tuple[Any, Any] = (None, None)

    @classmethod
    def take(cls) -> Self:
        loop = asyncio._get_running_loop()
        task = _swap_task(loop, None)
        return cls(loop, task, sys.get_asyncgen_hooks())

    def apply(self) -> None:
        asyncio._set_running_loop(self.loop)
        _swap_task(self.loop, self.task)
        sys.set_asyncgen_hooks(*self.generator_hooks)


def _swap_task(
    loop: asyncio.AbstractEventLoop | None, task: asyncio.Task[Any] | None
) -> asyncio.Task[Any] | None:
    if loop is None or not _TASK_IS_THE_THREADS:
        return None
    earlier: asyncio.Task[Any] | None = vars(asyncio.tasks)["_swap_current_task"](loop, task)
    return earlier


class _Switcher:
    """Exchanges the state whenever one of our greenlets is entered or left."""

    def __init__(self) -> None:
        self._ours: dict[object, _State] = {}
        self._applications = _State()
        self._is_installed = False
        self._earlier_tracer: Callable[[str, tuple[object, object]], object] | None = None

    def install(self, greenlet: Any) -> None:
        # A later tracer, such as gevent's monitor, calls this one in its turn.
        if not self._is_installed or greenlet.gettrace() is None:
            self._is_installed = True
            self._earlier_tracer = greenlet.settrace(self._trace)

    def add(self, current: object) -> None:
        self._applications = _State.take()
        self._ours[current] = _State()
        _State().apply()

    def remove(self, current: object) -> None:
        del self._ours[current]
        self._applications.apply()

    def _trace(self, event: str, greenlets: tuple[object, object]) -> None:
        origin, target = greenlets
        if origin in self._ours:
            self._ours[origin] = _State.take()
            self._ours.get(target, self._applications).apply()
        elif target in self._ours:
            self._applications = _State.take()
            self._ours[target].apply()
        if self._earlier_tracer is not None:
            self._earlier_tracer(event, greenlets)


_switcher = _Switcher()
