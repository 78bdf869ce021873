import asyncio
import os
import signal

import pytest

from agent_sandbox import (
    Image,
    InvalidArgumentError,
    Policy,
    Pool,
    PoolStats,
    SandboxClosedError,
    SandboxTimeoutError,
    default_pool,
    scope,
)
from agent_sandbox._pool import leases, memory

SMALL = {"policy": Policy(memory_mb=256), "image": Image.minimal(), "backend": "gvisor"}
LOOK = "globals().get('x')"


def test_warm_guests_are_claimed_once_replaced_and_closed(small, running_guests, eventually):
    before = set(running_guests())
    with Pool(warm=2) as pool:
        pool.prewarm(**small)
        assert pool.stats() == PoolStats(warm=2, live=0)
        with pool.acquire(**small, env={"WHO": "first"}) as sandbox:
            assert sandbox.exec("touch mark; echo $WHO").stdout == "first\n"
            eventually(lambda: pool.stats() == PoolStats(warm=2, live=1))
        kept = pool.acquire(**small)
        assert kept.exec("ls; echo $WHO").stdout == "\n"
    assert set(running_guests()) <= before
    for use in (lambda: pool.acquire(**small), lambda: kept.run_code("1")):
        with pytest.raises(SandboxClosedError):
            use()


def test_every_policy_of_one_shape_takes_the_same_warm_guests(running_guests):
    other = Policy(
        memory_mb=256,
        network=["example.com"],
        allow_programs=["ls"],
        min_isolation="userspace-kernel",
    )
    before = set(running_guests())
    with Pool(warm=1) as pool:
        pool.prewarm(**SMALL)
        (warm,) = set(running_guests()) - before
        sandbox = pool.acquire(**SMALL | {"policy": other})
        assert sandbox.exec("cat").exit_code == 127
        sandbox.close()
        assert warm not in running_guests()


@pytest.mark.guest
async def test_a_burst_past_the_pool_falls_back_to_restores():
    async with Pool(warm=1) as pool:
        await pool.aprewarm(**SMALL)
        burst = await asyncio.gather(*(pool.aacquire(**SMALL) for _ in range(3)))
        draws = {(await each.arun_code("import random; random.random()")).value for each in burst}
        assert len(draws) == 3


@pytest.mark.guest
async def test_at_max_live_a_caller_waits_with_a_deadline():
    async with Pool(warm=0, max_live=1) as pool:
        first = await pool.aacquire(**SMALL)
        with pytest.raises(SandboxTimeoutError, match="max_live"):
            await pool.aacquire(**SMALL, timeout=0.05)
        gives_up, waits = (asyncio.create_task(pool.aacquire(**SMALL)) for _ in range(2))
        await asyncio.sleep(0)
        gives_up.cancel()
        await first.aclose()
        assert (await (await waits).arun_code("1")).ok


def test_a_tool_that_finds_the_pool_full_tells_the_model(make_tool, monkeypatch):
    monkeypatch.setattr(leases, "WAIT_SECONDS", 0.05)
    with Pool(warm=0, max_live=1) as pool, pool.acquire(**SMALL):
        reply = make_tool(pool=pool).reply({"code": "1"})
    assert reply.failed and "No sandbox is free" in reply.text


@pytest.mark.slow
def test_a_conversation_between_turns_is_evicted_before_an_agent_in_mid_run(make_tool, agent, key):
    with Pool(warm=0, max_live=2, suspend_after=None) as pool:
        tool = make_tool(pool=pool)
        working = agent()
        tool("x = 1", working)
        with scope(key):
            finished = agent()
            tool("x = 2", finished)
            finished.run.end()
        tool("1")
        assert tool(LOOK, working).value == "1"
        with scope(key):
            assert tool(LOOK, agent()).state_lost


async def test_more_agents_than_capacity_take_turns_and_keep_their_state(make_tool, agent):
    async def work(number):
        caller = agent()
        await tool.acall(f"x = {number}", caller)
        result = await tool.acall(LOOK, caller)
        assert (await pool.astats()).live <= 2
        caller.run.end()
        return result.value

    async with Pool(warm=0, max_live=2) as pool:
        tool = make_tool(pool=pool)
        assert await asyncio.gather(*map(work, range(5))) == list("01234")


@pytest.mark.guest
def test_without_max_live_the_hosts_memory_is_the_bound(pool, monkeypatch):
    assert memory.is_available(1, 0) and not memory.is_available(1 << 40, 0)
    monkeypatch.setattr(memory, "_available_bytes", lambda: [100 << 20])
    with pool.acquire(**SMALL), pytest.raises(SandboxTimeoutError):
        pool.acquire(**SMALL, timeout=0.05)


def test_an_idle_sandbox_expires_and_the_next_result_says_so(
    backend, make_tool, agent, key, eventually
):
    with Pool(warm=0, idle_timeout=0.2) as pool, scope(key, inputs={"a": b"kept"}):
        tool = make_tool(pool=pool)
        caller = agent()
        assert tool("import time; time.sleep(0.4); x = 1", caller).ok
        eventually(lambda: pool.stats().live == 0)
        reply = tool.reply({"code": f"{LOOK}, open('/inputs/a').read()"}, caller)
    assert reply.result.value == "(None, 'kept')"
    assert reply.result.state_lost and "idle for 0.2 s" in reply.text


def test_a_sandbox_that_died_is_replaced_and_the_result_says_so(tool, running_guests):
    before = set(running_guests())
    with scope():
        tool("x = 1")
        (guest,) = set(running_guests()) - before
        os.kill(guest, signal.SIGKILL)
        assert tool(LOOK).state_lost
        assert tool("1").ok


def test_a_forked_child_starts_with_an_empty_pool(tool, pool):
    with scope():
        tool("x = 1")
        child = os.fork()
        if child == 0:
            status = 1
            try:
                status = int(pool.stats().live != 0 or tool(LOOK).value is not None)
                pool.close()
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
        assert tool(LOOK).value == "1"


def test_tools_go_on_working_after_the_default_pool_is_closed(make_tool):
    tool = make_tool(pool=None)
    default_pool().close()
    with default_pool() as pool, scope():
        assert tool("1").ok and pool.stats().live == 1


@pytest.mark.parametrize(
    "arguments", [{"warm": -1}, {"max_live": 0}, {"idle_timeout": 0}, {"suspend_after": -1}]
)
def test_a_mistake_is_named_at_once(arguments):
    with pytest.raises(InvalidArgumentError, match=next(iter(arguments))):
        Pool(**arguments)
