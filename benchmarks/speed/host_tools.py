"""Host tools and inheritance, with the default image on gVisor."""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pandas
from measure import Row, expect, interleaved, timed

from agent_sandbox import Policy, Pool, Sandbox
from agent_sandbox._agents.runs import Caller, Run
from agent_sandbox._agents.tool import CodeTool
from agent_sandbox._bridge import run
from agent_sandbox._pool.leases import close_group

CALLS = 500
SUB_AGENTS = 8


def _frame(megabytes):
    return pandas.DataFrame(numpy.random.default_rng(0).random((megabytes * 12_500, 10)))


def _calls():
    def increment(number: int) -> int:
        return number + 1

    loop = f"sum(increment(n) for n in range({CALLS}))"
    with Sandbox(backend="gvisor", tools=[increment]) as ours, Sandbox(backend="gvisor") as plain:

        def in_a_loop():
            expect(ours.run_code(loop).value, str(sum(range(CALLS + 1))))

        def one_by_one():
            for _ in range(CALLS):
                expect(plain.run_code("1").value, "1")

        trials = [lambda each=each: timed(each)() / CALLS for each in (in_a_loop, one_by_one)]
        tool, code = interleaved(*trials, rounds=9)
    return Row("a trivial host tool, called in a loop", tool, "a trivial `run_code`", code, 0.5)


def _large_result():
    frame = _frame(50)
    data = os.urandom(50_000_000)

    def table() -> pandas.DataFrame:
        return frame

    with Sandbox(backend="gvisor", tools=[table]) as sandbox:

        def write():
            taken = timed(lambda: sandbox.files.write("data", data))()
            sandbox.files.remove("data")
            return taken

        def call():
            expect(sandbox.run_code("float(table().iloc[-1, -1])").value, str(frame.iloc[-1, -1]))

        ours, written = interleaved(timed(call), write, rounds=11)
    return Row("a 50 MB DataFrame as a tool's result", ours, "`files.write`", written, 2)


def _inheritance(folder):
    frame = _frame(200)
    frame.to_csv(folder / "frame.csv", index=False)
    load = "import pandas; df = pandas.read_csv('/inputs/frame.csv')"
    options = {"backend": "gvisor", "inputs": [folder / "frame.csv"]}
    parent = Caller(Run("benchmark", nested=False), ("parent",))

    def call(tool, caller, code):
        parsed = tool.parse({"code": f"{code}\nlen(df)"}, caller)
        expect(parsed.finish(parsed.decide()).result.value, str(len(frame)))

    def trial_of(tool, code):
        def trial():
            # A snapshot is reused until the parent has had a call, and each trial must take one.
            call(inheriting, parent, "")
            runs = [Run("benchmark", nested=True) for _ in range(SUB_AGENTS)]
            children = [
                Caller(each, ("parent", "child"), run_ids=(parent.run.id, each.id)) for each in runs
            ]
            began = time.perf_counter()
            with ThreadPoolExecutor(SUB_AGENTS) as threads:
                list(threads.map(lambda child: call(tool, child, code), children))
            seconds = time.perf_counter() - began
            for each in runs:
                run(close_group(each.group))
            return seconds

        return trial

    with Pool(warm=0) as pool:
        inheriting = CodeTool(Policy(timeout=300), inherit=True, pool=pool, **options)
        loading = CodeTool(Policy(timeout=300), pool=pool, **options)
        call(inheriting, parent, load)
        ours, theirs = interleaved(trial_of(inheriting, ""), trial_of(loading, load), rounds=2)
    what = "eight sub-agents that inherit a 200 MB frame, to their first results"
    return Row(what, ours, "eight that load it from CSV", theirs, 1)


def rows():
    yield _calls()
    yield _large_result()
    with tempfile.TemporaryDirectory() as folder:
        yield _inheritance(Path(folder))
