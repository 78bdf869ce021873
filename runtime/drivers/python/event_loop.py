"""The cells' event loop. It runs only for code that awaits, so that `asyncio.run` works too."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Coroutine
from typing import Any

from .import_hooks import after_import

_loops: list[Any] = []


def install() -> None:
    after_import("asyncio", _let_cells_create_tasks)


def make_current() -> None:
    """`asyncio.run` leaves no current loop behind, and `gather` and `ensure_future` need one."""
    if "asyncio" in sys.modules:
        _current()


def run(coroutine: Coroutine[Any, Any, Any]) -> Any:
    import asyncio

    loop = _current()
    task = loop.create_task(coroutine)
    try:
        return loop.run_until_complete(task)
    except KeyboardInterrupt:
        if task.cancel():  # Otherwise it would carry on during the next call that awaits.
            loop.run_until_complete(asyncio.wait([task], timeout=0.2))
        else:
            task.exception()  # Retrieve it, so that asyncio does not log it later.
        raise


def _current() -> Any:
    import asyncio

    if not _loops or _loops[0].is_closed():
        _loops[:] = [asyncio.new_event_loop()]
    asyncio.set_event_loop(_loops[0])
    return _loops[0]


def _let_cells_create_tasks(asyncio: Any) -> None:
    """In a notebook a cell may start a task, and a later cell await it."""
    original = asyncio.create_task

    @functools.wraps(original)
    def create_task(coroutine: Any, **options: Any) -> Any:
        is_in_a_cell = threading.current_thread() is threading.main_thread()
        if is_in_a_cell and asyncio._get_running_loop() is None:
            return _current().create_task(coroutine, **options)
        return original(coroutine, **options)

    asyncio.create_task = create_task
