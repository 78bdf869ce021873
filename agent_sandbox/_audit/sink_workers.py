"""A worker thread for each sink, so that events stay in order and a slow sink delays no other."""

import queue
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from agent_sandbox import _gevent
from agent_sandbox._bridge import after_fork

T = TypeVar("T")
_Jobs = queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]]

_IDLE_SECONDS = 2.0
_queues: dict[Hashable, _Jobs] = {}
_lock = threading.Lock()


def submit(key: Hashable, job: Callable[[], T]) -> Future[T]:
    """Run the job on the worker for `key`, after the jobs that are already queued there."""
    future: Future[T] = Future()
    with _lock:
        needs_worker = key not in _queues
        jobs = _queues.setdefault(key, queue.SimpleQueue())
        jobs.put((future, job))
    # Under gevent, starting a thread lets other greenlets run, so no lock may be held.
    if needs_worker:
        _start_worker(key, jobs)
    return future


def drain(timeout: float) -> None:
    """Block until every job that is queued now has run, or for `timeout` seconds."""
    with _lock:
        keys = list(_queues)
    last_jobs = [submit(key, lambda: None) for key in keys]
    wait(last_jobs, timeout)


def _start_worker(key: Hashable, jobs: _Jobs) -> None:
    thread = threading.Thread(
        target=_work, args=(key, jobs), name="agent-sandbox-audit", daemon=True
    )
    try:
        thread.start()
    except RuntimeError as error:
        with _lock:
            del _queues[key]
        while not jobs.empty():
            future, job = jobs.get()
            if threading.main_thread().is_alive():
                future.set_exception(error)
            else:  # Python 3.12 refuses to start a thread while it exits.
                _run(future, job)
        if threading.main_thread().is_alive():
            raise


@_gevent.own_asyncio_state()
def _work(key: Hashable, jobs: _Jobs) -> None:
    while True:
        try:
            _run(*jobs.get(timeout=_IDLE_SECONDS))
        except queue.Empty:
            with _lock:
                if jobs.empty():
                    del _queues[key]
                    return


def _run(future: Future[T], job: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)


def _forget_parent() -> None:
    global _lock
    _queues.clear()
    _lock = threading.Lock()


after_fork(_forget_parent)
