"""From nothing to a first result, on gVisor."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import peers
from bare_runsc import BareRunsc
from measure import Row, expect, interleaved, timed

from agent_sandbox import Image, Pool, Sandbox

_SUM = "int(pandas.Series([1, 2]).sum())"


def _python(code):
    return timed(lambda: subprocess.run([sys.executable, "-c", code], check=True))


def _first_result(start, code, value):
    began = time.perf_counter()
    with start() as sandbox:
        expect(sandbox.run_code(code).value, value)
        return time.perf_counter() - began


def _warm():
    with Pool(warm=1) as pool:

        def after(seconds, trial):
            def rested():
                pool.prewarm(backend="gvisor")  # Then no refill runs beside the trial.
                time.sleep(seconds)
                return trial()

            return rested

        def ours():
            return _first_result(lambda: pool.acquire(backend="gvisor"), "1 + 1", "2")

        warm, bare = interleaved(after(0, ours), after(0, _python("pass")), rounds=30)
        frozen, idle = interleaved(after(1.5, ours), after(1.5, _python("pass")), rounds=10)
    rest = interleaved(*peers.first_results("print(1 + 1)", "2\n"), rounds=5)
    what = "warm pool: acquire and a first result"
    baseline = "`python -c pass`"
    yield Row(what, warm, baseline, bare, 0.3, peers.named(rest))
    yield Row("the same after 1.5 s of idleness", frozen, baseline, idle, 0.3)


def _cold():
    with tempfile.TemporaryDirectory() as scratch:
        runsc = BareRunsc(Image(), Path(scratch))

        def ours():
            return _first_result(lambda: Sandbox(backend="gvisor"), f"import pandas; {_SUM}", "3")

        def floor():
            began = time.perf_counter()
            with runsc.restore() as guest:
                expect(guest.evaluate(_SUM), "3")
                return time.perf_counter() - began

        cold, restore, host = interleaved(ours, floor, _python("import pandas"), rounds=20)
    rest = interleaved(*peers.first_results(f"import pandas; print({_SUM})", "3\n"), rounds=5)
    what = "no pool: `Sandbox()` and a pandas result"
    yield Row(what, cold, "bare `runsc restore`", restore, 1.15, peers.named(rest))
    yield Row(what, cold, '`python -c "import pandas"`', host, 0.6)


def _fork():
    with Sandbox(backend="gvisor") as parent:

        def forked():
            parent.run_code("answer = 2")  # Without a call between them, forks share a snapshot.
            return _first_result(parent.fork, "answer", "2")

        def fresh():
            return _first_result(lambda: Sandbox(backend="gvisor"), "1 + 1", "2")

        fork, start = interleaved(forked, fresh, rounds=15)
    yield Row("a fork and its first result", fork, "a start with no pool", start, 1.3)


def rows():
    yield from _warm()
    yield from _cold()
    yield from _fork()
