import errno
import shutil
import threading
import time

import pytest

from agent_sandbox import FileError, Image, Policy, Pool, PoolStats, scope
from agent_sandbox._backends.base import MachineFailed
from agent_sandbox._backends.gvisor.backend import GVisorMachine
from agent_sandbox._sandbox.states import State

pytestmark = pytest.mark.guest

SMALL = {"policy": Policy(memory_mb=256), "image": Image.minimal(), "backend": "gvisor"}
ON_DISK = PoolStats(warm=0, live=0, suspended=1)


@pytest.fixture
def pool():
    with Pool(warm=0, suspend_after=0.3) as pool:
        yield pool


@pytest.mark.needs("snapshots")
def test_an_idle_conversation_goes_to_disk_and_its_next_call_brings_it_back(
    backend, make_tool, pool, agent, key, eventually, running_guests
):
    before = set(running_guests())
    events = []
    tool = make_tool(audit=events.append)
    with scope(key, inputs={"a": b"in"}):
        first = agent()
        tool("import random; random.seed(7); x = open('/inputs/a')", first)
        first.run.end()
    eventually(lambda: pool.stats() == ON_DISK and set(running_guests()) <= before, 200)
    with scope(key, inputs={"b": b"new"}) as conversation:
        result = tool("x.read(), open('/inputs/b').read(), random.random()", agent())
    assert (result.value, result.state_lost) == ("('in', 'new', 0.32383276483316237)", False)
    conversation.close()
    assert pool.stats() == PoolStats(warm=0, live=0, suspended=0)
    life = [e["event"] for e in events if e["event"] in ("start", "suspend", "wake", "end")]
    assert life[:3] + life[-1:] == ["start", "suspend", "wake", "end"]
    assert (life.count("start"), life.count("end")) == (1, 1)


@pytest.mark.slow
def test_one_with_an_open_process_or_forward_is_not_idle(pool, eventually):
    serving, forwarding, idle = (pool.acquire(**SMALL) for _ in range(3))
    process = serving.spawn("cat")
    forwarding.forward(8000)
    for sandbox in (serving, forwarding, idle):
        sandbox.run_code("x = 1")
    eventually(lambda: idle._session.state is State.SUSPENDED)
    assert pool.stats() == PoolStats(warm=0, live=2, suspended=1)
    process.stdin.close()
    eventually(lambda: pool.stats().suspended == 2)
    assert serving.run_code("x").value == "1"


@pytest.mark.slow
def test_calls_that_race_with_suspension_lose_nothing():
    with Pool(warm=0, suspend_after=0.01) as pool, pool.acquire(**SMALL) as sandbox:
        sandbox.run_code("n = 0")
        for number in range(1, 16):
            time.sleep(0.003 * number**2)
            assert sandbox.run_code("n += 1; n").value == str(number)


@pytest.mark.parametrize("kind", ["call", "transfer"])
def test_one_that_waits_for_its_audit_is_not_idle(pool, eventually, kind):
    is_slow = threading.Event()

    def audit(event):
        if event["event"] == kind and is_slow.is_set():
            is_slow.clear()
            # The other sandbox goes idle later than this one, and so is suspended later.
            other.run_code("1")
            eventually(lambda: other._session.state is State.SUSPENDED)

    other = pool.acquire(**SMALL)
    sandbox = pool.acquire(**SMALL, audit=audit)
    sandbox.run_code("x = 1")
    is_slow.set()
    sandbox.files.write("a", "kept")
    assert sandbox.run_code("x, open('a').read()").value == "(1, 'kept')"


@pytest.mark.slow
def test_past_the_quota_a_sandbox_stays_in_memory(monkeypatch, eventually, caplog):
    monkeypatch.setenv("AGENT_SANDBOX_SUSPEND_GB", "0.25001")
    with Pool(warm=0, suspend_after=0.1) as pool:
        both = [pool.acquire(**SMALL) for _ in range(2)]
        eventually(lambda: "AGENT_SANDBOX_SUSPEND_GB" in caplog.text)
        assert pool.stats() == PoolStats(warm=0, live=1, suspended=1)
        assert all(sandbox.run_code("1").ok for sandbox in both)


@pytest.mark.slow
def test_closing_or_expiring_removes_it_from_the_disk(make_tool, key, eventually):
    with Pool(warm=0, suspend_after=0.1, idle_timeout=8) as pool, scope(key):
        tool = make_tool(pool=pool)
        tool("x = 1")
        eventually(lambda: pool.stats() == ON_DISK)
        (lease,) = pool._leases._all
        eventually(lambda: not lease.suspension)
        folder = lease.session.lifecycle._restore_from.folder
        eventually(lambda: not folder.exists())
        assert tool("1").state_lost


def test_one_that_cannot_come_back_is_replaced_and_says_so(pool, eventually):
    sandbox = pool.acquire(**SMALL)
    sandbox.run_code("x = 1")
    eventually(lambda: pool.stats() == ON_DISK and not next(iter(pool._leases._all)).suspension)
    shutil.rmtree(sandbox._session.lifecycle._restore_from.folder)
    result = sandbox.run_code("1")
    assert (result.ok, result.state_lost) == (True, True)
    assert "brought back" in result.render()


@pytest.fixture
def suspended(pool, eventually):
    sandbox = pool.acquire(**SMALL)
    sandbox.run_code("x = 1")
    eventually(lambda: pool.stats() == ON_DISK)
    return sandbox


def fail_the_next_start(monkeypatch, error):
    real = GVisorMachine.start

    def start(*_):
        monkeypatch.setattr(GVisorMachine, "start", real)
        raise error

    monkeypatch.setattr(GVisorMachine, "start", start)


def test_one_failed_restore_loses_nothing(suspended, monkeypatch):
    fail_the_next_start(monkeypatch, MachineFailed("it was killed"))
    result = suspended.run_code("x")
    assert (result.value, result.state_lost) == ("1", False)


@pytest.mark.parametrize("code", [errno.EMFILE, errno.ENOSPC])
def test_while_the_host_is_short_of_something_it_stays_on_disk(suspended, monkeypatch, code):
    fail_the_next_start(monkeypatch, OSError(code, "too little"))
    with pytest.raises(FileError, match=r"(too little|Too many open files).*is kept"):
        suspended.run_code("x")
    result = suspended.run_code("x")
    assert (result.value, result.state_lost) == ("1", False)


@pytest.mark.slow
def test_its_lifetime_runs_on_while_it_is_on_disk(pool, eventually):
    sandbox = pool.acquire(**SMALL | {"policy": Policy(memory_mb=256, max_lifetime=300)})
    eventually(lambda: pool.stats() == ON_DISK)
    sandbox._session.lifecycle._expires_at -= 300
    assert "max_lifetime" in sandbox.run_code("1").render()


@pytest.mark.slow
def test_at_max_live_an_idle_one_is_evicted_and_keeps_its_state(make_tool, agent):
    with Pool(warm=0, max_live=1) as pool:
        tool = make_tool(pool=pool)
        for code in ("x = {}", "assert x == {}"):
            for number in range(2):
                with scope(f"evicted-{number}"):
                    assert tool(code.format(number)).ok
                assert pool.stats().live == 1
        assert pool.stats().suspended == 1
