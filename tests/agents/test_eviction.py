"""A full pool closes a conversation only if it really cannot be suspended."""

import asyncio
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from agent_sandbox import Pool, SandboxError, scope
from agent_sandbox._agents.call_context import CallContext
from agent_sandbox._agents.runs import APPLICATION
from agent_sandbox._bridge import run
from agent_sandbox._sandbox.session import Session

COUNT = "n = globals().get('n', 0) + 1; n"


@pytest.fixture
def pool():
    with Pool(warm=0, max_live=1) as pool:
        yield pool


@pytest.fixture
def turn(tool, key):
    """Runs one turn of a user's conversation, which counts its turns."""

    def turn(user):
        with scope(f"{key}-{user}"):
            return tool(COUNT)

    return turn


def replace_the_next_suspension(monkeypatch, replacement):
    real = Session.suspend

    async def suspend(session):
        monkeypatch.setattr(Session, "suspend", real)
        return replacement(session)

    monkeypatch.setattr(Session, "suspend", suspend)


def fail(session):
    raise SandboxError("the snapshot failed")


def fail_during_a_use(session):
    with session.activity:
        fail(session)


@pytest.mark.parametrize("outcome", [lambda _: None, fail_during_a_use], ids=["gives up", "raced"])
def test_an_interrupted_suspension_is_tried_again(turn, monkeypatch, outcome):
    turn("ann")
    replace_the_next_suspension(monkeypatch, outcome)
    turn("bob")
    result = turn("ann")
    assert (result.value, result.state_lost) == ("2", False)


@pytest.mark.slow
def test_one_that_cannot_be_suspended_is_closed_and_says_so(turn, monkeypatch):
    turn("ann")
    replace_the_next_suspension(monkeypatch, fail)
    turn("bob")
    result = turn("ann")
    assert (result.value, result.state_lost) == ("1", True)
    assert "the pool was full" in result.render()


@pytest.mark.slow
def test_one_whose_call_ended_before_resuming_it_stays_on_disk(turn, tool, key):
    turn("ann")
    turn("bob")
    with scope(f"{key}-ann"):
        run(CallContext(tool.config, APPLICATION).perform(lambda _: asyncio.sleep(0)))
    turn("bob")
    assert turn("ann").value == "2"


@pytest.mark.slow
def test_one_whose_call_was_cancelled_while_it_resumed_is_kept(turn, tool, key):
    async def abandon_a_resume(session):
        resuming = asyncio.create_task(session.guest())
        await asyncio.sleep(0)
        resuming.cancel()

    turn("ann")
    turn("bob")
    with scope(f"{key}-ann"):
        run(CallContext(tool.config, APPLICATION).perform(abandon_a_resume))
    turn("bob")
    assert turn("ann").value == "2"


@pytest.mark.slow
def test_six_conversations_in_a_pool_of_four_lose_nothing(make_tool, key):
    def converse(user):
        pauses = random.Random(user)
        values = []
        for _ in range(55):
            with scope(f"{key}-{user}"):
                values.append(tool(COUNT).value)
            # The pauses spread the evictions over every phase of an idle guest's housekeeping.
            time.sleep(pauses.random() * 0.2)
        return values

    with Pool(warm=0, max_live=4) as pool, ThreadPoolExecutor(6) as threads:
        tool = make_tool(pool=pool)
        counts = list(threads.map(converse, range(6)))
    assert counts == [[str(number) for number in range(1, 56)]] * 6
