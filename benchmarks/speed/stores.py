"""What a store costs a tool, with the default image on gVisor."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from measure import Figure, Row, expect, interleaved

from agent_sandbox import Policy, Pool, Sandbox, Store
from agent_sandbox._agents.history import History
from agent_sandbox._agents.runs import Caller, Run
from agent_sandbox._agents.tool import CodeTool

FRAME = "import numpy, pandas; df = pandas.DataFrame(numpy.random.rand(500_000, 10))"
COUNT = 'n = globals().get("n", 0) + 1; n'
LONG_CHAIN = 200
THINKING_SECONDS = 2


class Worker:
    """A pool and a tool, called as an adapter calls them."""

    def __init__(self, store):
        self.pool = Pool(warm=0)
        self._tool = CodeTool(backend="gvisor", pool=self.pool, store=store)

    def call(self, thread, marks, code):
        history = History(marks[-1:], on_mark=marks.append, batch=os.urandom(8).hex(), call="1")
        caller = Caller(Run("benchmark", nested=False), ("agent",), thread, history=history)
        call = self._tool.parse({"code": code}, caller)
        result = call.finish(call.decide()).result
        expect((result.status, result.state_lost), ("ok", False))
        return result


def _size(store, key):
    return next(each.size_bytes for each in store.conversations() if each.key == key)


def _stored_for_a_call(store):
    marks = []
    sizes = []
    worker = Worker(store)
    for code in (FRAME, *[COUNT] * 20):
        worker.call("frame", marks, code)
        time.sleep(THINKING_SECONDS)
        sizes.append(_size(store, "frame"))
    worker.pool.close()
    added = [(later - earlier) / 1e6 for earlier, later in pairwise(sizes)]
    what = "stored for a trivial call, beside a 40 MB frame"
    return Row(what, Figure.of(added, "MB"), "1 MB", Figure(1, unit="MB"), 1)


def _reply(store):
    def trial_on(worker):
        marks = []

        def trial():
            time.sleep(THINKING_SECONDS)
            began = time.perf_counter()
            worker.call("reply", marks, COUNT)
            return time.perf_counter() - began

        return trial

    workers = [Worker(store), Worker(None)]
    ours, without = interleaved(*map(trial_on, workers), rounds=30)
    for worker in workers:
        worker.pool.close()
    return Row("a tool's reply with a store, 2 s after the last", ours, "without", without, 1.25)


def _first_results(store):
    marks = []
    worker = Worker(store)
    for _ in range(LONG_CHAIN):
        worker.call("chain", marks, COUNT)
    worker.pool.close()

    def after(calls):
        def trial():
            worker = Worker(store)
            began = time.perf_counter()
            expect(worker.call("chain", marks[:calls], "n").value, str(calls))
            seconds = time.perf_counter() - began
            worker.pool.close()
            return seconds

        return trial

    def start():
        began = time.perf_counter()
        with Sandbox(backend="gvisor") as sandbox:
            expect(sandbox.run_code("1").value, "1")
            return time.perf_counter() - began

    short, long, fresh = interleaved(after(1), after(LONG_CHAIN), start, rounds=15)
    what = "the first result on another worker, after"
    yield Row(f"{what} 1 call", short, "a start with no pool", fresh, 2)
    yield Row(f"{what} {LONG_CHAIN} calls", long, "a start with no pool", fresh, 2)
    yield Row(f"{what} {LONG_CHAIN} calls", long, "after 1 call", short, 1.25)


def _peak_megabytes(location, megabytes):
    """In a new process: the peaks of the application and of the encoder, added up."""
    with Sandbox(Policy(memory_mb=3072), backend="gvisor", store=location) as sandbox:
        code = f"import numpy; data = [numpy.random.rand(125_000) for _ in range({megabytes})]"
        expect(sandbox.run_code(code).status, "ok")
        sandbox.checkpoint()
        sandbox.run_code("1")
        sandbox.checkpoint()
        status = Path("/proc/self/status").read_text()
        own = int(status.partition("VmHWM:")[2].split()[0])
        return (own + resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss) * 1024 / 1e6


def _host_memory(store):
    def peak(megabytes):
        command = [sys.executable, __file__, store.location, str(megabytes)]
        return json.loads(subprocess.check_output(command))

    # The first run boots this size of guest, and stores its template.
    peak(1)
    large, small = (Figure(peak(size), unit="MB") for size in (2000, 200))
    return Row("host memory for a checkpoint of a 2 GB guest", large, "a 200 MB one", small, 1.5)


def rows():
    with tempfile.TemporaryDirectory() as folder:
        store = Store(folder)
        with Sandbox(backend="gvisor", store=store) as sandbox:
            # The image is stored once, with the first checkpoint.
            sandbox.checkpoint()
        yield _stored_for_a_call(store)
        yield _reply(store)
        yield from _first_results(store)
        yield _host_memory(store)


if __name__ == "__main__":
    print(_peak_megabytes(sys.argv[1], int(sys.argv[2])))
