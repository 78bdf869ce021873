from dataclasses import replace

import pytest

from agent_sandbox import Allow, Deny, FileError, scope


def test_agents_that_share_a_sandbox_each_own_their_calls(make_tool, agent):
    events = []
    tool = make_tool(per="scope", audit=events.append)
    with scope("shared-audit") as turn:
        for name in ("ann", "bob"):
            tool(repr(name), replace(agent(name), run_ids=(f"{name}-1",)))
        turn.close()
    assert len({event["sandbox"] for event in events}) == 1
    assert [(e["event"], e["scope"][1:], e["runs"]) for e in events] == [
        *((kind, ["ann"], [None, "ann-1"]) for kind in ("start", "call", "result")),
        *((kind, ["bob"], [None, "bob-1"]) for kind in ("call", "result")),
        ("end", [], [None]),
    ]


def test_a_denial_is_recorded_though_no_sandbox_exists(make_tool, agent):
    events = []
    tool = make_tool(gate=lambda _: Deny("no"), audit=events.append)
    tool("1", agent("ann"))
    assert [(e["event"], e["sandbox"], e["scope"], e["code"]) for e in events] == [
        (kind, None, ["ann"], "1") for kind in ("gate", "denial")
    ]


def test_a_sandbox_outlasts_a_change_of_audit_and_stays_audited(make_tool):
    first = []
    second = []
    with scope():
        make_tool(audit=first.append)("x = 1")
        make_tool(audit=second.append)("x += 1")
        assert make_tool()("x").value == "2"
    assert [event["code"] for event in first if "code" in event] == ["x = 1"]
    assert [event["code"] for event in second if "code" in event] == ["x += 1", "x"]


def test_a_later_turn_s_inputs_and_the_reason_for_an_end_are_recorded(make_tool, key):
    events = []
    tool = make_tool(audit=events.append)
    with scope():
        for name in "ab":
            with scope(key, inputs={name: b""}):
                tool("1")
    paths = [file["path"] for event in events for file in event.get("files", ())]
    assert (paths, events[-1]["reason"]) == (["/inputs/a", "/inputs/b"], "its scope ended")


def test_a_decision_that_cannot_be_recorded_starts_nothing(make_tool, pool):
    with scope(), pytest.raises(FileError, match="audit function"):
        make_tool(gate=lambda _: Allow(), audit=lambda _: 1 / 0)("1")
    assert pool.stats().live == 0
