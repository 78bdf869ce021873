"""What 100 idle sandboxes cost on gVisor, in memory, threads, CPU time and a call's latency."""

import os
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from bare_runsc import BareRunsc
from calls import trivial_call
from measure import Figure, Row, expect, pss_mb

from agent_sandbox import Image, Sandbox
from agent_sandbox._supervisor import procfs

_COUNT = 100
_IDLE_SECONDS = 10


def _started():
    sandbox = Sandbox(image=Image.minimal(), backend="gvisor")
    expect(sandbox.run_code("1 + 1").value, "2")
    return sandbox


def _share_of_a_core(pids):
    """Return each process's use of a core over some idle seconds, in percent."""
    time.sleep(2)
    before = list(map(procfs.cpu_seconds, pids))
    time.sleep(_IDLE_SECONDS)
    after = map(procfs.cpu_seconds, pids)
    return [100 * (end - start) / _IDLE_SECONDS for start, end in zip(before, after, strict=True)]


def _bare_crowd():
    """Start as many, since they share runsc's pages."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        BareRunsc(Image.minimal(), Path(scratch)).crowd(_COUNT) as guests,
    ):
        cpu = sum(_share_of_a_core(procfs.family(guests[-1].pid)))
        guests[-1].stop()
        return Figure.of((pss_mb(guest.pid) for guest in guests), "MB"), cpu


def rows():
    with _started() as first:
        call = trivial_call(first)
        alone = [call() for _ in range(1050)][50:]
        with ExitStack() as stack:
            for _ in range(_COUNT - 1):
                stack.enter_context(_started())
            family = procfs.family(os.getpid())
            host_cpu, *others_cpu = _share_of_a_core(family)
            threads = len(procfs.threads(os.getpid()))
            supervisor = family[1]
            guests = procfs.children(supervisor)
            expect(len(guests), _COUNT)
            memory = Figure.of(map(pss_mb, guests), "MB")
            crowded = [call() for _ in range(2000)]
        time.sleep(2)
        alone += [call() for _ in range(1000)]
    bare_memory, bare_cpu = _bare_crowd()

    def percent(value):
        return Figure(value, unit="% of a core")

    yield Row("100 idle: memory of each (PSS)", memory, "100 of bare runsc", bare_memory, 1.4)
    yield Row(
        "100 idle: the host process's threads",
        Figure(threads, unit=""),
        "bound",
        Figure(4, unit=""),
        1,
    )
    yield Row("100 idle: the host process's time", percent(host_cpu), "bound", percent(2), 1)
    yield Row(
        "100 idle: the supervisor's and guests' time",
        percent(sum(others_cpu)),
        "one bare runsc",
        percent(bare_cpu),
    )
    yield Row("a call with those 100 alive", Figure.of(crowded), "with one", Figure.of(alone), 1.25)
