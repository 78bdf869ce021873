"""A secret's value may change between turns. Tools that are used side by side never share."""

import pytest

from agent_sandbox import Policy, Pool, Secret, scope
from agent_sandbox._agents.scope import scope_group
from agent_sandbox._bridge import run
from agent_sandbox._pool.leases import close_group

GET = "globals().get('x')"


def policy_with(value, host="example.com"):
    return Policy(memory_mb=256, secrets={"KEY": Secret(value, [host])})


@pytest.fixture
def tool_with(make_tool):
    with Pool(warm=0) as pool:
        yield lambda value, **more: make_tool(policy=policy_with(value), pool=pool, **more)


def outcome(result):
    return result.value, result.state_lost


def test_a_tool_that_is_made_again_keeps_the_sandbox(tool_with, agent, key):
    for turn, value in enumerate(["one", "two", "one", "three"], 1):
        with scope(key):
            result = tool_with(value)("x = globals().get('x', 0) + 1; x", agent())
        assert outcome(result) == (str(turn), False)


def test_a_scope_keeps_the_sandbox_unless_more_than_the_value_changes(tool, key):
    with scope(key, policy=policy_with("one")):
        tool("x = 1")
    with scope(key, policy=policy_with("two")):
        assert outcome(tool(GET)) == ("1", False)
    with scope(key, policy=policy_with("two", "example.org")):
        assert outcome(tool(GET)) == (None, True)


def test_tools_that_existed_together_never_share(tool_with, agent, key):
    one, two = tool_with("one"), tool_with("two")
    with scope(key):
        one("x = 1", agent())
    with scope(key):
        caller = agent()
        assert outcome(two(GET, caller)) == (None, True)
        assert one(GET, caller).value == "1"


def test_tools_in_one_turn_never_share(tool_with, key):
    with scope(key):
        tool_with("one")("x = 1")
        assert tool_with("two")(GET).value is None


@pytest.mark.parametrize(("name", "agent_name"), [("other", "agent"), ("run_code", "other")])
def test_another_tool_or_agent_takes_nothing_over(tool_with, agent, key, name, agent_name):
    with scope(key):
        tool_with("one", per="scope")("x = 1", agent())
    with scope(key):
        assert tool_with("two", per="scope", name=name)(GET, agent(agent_name)).value is None
        assert tool_with("one", per="scope")(GET, agent()).value == "1"


def test_a_replaced_tool_that_is_called_again_is_told(tool_with, key):
    old = tool_with("one")
    with scope(key):
        old("x = 1")
    new = tool_with("two")
    with scope(key):
        assert new(GET).value == "1"
    with scope(key):
        assert outcome(old(GET)) == (None, True)
        assert new(GET).value == "1"


def test_a_loss_is_reported_to_the_tool_with_the_new_value(tool_with, agent, key):
    with scope(key) as conversation:
        tool_with("one")("x = 1", agent())
    run(close_group(scope_group(conversation._path()), "it was idle"))
    with scope(key):
        assert outcome(tool_with("two")(GET, agent())) == (None, True)
