"""What happens when a release changes a private name, or a run is no longer tracked."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain.tools import tool
from langchain_core.tools import BaseTool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_config

from agent_sandbox import Policy, scope
from agent_sandbox.integrations._langchain import _compat, runs
from agent_sandbox.integrations.langchain import sandbox_tool


@pytest.mark.parametrize("name", [name for name in vars(_compat) if name.endswith("_probe")])
def test_the_installed_release_has_every_name(name, probe_again):
    probe = getattr(_compat, name)
    warnings = probe_again(probe)
    assert probe.passes() and not warnings()


@pytest.mark.parametrize("changed", ["PUSH", "graph:step:"])
def test_without_the_marks_of_a_step_no_call_shares(
    changed, options, make_agent, plans, probe_again, monkeypatch, nothing_left
):
    if changed == "PUSH":
        monkeypatch.delattr("langgraph._internal._constants.PUSH")
    else:
        monkeypatch.setattr(_compat, "_STEP_TAG", "a tag that LangGraph does not use")
    warnings = probe_again(_compat.steps_probe)
    with scope():
        state = make_agent(sandbox_tool(**options)).invoke({"messages": [plans.visit("a")]})
        assert json.loads(state["messages"][-1].text)[2] == plans.NOTHING
        nothing_left()
    (warning,) = warnings()
    assert changed in warning


def test_without_the_checkpointers_key_ask_is_a_denial(
    options, make_agent, gate, invoke, plans, probe_again, monkeypatch
):
    monkeypatch.delattr("langgraph.constants.CONFIG_KEY_CHECKPOINTER")
    warnings = probe_again(_compat.checkpointer_probe)
    agent = make_agent(sandbox_tool(**options, gate=gate), checkpointer=InMemorySaver())
    asked, after = json.loads(invoke(agent, plans.of(plans.COUNT, plans.LOOK), "t"))
    assert "nobody to ask" in asked and after == plans.NOTHING
    assert len(warnings()) == 1


def test_without_the_reader_of_a_graphs_state_a_thread_goes_on_from_its_latest(
    options, make_agent, plans, probe_again, monkeypatch
):
    monkeypatch.setattr(_compat, "_READ", "a key that LangGraph does not use")
    warnings = probe_again(_compat.history_probe)
    agent = make_agent(sandbox_tool(**options), checkpointer=InMemorySaver())
    config = {"configurable": {"thread_id": "t"}}
    for count in "12":
        state = agent.invoke({"messages": [plans.of(plans.COUNT)]}, config)
        assert json.loads(state["messages"][-1].text) == [count]
    assert len(warnings()) == 1


def test_without_the_hook_for_raw_input_the_tool_still_runs_and_is_gated(
    options, gate, probe_again, monkeypatch
):
    usual = BaseTool._to_args_and_kwargs
    monkeypatch.delattr(BaseTool, "_to_args_and_kwargs")
    monkeypatch.setattr(_compat.RawInputTool, "_to_args_and_kwargs", usual)
    warnings = probe_again(_compat.tool_input_probe)
    run_code = sandbox_tool(**options, gate=gate)
    assert run_code.invoke({"code": "6 * 7"}) == run_code.invoke("6 * 7") == "42"
    assert "not that" in run_code.invoke({"code": "forbidden"})
    assert len(warnings()) == 1


def test_a_bare_thread_keeps_its_scopes_policy_when_its_run_is_no_longer_tracked(options):
    @tool
    def keep_config() -> str:
        """Keep the config for later, and lose track of this run as an eviction would."""
        configs.append(get_config())
        runs._nodes.pop(configs[0]["callbacks"].parent_run_id)
        return ""

    configs = []
    run_code = sandbox_tool(**options, inputs={"public.csv": b"", "secret.csv": b""})
    with scope("untracked", policy=Policy(visible_inputs=["public.*"])):
        keep_config.invoke({})
    with ThreadPoolExecutor() as threads:
        listing = threads.submit(run_code.invoke, {"code": "!ls /inputs"}, configs[0]).result()
    assert listing.split() == ["public.csv"]
