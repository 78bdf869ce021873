"""Runs jobs in order, on a thread for each destination, so that a slow one holds up no other."""

import queue
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, TypeVar

from agent_sandbox._bridge import after_fork

T = TypeVar("T")
_Jobs = queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]]

_IDLE_SECONDS = 2.0
_lanes: dict[Hashable, _Jobs] = {}
_lock = threading.Lock()


def submit(lane: Hashable, job: Callable[[], T]) -> Future[T]:
    outcome: Future[T] = Future()
    with _lock:
        if (jobs := _lanes.get(lane)) is None:
            jobs = queue.SimpleQueue()
            name = "agent-sandbox-audit"
            try:
                threading.Thread(target=_serve, args=(lane, jobs), name=name, daemon=True).start()
                _lanes[lane] = jobs
            except RuntimeError:  # Python 3.12 may start no thread while it exits
                if threading.main_thread().is_alive():
                    raise
        if lane in _lanes:
            jobs.put((outcome, job))
            return outcome
    _run(outcome, job)
    return outcome


def in_use() -> list[Hashable]:
    with _lock:
        return list(_lanes)


def _serve(lane: Hashable, jobs: _Jobs) -> None:
    while True:
        try:
            _run(*jobs.get(timeout=_IDLE_SECONDS))
        except queue.Empty:
            with _lock:
                if jobs.empty():
                    del _lanes[lane]
                    return


def _run(outcome: Future[T], job: Callable[[], T]) -> None:
    if outcome.set_running_or_notify_cancel():
        try:
            outcome.set_result(job())
        except BaseException as error:
            outcome.set_exception(error)


def _forget_parent() -> None:
    global _lock
    _lanes.clear()
    _lock = threading.Lock()


after_fork(_forget_parent)
