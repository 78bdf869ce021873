"""Firecracker's rows, beside `scripts/firecracker-floor`: a bare Python loop, by the raw API."""

import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import gateway
from measure import Figure, Row, expect, pss_mb, timed

from agent_sandbox import Image, Policy, Pool, Sandbox
from agent_sandbox._backends.firecracker import confinement, machine, memory
from agent_sandbox._checkpoints import snapshots
from agent_sandbox._supervisor import procfs
from agent_sandbox._templates import selection

_ROUNDS = 3
_BATCH = 7
_CLONES = 20
_RECLAIM_SECONDS = 10
_FLOOR = Path(__file__).parents[2] / "scripts/firecracker-floor"
_SMALL = {"policy": Policy(memory_mb=256), "image": Image.minimal(), "backend": "firecracker"}


@contextmanager
def _without_jail():
    """No setting does this, since no user should want it."""
    with (
        mock.patch.object(machine, "best_confinement", lambda _: confinement.SeccompOnly),
        mock.patch.dict(selection._templates, clear=True),
    ):
        yield


def _first_results(start=lambda: Sandbox(**_SMALL), before=lambda: None):
    taken = []
    for _ in range(_BATCH + 1):
        before()
        began = time.perf_counter()
        with start() as sandbox:
            expect(sandbox.run_code("1 + 1").value, "2")
            taken.append(time.perf_counter() - began)
    return taken[1:]


def _from_a_pool():
    with Pool(warm=1) as pool:
        return _first_results(lambda: pool.acquire(**_SMALL), lambda: pool.prewarm(**_SMALL))


def _resumes():
    with Sandbox(**_SMALL) as sandbox:
        call = timed(lambda: expect(sandbox.run_code("1 + 1").value, "2"))
        taken = []
        call()
        for _ in range(_BATCH):
            sandbox.pause()
            taken.append(timed(sandbox.resume)() + call())
        return taken


def _idle_clones():
    with ExitStack() as stack:
        for _ in range(_CLONES):
            expect(stack.enter_context(Sandbox(**_SMALL)).run_code("1 + 1").value, "2")
        (supervisor,) = procfs.children(os.getpid())
        guests = procfs.children(supervisor)
        expect(len(guests), _CLONES)
        return Figure.of(map(pss_mb, guests), "MB")


def _checkpoints(count):
    """The seconds that each takes in all, and those for which its snapshot stops the guest."""

    async def write(guest, into):
        began = time.perf_counter()
        layered = await untimed(guest, into)
        stopped.append(time.perf_counter() - began)
        return layered

    untimed = snapshots._write
    whole = []
    stopped = []
    with Sandbox(**_SMALL) as sandbox, mock.patch.object(snapshots, "_write", write):
        for number in range(count + 1):
            sandbox.run_code(f"x = {number}")
            began = time.perf_counter()
            checkpoint = sandbox.checkpoint()
            whole.append(time.perf_counter() - began)
        sandbox.run_code("del x")
        sandbox.restore(checkpoint)
        expect(sandbox.run_code("x").value, str(count))
    return whole[1:], stopped[1:]


def _memory_before_and_after():
    with Sandbox(**_SMALL | {"policy": Policy(memory_mb=512, timeout=600)}) as sandbox:
        expect(sandbox.run_code("1 + 1").value, "2")
        (supervisor,) = procfs.children(os.getpid())
        (vmm,) = procfs.children(supervisor)
        before = pss_mb(vmm)
        expect(sandbox.run_code("big = b'x' * 200_000_000; len(big)").value, "200000000")
        expect(pss_mb(vmm) > 200, True)
        sandbox.run_code("del big")
        time.sleep(_RECLAIM_SECONDS)
        expect(sandbox.run_code("1 + 1").value, "2")
        return before, pss_mb(vmm)


def rows():
    files = Path(os.environ["AGENT_SANDBOX_FIRECRACKER"]).parent
    command = [sys.executable, _FLOOR, "run", files, f"--restores={_BATCH}"]
    bare = []
    confined = []
    warm = []
    resumes = []
    checkpoints = []
    stops = []
    memories = []
    floors = []
    for _ in range(_ROUNDS):
        with _without_jail():
            bare += _first_results()
            resumes += _resumes()
        confined += _first_results()
        warm += _from_a_pool()
        whole, stopped = _checkpoints(_BATCH)
        checkpoints += whole
        stops += stopped
        memories.append(_memory_before_and_after())
        floors.append(json.loads(subprocess.check_output(command)))
    with mock.patch.object(memory.Memory, "_can_read_diffs", lambda _: False):
        without_diffs, _ = _checkpoints(2)
    restore = Figure(1000 * statistics.median(floor["restore_s"] for floor in floors))
    boot = Figure(1000 * statistics.median(floor["cold_boot_s"] for floor in floors))
    how = "jailed" if os.geteuid() == 0 else "in namespaces"
    start = "`Sandbox()` and a first result"
    yield Row(f"{start}, no jail", Figure.of(bare), "raw restore", restore, 1.4)
    yield Row(f"{start}, {how} (the default)", Figure.of(confined), "raw restore", restore, 2.5)
    yield Row(f"{start}, {how} (the default)", Figure.of(confined), "raw cold boot", boot, 0.2)
    yield Row(
        f"warm pool: acquire and a first result, {how}", Figure.of(warm), "raw restore", restore
    )
    yield Row("resume and a result", Figure.of(resumes), "raw restore", restore, 0.25)
    full = Figure(1000 * statistics.median(floor["snapshot_s"] for floor in floors))
    what = "a checkpoint after a trivial call"
    yield Row(what, Figure.of(checkpoints), "raw full snapshot", full, 0.1)
    yield Row(what, Figure.of(checkpoints), "with a full snapshot", Figure.of(without_diffs))
    yield Row("the snapshot in it", Figure.of(stops), "raw full snapshot", full, 0.1)
    before, after = (Figure.of(sizes, "MB") for sizes in zip(*memories, strict=True))
    yield Row("memory (PSS) after freeing 200 MB", after, "before taking them", before, 2)
    bound = Figure(15, unit="MB")
    with _without_jail():
        yield Row(
            "20 idle clones: memory of each (PSS), no jail", _idle_clones(), "bound", bound, 1
        )
    yield Row(f"20 idle clones: memory of each (PSS), {how}", _idle_clones(), "bound", bound)
    yield from gateway.rows("firecracker", kbps=800, large_mb=100)
