"""`pause` and `fork`. Each snapshot takes seconds on an emulated host, so tests share them."""

import asyncio
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from agent_sandbox import BackendUnavailableError
from agent_sandbox._checkpoints import snapshots
from agent_sandbox._sandbox.states import State

TICKER = (
    "n=0; while :; do n=$((n+1)); echo $n >ticks.new; mv ticks.new ticks; echo $n; sleep 0.05; done"
)
DRAW = "import random, uuid, os; random.random(), str(uuid.uuid4()), os.urandom(8)"


@pytest.fixture
def taken(monkeypatch):
    """The folders of the snapshots that are taken."""
    folders, write = [], snapshots._write
    monkeypatch.setattr(snapshots, "_write", lambda g, into: folders.append(into) or write(g, into))
    return folders


@pytest.mark.contract
def test_a_backend_without_them_refuses_by_name(sandbox, lacks, tmp_path):
    uses = {"pause": [sandbox.pause], "snapshots": [sandbox.fork, lambda: sandbox.save(tmp_path)]}
    for use in (use for feature in uses.keys() & lacks for use in uses[feature]):
        with pytest.raises(BackendUnavailableError, match=r"cannot (pause|fork, save)"):
            use()
    assert sandbox.run_code("1").ok


@pytest.mark.contract
@pytest.mark.needs("pause")
@pytest.mark.slow
def test_a_paused_sandbox_does_nothing_until_it_is_resumed_or_called(sandbox):
    sandbox.run_code("""
import random, threading, time
random.seed(7); stamps = []
def stamp():
    while True: stamps.append(time.time()); time.sleep(0.02)
threading.Thread(target=stamp, daemon=True).start()""")
    for wake in (sandbox.resume, lambda: None):
        sandbox.pause()
        sandbox.pause()
        began = time.time() + 1
        time.sleep(2.5)
        wake()
        assert sandbox.run_code(f"[s for s in stamps if {began} < s < {began + 0.5}]").value == "[]"
    assert sandbox.run_code("random.random()").value == "0.32383276483316237"
    assert abs(float(sandbox.run_code("time.time()").value) - time.time()) < 2
    sandbox.pause()  # and it closes while paused


@pytest.mark.contract
@pytest.mark.needs("snapshots")
def test_a_fork_has_variables_files_inputs_and_processes_and_then_its_own_life(
    make_sandbox, eventually, tmp_path
):
    events = []
    parent = make_sandbox(inputs={"a/b": b"in"}, outputs=tmp_path, audit=events.append)
    parent.run_code("x = [1]; held = open('/inputs/a/b'); open('/outputs/old', 'w').close()")
    parent.run_code("y=2", language="bash")
    ticker = parent.spawn(TICKER)
    assert ticker.stdout.readline() == b"1\n"
    with parent.fork() as child:
        assert (child.id != parent.id, child.backend) == (True, parent.backend)
        result = child.run_code("x.append(2); open('/outputs/new', 'w').close(); x, held.read()")
        assert result.value == "([1, 2], 'in')"
        assert [file.host_path for file in result.files] == [tmp_path / "new"]
        assert child.run_code("echo $y", language="bash").stdout == "2\n"
        assert parent.run_code("import os; x, os.listdir('/outputs')").value == "([1], ['old'])"

        # The source keeps its streams, with no line lost.
        assert [int(ticker.stdout.readline()) for _ in range(20)] == list(range(2, 22))
        parent.close()
        ticks = child.files.read("ticks")
        eventually(lambda: child.files.read("ticks") != ticks)
        assert abs(float(child.run_code("import time; time.time()").value) - time.time()) < 2
        child._session.running_guest.machine.process.kill()
        eventually(lambda: child._session.state is State.LOST)
        assert child.exec("cat /inputs/a/b").stdout == "in"
    assert [e["forked_from"] for e in events if "forked_from" in e] == [parent.id]


@pytest.mark.needs("snapshots")
@pytest.mark.contract
async def test_forks_with_no_call_between_share_a_snapshot_but_not_their_randomness(
    sandbox, taken, eventually
):
    await sandbox.arun_code(DRAW)
    await sandbox.apause()
    twins = await asyncio.gather(sandbox.afork(), sandbox.afork())
    assert sandbox._session.state is State.PAUSED
    draws = [eval((await each.arun_code(DRAW)).value) for each in (sandbox, *twins)]
    assert len(taken) == 1
    assert [len(set(kind)) for kind in zip(*draws, strict=True)] == [3, 3, 3]

    await twins[0].arun_code("random.seed(7)")
    async with await twins[0].afork() as grandchild:
        assert (await grandchild.arun_code("random.random()")).value == "0.32383276483316237"
    for each in (sandbox, *twins):
        await each.aclose()
    eventually(lambda: not any(map(os.path.exists, taken)))


@pytest.mark.slow
@pytest.mark.only_on("gvisor")
def test_a_fork_has_what_a_background_process_was_seen_to_do_since_the_last(make_sandbox):
    sandbox = make_sandbox(max_output_bytes=100_000)
    process = sandbox.spawn("head -c 4M /dev/zero; touch done")  # it waits for a reader
    sandbox.fork().close()
    while process.stdout.read():
        pass
    with sandbox.fork() as later:
        assert later.files.list() == ["done"]


@pytest.mark.needs("snapshots")
def test_a_fork_waits_for_running_calls_and_later_ones_wait_for_it(sandbox, taken):
    sandbox.exec("mkfifo gate")
    with ThreadPoolExecutor() as threads:
        started = threading.Event()
        running = threads.submit(
            sandbox.exec, "echo; cat gate >done", on_output=lambda _: started.set()
        )
        started.wait()
        forking = threads.submit(sandbox.fork)
        assert sandbox.exec("true").ok and not taken
        sandbox.exec("echo yes >gate")
        while not forking.done():
            assert sandbox.files.list()
        with forking.result() as child:
            assert running.result().ok
            assert child.files.read("done") == b"yes\n"


@pytest.mark.only_on("gvisor")
@pytest.mark.slow
def test_numpys_generator_differs_in_a_fork_unless_the_code_seeded_it(notebook):
    def draws():
        with notebook.fork() as child:
            return {each.run_code("np.random.rand()").value for each in (notebook, child)}

    notebook.run_code("import numpy as np")
    assert len(draws()) == 2
    notebook.run_code("np.random.seed(0)")
    assert draws() == {"0.5488135039273248"}


@pytest.mark.needs("snapshots")
def test_a_disk_with_no_room_for_a_snapshot_leaves_the_sandbox_whole(sandbox, monkeypatch):
    sandbox.run_code("x = 1")
    monkeypatch.setattr(snapshots, "_BYTES_BESIDES_MEMORY", 1 << 60)
    with pytest.raises(OSError, match="Free some space"):
        sandbox.fork()
    assert sandbox.run_code("x").value == "1"


@pytest.mark.only_on("firecracker")
def test_the_vm_is_never_resumed_by_the_api_without_a_snapshot(sandbox, monkeypatch):
    from agent_sandbox._backends.firecracker.api import Api

    sandbox.run_code("1")
    calls, call = [], Api.call
    monkeypatch.setattr(
        Api, "call", lambda *a, **body: calls.append(body.get("state") or a[2]) or call(*a, **body)
    )
    sandbox.pause()
    sandbox.resume()
    sandbox.fork().close()
    assert calls == ["Paused", "/snapshot/create", "Resumed", "/snapshot/load"]
