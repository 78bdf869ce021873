"""`inherit=True`: a sub-agent starts from a live copy of its parent's sandbox."""

from dataclasses import replace

import pytest

from agent_sandbox import InvalidArgumentError, Policy, Pool, scope
from agent_sandbox._agents.runs import Caller, Run

pytestmark = pytest.mark.slow


def child_of(parent, name="child"):
    run = Run("tests", nested=True)
    return Caller(run, (*parent.path, name), run_ids=(*(parent.run_ids or [parent.run.id]), run.id))


@pytest.mark.contract
@pytest.mark.needs("snapshots")
def test_children_start_as_copies_and_only_their_outputs_go_back(
    make_tool, agent, backend, tmp_path
):
    tool = make_tool(inherit=True, outputs=tmp_path, inputs={"a": b"!"})
    parent = agent()
    tool("x = [1]; open('file', 'w').write('p'); open('/outputs/own', 'w').write('p')", parent)
    for name in ("first", "second"):
        code = f"x.append(2); open('/outputs/r.txt', 'w').write('{name}'); open('file', 'a').write('c')"
        result = tool(f"{code}\nx, open('file').read(), open('/inputs/a').read()", child_of(parent))
        assert (result.value, result.state_lost) == ("([1, 2], 'pc', '!')", False)
        assert [file.path for file in result.files] == ["/outputs/r.txt"]
    result = tool(
        "x, [open(n).read() for n in ('file', '/outputs/r.txt', '/outputs/r-1.txt')]", parent
    )
    assert result.value == "([1], ['p', 'first', 'second'])"
    assert "/outputs/r-1.txt" in result.render()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["own", "r-1.txt", "r.txt"]


def test_a_child_keeps_its_own_state_and_passes_it_on(make_tool, agent):
    tool = make_tool(inherit=True, setup="runs = globals().get('runs', 0) + 1")
    parent = agent()
    child = child_of(parent)
    tool("x = 1", parent)
    tool("x += 1", child)
    tool("x = 10", parent)
    assert tool("x, runs", child).value == "(2, 1)"
    assert tool("x", child_of(child)).value == "2"
    assert tool("x", child_of(child_of(parent, "idle"))).value == "10"


def test_an_agent_that_is_handed_off_to_starts_as_a_copy(make_tool, agent):
    tool = make_tool(inherit=True)
    first = agent("first")
    tool("x = 1", first)
    assert tool("x += 1; x", replace(first, path=("second",))).text == "2"
    assert tool("x", first).text == "1"


def test_the_parents_state_may_be_from_an_earlier_turn_on_another_worker(
    make_tool, agent, key, tmp_path
):
    with Pool(warm=0) as earlier, scope(key):
        make_tool(store=tmp_path, pool=earlier)("x = 1", agent())
    with scope(key):
        assert make_tool(store=tmp_path, inherit=True)("x", child_of(agent())).value == "1"


@pytest.mark.parametrize(
    ("inner", "words"),
    [
        ({"policy": Policy(visible_inputs=["public"])}, "hides an input"),
        ({"policy": Policy(max_processes=9)}, "limits"),
        ({"policy": Policy(min_isolation="microvm")}, "min_isolation"),
        ({"key": "another user"}, "another key"),
    ],
)
def test_it_is_refused_where_the_child_may_have_less(make_tool, agent, inner, words):
    tool = make_tool(inherit=True, inputs={"public": b"", "salaries": b""})
    parent = agent()
    with scope():
        tool("x = open('/inputs/salaries').read()", parent)
        with scope(**inner), pytest.raises(InvalidArgumentError, match=words) as raised:
            tool("x", child_of(parent))
    assert "salaries" not in str(raised.value)


def test_a_child_that_a_host_tool_starts_is_told_that_it_is_no_copy(make_tool, agent):
    def delegate():
        return tool("'x' in globals()", child_of(parent)).render()

    tool = make_tool(inherit=True, tools=[delegate])
    parent = agent()
    said = tool("x = 1; print(delegate())", parent).stdout
    assert "False" in said
    assert "not a copy" in said
