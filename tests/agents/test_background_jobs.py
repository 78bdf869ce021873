"""A job keeps its sandbox from being suspended, but not past `idle_timeout` or a full pool."""

import pytest

from agent_sandbox import Pool, scope
from agent_sandbox._bridge import run

pytestmark = pytest.mark.needs("snapshots")

START = "import subprocess; job = subprocess.Popen(['sleep', '600'])"
THREAD = "import threading, time; stop = threading.Event(); job = threading.{}; job.start()"
POOL = "import concurrent.futures as f, threading; pool = f.ThreadPoolExecutor(2)"
# For each kind: its language, how it starts, and how it ends while leaving what it usually leaves.
JOBS = [
    ("bash", "sleep 600 &", "kill $!; wait"),
    ("python", START, "job.kill(); import os; os.waitid(os.P_PID, job.pid, os.WEXITED | os.WNOWAIT)"),
    ("python", THREAD.format("Thread(target=stop.wait, args=[600])"), "stop.set(); job.join()"),
    ("python", THREAD.format("Timer(600, print)"), "job.cancel(); job.join()"),
    ("python", f"{POOL}; job = pool.submit((stop := threading.Event()).wait, 600)", "stop.set()"),
]  # fmt: skip
NOT_JOBS = """
import ctypes, multiprocessing.resource_tracker, queue, threading
multiprocessing.resource_tracker.ensure_running()
threading.Thread(target=queue.Queue().get, daemon=True).start()
libc = ctypes.CDLL(None)
assert libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None) == 0
"""


def test_processes_and_threads_are_jobs_and_idle_pools_are_not(small, eventually):
    def has_jobs():
        return run(sandbox._session.running_guest.has_jobs())

    with Pool(warm=0) as pool, pool.acquire(**small) as sandbox:
        assert sandbox.run_code(NOT_JOBS).ok
        for language, start, end in JOBS:
            eventually(lambda: not has_jobs())
            assert sandbox.run_code(start, language=language).ok
            assert has_jobs(), start
            sandbox.run_code(end, language=language)
        eventually(lambda: not has_jobs())


@pytest.mark.slow
def test_a_job_runs_to_its_end_and_then_its_sandbox_is_suspended(
    backend, make_tool, key, eventually
):
    with Pool(warm=0, suspend_after=0.3) as pool, scope(key):
        tool = make_tool(pool=pool)
        tool.reply({"code": "(sleep 2; touch done) &", "language": "bash"})
        eventually(lambda: pool.stats().suspended == 1, 200)
        result = tool("import os; os.listdir()")
    assert (result.value, result.notes) == ("['done']", [])


@pytest.mark.slow
def test_idle_timeout_ends_a_job_that_never_would(backend, make_tool, key, eventually):
    events = []
    with Pool(warm=0, suspend_after=0.3, idle_timeout=2) as pool, scope(key):
        tool = make_tool(pool=pool, audit=events.append)
        tool(START)
        eventually(lambda: "end" in [event["event"] for event in events], 200)
        assert "suspend" not in [event["event"] for event in events]
        assert tool("1").state_lost


@pytest.mark.slow
def test_a_full_pool_evicts_a_job_last_and_the_model_is_told(backend, make_tool, key):
    def call(name, code):
        with scope(f"{key} {name}"):
            return tool(code)

    with Pool(warm=0, max_live=2) as pool:
        tool = make_tool(pool=pool)
        call("first", START)
        call("idle", "1")
        call("second", START)
        assert call("first", "1").notes == []
        call("idle", "1")
        result = call("second", "job.poll() is None")
    assert (result.value, result.state_lost) == ("True", False)
    assert "job stood still" in result.notes[0] and "pool was full" in result.notes[0]
