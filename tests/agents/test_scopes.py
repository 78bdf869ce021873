import asyncio
import contextvars

import pytest

from agent_sandbox import InvalidArgumentError, Policy, scope

LOOK = "globals().get('x')"
INPUTS = (
    "import pathlib; {p.name: p.read_text() for p in sorted(pathlib.Path('/inputs').iterdir())}"
)


def test_a_scope_without_a_key_keeps_state_inside_and_closes_on_exit(tool, pool):
    with scope() as outer:
        tool("x = 1")
        with scope() as inner:
            assert tool(LOOK).value is None
        assert pool.stats().live == 1
        assert tool(LOOK).value == "1"
    assert pool.stats().live == 0
    assert (len(outer.results), len(inner.results)) == (3, 1)


def test_a_call_with_no_agent_and_no_scope_gets_a_sandbox_for_itself(tool, pool):
    assert tool("x = 1; print('-' * 100_000)").output_path is None
    assert tool(LOOK).value is None
    assert pool.stats().live == 0


@pytest.mark.slow
def test_per_call_shares_nothing_and_per_scope_shares_on_purpose(make_tool, agent):
    each = make_tool(per="call")
    shared = make_tool(per="scope")
    caller = agent("a")
    with scope():
        each("x = 1", caller)
        assert each(LOOK, caller).value is None
        shared("x = 2", caller)
        result = shared(LOOK, agent("b", nested=True))
        assert (result.value, result.scope) == ("2", ("b",))
    assert shared("x = 3").sandbox_id != shared(LOOK).sandbox_id


def test_a_later_turn_keeps_policy_and_inputs_and_adds_more_without_losing_state(
    backend, make_tool, agent, key, tmp_path
):
    upload = tmp_path / "a.txt"
    upload.write_text("old")
    with scope(key, inputs=[upload], policy=Policy(max_output_bytes=1000)):
        make_tool()("x = 1", agent())
    with scope(key, inputs={"b.txt": b"new"}, outputs=tmp_path / "second"):
        caller = agent()
        assert make_tool()(INPUTS, caller).value == "{'a.txt': 'old', 'b.txt': 'new'}"
        result = make_tool()("open('/outputs/o', 'w').close(); print('-' * 2000, x)", caller)
        assert result.stdout.endswith(" 1\n") and result.dropped_bytes and not result.state_lost
        assert result.files[0].host_path == tmp_path / "second" / "o"
        assert not make_tool()("open('/inputs/b.txt', 'w')", caller).ok
    upload.write_text("changed")
    with scope(key, inputs=[upload]):
        assert make_tool()(INPUTS, agent()).value == "{'a.txt': 'changed', 'b.txt': 'new'}"


def test_an_input_that_is_added_later_is_still_filtered(make_tool, agent, key):
    tool = make_tool(policy=Policy(memory_mb=256, visible_inputs=["*.csv"]))
    for inputs in ({"a.csv": b""}, {"b.csv": b"", "secret": b""}):
        with scope(key, inputs=inputs):
            seen = tool(INPUTS, agent()).value
    assert seen == "{'a.csv': '', 'b.csv': ''}"


def test_a_narrower_policy_never_reaches_the_older_sandbox(tool, agent, key, pool, tmp_path):
    upload = tmp_path / "gone"
    upload.touch()
    with scope(key, inputs={"a": b"", "b": b"", "gone": upload}):
        tool("x = 1", agent())
    upload.unlink()
    with scope(key, policy=Policy(visible_inputs=["a", "gone"])):
        reply = tool.reply({"code": f"print({LOOK})\n{INPUTS}"}, agent())
    assert reply.result.text == "None\n{'a': ''}"
    assert reply.result.state_lost and "its policy was changed" in reply.text
    assert pool.stats().live == 1


def test_a_tool_with_another_policy_has_another_sandbox_and_says_so(make_tool, agent, key):
    with scope(key):
        make_tool()("x = 1", agent())
    with scope(key):
        result = make_tool(policy=Policy(memory_mb=256, timeout=50))(LOOK, agent())
    assert result.value is None and result.state_lost


def test_one_key_under_two_users_names_two_conversations(tool, agent):
    with scope("ann"), scope("research"):
        assert tool("x = 1", agent()).scope == ("ann", "research", "agent")
    with scope("bob"), scope("research"):
        assert tool(LOOK, agent()).value is None
    with scope("ann"), scope("ann"), scope("research"):
        assert tool(LOOK, agent()).value == "1"


def test_closing_a_key_ends_the_conversation_and_forgets_its_inputs(tool, agent, key, pool):
    with scope(key, inputs={"a": b""}):
        tool("x = 1", agent())
    scope(key).close()
    assert pool.stats().live == 0
    with scope(key):
        result = tool(f"print({LOOK})\n{INPUTS}", agent())
    assert result.text == "None\n{}" and not result.state_lost


def test_a_call_that_outlives_its_scope_keeps_the_policy_and_leaves_nothing(tool, pool):
    with scope(policy=Policy(timeout=0.2)):
        late = contextvars.copy_context()
    assert late.run(tool, "while True: pass").status == "timeout"
    assert pool.stats().live == 0


async def test_leaving_a_scope_ends_a_call_that_still_runs(tool, pool):
    async with scope():
        await tool.acall("1")
        running = asyncio.create_task(tool.acall("while True: pass"))
        await asyncio.sleep(0)
    assert not (await running).ok
    assert (await pool.astats()).live == 0


async def test_one_scope_object_entered_by_two_tasks_is_two_scopes(tool):
    async def user(name):
        async with shared:
            await tool.acall(f"x = {name!r}")
            await both.wait()
            return (await tool.acall(LOOK)).value

    shared = scope()
    both = asyncio.Barrier(2)
    assert await asyncio.gather(user("a"), user("b")) == ["'a'", "'b'"]


def test_a_scope_lists_only_its_latest_results(tool):
    with scope() as turn:
        for number in range(105):
            tool(str(number))
    assert [result.value for result in turn.results] == [str(n) for n in range(5, 105)]


@pytest.mark.parametrize("arguments", [{"key": ""}, {"key": 42}, {"policy": {}}, {"inputs": "a"}])
def test_a_mistake_is_named_at_once(arguments):
    with pytest.raises(InvalidArgumentError):
        scope(**arguments)
