"""The application reaches its agent's sandbox, gives it things, and lends it its own."""

import gc

import pytest

from agent_sandbox import (
    InvalidArgumentError,
    Policy,
    Pool,
    Sandbox,
    Secret,
    acurrent_sandbox,
    current_sandbox,
    scope,
)
from agent_sandbox._agents.call_context import CallContext
from agent_sandbox._agents.current import Locator
from agent_sandbox._agents.runs import APPLICATION

pytestmark = pytest.mark.slow


def located(tool, caller=APPLICATION):
    tool._locator = Locator(lambda: CallContext(tool.config, caller))
    return tool


def test_the_current_sandbox_is_the_callers_own_and_the_pool_keeps_it(tool, agent):
    top, child = agent(), agent("child", nested=True)
    current_sandbox(located(tool, top)).files.write("given", "yes")
    gc.collect()
    assert tool("open('given').read()", top).value == "'yes'"
    assert current_sandbox(located(tool, child)).files.list() == []
    current_sandbox(located(tool, top)).close()
    assert "the application closed it" in tool("1", top).render()


async def test_it_is_refused_where_no_call_could_reach_it_again(tool):
    with pytest.raises(InvalidArgumentError, match="temporary"):
        await acurrent_sandbox(located(tool))
    with pytest.raises(InvalidArgumentError, match="not str"):
        current_sandbox("run_code")


def test_a_host_tool_hands_over_a_file_in_mid_call(make_tool, key, tmp_path):
    def fetch():
        current_sandbox(tool).files.write("report", "text")

    def again():
        return tool("1")

    tool = located(make_tool(tools=[fetch, again], store=tmp_path))
    with scope(key):
        assert tool("fetch(); open('report').read()").value == "'text'"
        assert "interpreter that called it" in tool("again()").error.message


def test_a_scope_shows_its_top_agents_sandbox(tool, agent):
    with scope() as turn:
        assert turn.sandbox is None
        tool("x = 1", agent())
        tool("x = 2", agent("child", nested=True))
        assert turn.sandbox is turn.sandbox
        with turn.sandbox.fork() as copy:
            assert copy.run_code("x").value == "1"
        with pytest.raises(InvalidArgumentError, match="follows its conversation"):
            turn.sandbox.restore(turn.sandbox.checkpoint())


def test_what_the_application_writes_reaches_the_next_worker(make_tool, key, tmp_path):
    with Pool(warm=0) as first, scope(key) as turn:
        make_tool(store=tmp_path, pool=first)("x = 1")
        turn.sandbox.files.write("late", "yes")
    with scope(key):
        result = make_tool(store=tmp_path)("x, open('late').read()")
    assert (result.value, result.state_lost) == ("(1, 'yes')", False)


def test_scopes_add_variables_setup_tools_and_listeners(make_tool, key):
    def who():
        return "tool"

    def whose(name):
        def who():
            return name

        return who

    chunks, own_chunks = [], []
    tool = make_tool(
        env={"A": "1", "B": "1"}, setup="order = ['tool']", tools=[who], on_output=own_chunks.append
    )
    code = "import os; print(os.environ['A'], os.environ['B'], order, who())"
    with scope(key, env={"B": "2"}, setup="order.append('scope')", tools=[whose("ann")]):
        assert tool(code).stdout == "1 2 ['tool', 'scope'] ann\n"
        tool.reply({"code": "true", "language": "bash"})
    with scope(key, env={"B": "3"}, on_output=chunks.append):
        result = tool(code)
        assert tool.reply({"code": "echo $B", "language": "bash"}).text.strip() == "3"
    assert (result.stdout, result.state_lost) == ("1 3 ['tool', 'scope'] tool\n", False)
    assert "".join(chunks) == result.stdout + "3\n"
    assert "".join(own_chunks).count("\n") == 3


def test_a_tool_of_an_earlier_turn_is_gone_though_the_code_kept_it(tool, key):
    def private():
        return 1

    with scope(key, tools=[private]):
        tool("kept = private")
    with scope(key):
        assert tool("private()").error.name == "NameError"
        assert tool("kept()").error.name == "ToolError"


def test_a_scopes_variable_cannot_be_a_secret_of_the_tools(make_tool):
    secrets = {"KEY": Secret("0123456789abcdef", hosts=["example.com"])}
    tool = make_tool(policy=Policy(memory_mb=256, secrets=secrets))
    with (
        scope(env={"PLAIN": "0123456789abcdef"}),
        pytest.raises(InvalidArgumentError, match="PLAIN"),
    ):
        tool("1")


@pytest.mark.parametrize("given_to", ["tool", "scope"])
def test_the_top_agent_uses_the_applications_sandbox_and_never_closes_it(
    make_tool, make_sandbox, agent, given_to
):
    def add(a: int):
        return a + 1

    own = make_sandbox(tools=[add])
    own.run_code("x = 1")
    tool = make_tool(sandbox=own) if given_to == "tool" else make_tool()
    top = agent()
    with scope(sandbox=own if given_to == "scope" else None, inputs={"a": b"!"}) as turn:
        assert tool("x = add(x); open('/inputs/a').read()", top).value == "'!'"
        assert tool("x", agent("child", nested=True)).error.name == "NameError"
        assert turn.sandbox is own is current_sandbox(located(tool, top))
    top.run.end()
    assert own.run_code("x").value == "2"


@pytest.mark.parametrize(
    "narrower",
    [
        {"network": []},
        {"visible_inputs": ["b"]},
        {"min_isolation": "microvm"},
        {"max_processes": 9},
    ],
)
def test_a_limit_that_its_sandbox_lacks_is_refused(make_tool, options, narrower):
    policy = Policy(memory_mb=256, network=["example.com"])
    with Sandbox(policy, image=options["image"], backend="gvisor", inputs={"a": b""}) as own:
        tool = make_tool(sandbox=own, policy=None)
        with scope(policy=Policy(timeout=1, allow_tools=[])):
            assert tool("import time; time.sleep(50)").status == "timeout"
        with (
            scope(policy=Policy(**narrower)),
            pytest.raises(InvalidArgumentError, match=next(iter(narrower))),
        ):
            tool("1")
