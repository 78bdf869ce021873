"""What a later turn inherits. Nothing that the process drops may widen a policy, or go unsaid."""

import gc
import os

import pytest

from agent_sandbox import DeniedError, Policy, scope
from agent_sandbox._agents import operations, scope_memory
from agent_sandbox._agents.call_context import CallContext
from agent_sandbox._agents.runs import APPLICATION
from agent_sandbox._agents.scope import current_entry
from agent_sandbox._agents.scope_table import ScopeTable
from agent_sandbox._bridge import run

PUBLIC_ONLY = Policy(visible_inputs=["public*"])
FILES = {"public.csv": b"", "salaries.csv": b""}
LIST = "import os; sorted(os.listdir('/inputs'))"


@pytest.fixture
def small_tables(monkeypatch):
    """Each table holds two scopes."""
    monkeypatch.setattr(scope_memory, "_policies", ScopeTable(2))
    monkeypatch.setattr(scope_memory, "_outputs", ScopeTable(2))
    monkeypatch.setattr(scope_memory, "_inputs", ScopeTable(2 << 20, 1 << 19))


def crowd_out(**settings):
    for number in range(5):
        with scope(f"other-{number}", **settings):
            pass
    gc.collect()


def enter(key, **settings):
    with scope(key, **settings):
        return current_entry()


@pytest.mark.parametrize("inner_key", [None, "research"])
def test_other_users_uploads_never_push_out_a_policy(make_tool, key, inner_key):
    tool = make_tool(inputs=FILES)
    with scope(key), scope(inner_key or key, policy=PUBLIC_ONLY):
        pass
    upload = bytes(20 << 20)
    others = [scope(f"{key}-{number}", inputs={"upload": upload}) for number in range(14)]
    for other in others:
        with other:
            pass
    gc.collect()
    with scope(key), scope(inner_key or key):
        assert tool(LIST).value == "['public.csv']"
    for other in others:
        other.close()


def test_a_key_inside_itself_passes_on_both_policies(key):
    with scope(key, policy=PUBLIC_ONLY), scope(key, policy=Policy(timeout=5)):
        pass
    inherited = enter(key).policy
    assert list(inherited.visible_inputs(FILES)) == ["public.csv"]
    assert inherited.policy.timeout == 5


def test_scopes_that_cannot_be_entered_again_push_nothing_out(small_tables, key):
    enter(key, policy=PUBLIC_ONLY)
    for _ in range(5):
        with scope(), scope("researcher", policy=Policy(timeout=5)):
            pass
    gc.collect()
    assert not enter(key).policy_is_lost


def test_a_loss_of_inputs_waits_for_a_call_to_report_it(small_tables, tool, key):
    enter(key, inputs={"first": b""})
    crowd_out(inputs={"upload": b""})
    enter(key, inputs={"second": b""})
    with scope(key):
        assert "earlier turns" in tool("1").notes[0]
    with scope(key):
        assert tool("1").notes == []


def test_a_forked_child_keeps_every_policy(make_tool, key):
    tool = make_tool(inputs=FILES)
    with scope(key, policy=PUBLIC_ONLY):
        pass
    child = os.fork()
    if child == 0:
        status = 1
        try:
            with scope(key):
                status = int(tool(LIST).value != "['public.csv']")
            tool.config.pool.close()
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_where_a_policy_is_lost_calls_are_refused_until_it_is_given_again(
    small_tables, make_tool, pool, caplog
):
    events = []
    tool = make_tool(inputs=FILES, audit=events.append)
    enter("ann", policy=PUBLIC_ONLY)
    crowd_out(policy=Policy(timeout=5))
    for _ in range(2):
        with scope("ann"), scope("research", policy=Policy(timeout=5)), scope():
            reply = tool.reply({"code": LIST})
            with pytest.raises(DeniedError, match="pass `policy`"):
                run(operations.read_file(CallContext(tool.config, APPLICATION), "/inputs/a"))
        assert reply.result.status == "denied" and "pass `policy` to scope()" in reply.text
    assert [event["event"] for event in events] == ["denial"] * 2
    assert "scope('ann')" in caplog.text and pool.stats().live == 0
    with scope("ann", policy=PUBLIC_ONLY):
        assert tool(LIST).value == "['public.csv']"


def test_a_key_that_never_had_a_policy_or_was_closed_is_not_refused(small_tables):
    enter("ann", policy=PUBLIC_ONLY)
    crowd_out(policy=Policy(timeout=5))
    assert enter("ann").policy_is_lost
    assert not enter("bob").policy_is_lost
    scope("ann").close()
    assert not enter("ann").policy_is_lost


def test_closing_a_scope_forgets_those_inside_it_and_no_other(small_tables):
    def inner_policy(user, **settings):
        with scope(user):
            return enter("research", **settings).policy.policy

    for user in ("ann", "bob"):
        inner_policy(user, policy=PUBLIC_ONLY)
    scope("ann").close()
    assert inner_policy("ann") == Policy()
    assert inner_policy("bob") == PUBLIC_ONLY


def test_a_conversation_with_a_sandbox_loses_nothing(small_tables, tool, tmp_path):
    with scope("ann", policy=PUBLIC_ONLY, inputs=FILES, outputs=tmp_path):
        tool("x = 1")
    crowd_out(policy=Policy(timeout=5), inputs={"a": b""}, outputs=tmp_path / "other")
    with scope("ann"):
        result = tool(f"open('/outputs/o', 'w').close(); print(x); {LIST}")
    assert (result.text, result.notes) == ("1\n['public.csv']", [])
    assert (tmp_path / "o").exists()


def test_lost_inputs_and_a_lost_outputs_folder_are_reported(
    small_tables, make_tool, tmp_path, caplog
):
    tool = make_tool(outputs=tmp_path / "common")
    enter("ann", inputs=FILES, outputs=tmp_path / "ann")
    crowd_out(inputs={"a": b""}, outputs=tmp_path / "other")
    with scope("ann"):
        reply = tool.reply({"code": "open('/outputs/private', 'w').close()"})
        assert not tool("1").notes
    assert "no longer in /inputs" in reply.text and "do not reach the user" in reply.text
    assert "salaries" not in reply.text
    assert "inputs and outputs" in caplog.text
    assert not list(tmp_path.rglob("private"))
