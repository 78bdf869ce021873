"""What happens when a release changes a private name."""

import json

import pytest
from llama_index.core.agent.workflow import AgentWorkflow
from workflows import Context

from agent_sandbox import scope
from agent_sandbox.integrations._llamaindex import _compat
from agent_sandbox.integrations.llamaindex import sandbox_tool


async def outputs(agent, plan, **arguments):
    return json.loads(str(await agent.run(user_msg=plan, **arguments)))


@pytest.mark.parametrize(
    "name", ["runs", "conversations", "steps", "approvals", "own_questions", "callbacks"]
)
def test_the_installed_release_has_every_name(name, probe_again):
    probe = getattr(_compat, f"{name}_probe")
    warnings = probe_again(probe)
    assert probe.passes() and not warnings()


async def test_where_a_runs_span_is_not_recognised_no_call_shares(
    options, make_agent, plans, probe_again, monkeypatch, nothing_left
):
    monkeypatch.setattr(_compat, "_INITIAL_STATE", "a_parameter_that_is_gone")
    warnings = probe_again(_compat.runs_probe)
    async with scope():
        *_, after = await outputs(make_agent(sandbox_tool(**options)), plans.visit("a"))
        nothing_left()
    assert after == plans.NOTHING and len(warnings()) == 1


async def test_without_the_current_agents_name_no_call_shares(
    options, make_agent, plans, probe_again, monkeypatch
):
    monkeypatch.setattr(_compat, "_CURRENT_AGENT", "a_key_that_is_gone")
    warnings = probe_again(_compat.hand_offs_probe)
    workflow = AgentWorkflow([make_agent(sandbox_tool(**options))])
    *_, after = await outputs(workflow, plans.visit("a"))
    assert after == plans.NOTHING and len(warnings()) == 1


async def test_where_a_given_context_is_not_recognised_the_next_turn_is_told(
    options, make_agent, plans, probe_again, monkeypatch
):
    monkeypatch.setattr(_compat, "_WORKFLOW_RUN", None)
    warnings = probe_again(_compat.conversations_probe)
    agent = make_agent(sandbox_tool(**options))
    ctx = Context(agent)
    await outputs(agent, plans.of(plans.mark("ann")), ctx=ctx)
    (seen,) = await outputs(agent, plans.of(plans.LOOK), ctx=ctx)
    assert plans.NOTHING in seen and "fresh sandbox" in seen
    assert len(warnings()) == 1


async def test_without_the_steps_state_ask_is_a_denial(
    options, make_agent, gate, plans, probe_again, monkeypatch
):
    monkeypatch.delattr("workflows.runtime.types.results.StepWorkerStateContextVar")
    probe_again(_compat.steps_probe)
    warnings = probe_again(_compat.approvals_probe)
    agent = make_agent(sandbox_tool(**options, gate=gate))
    asked, after = await outputs(agent, plans.of(plans.COUNT, plans.LOOK))
    assert "nobody to ask" in asked and after == plans.NOTHING
    (warning,) = [warning for warning in warnings() if "Ask is a denial" in warning]
    assert "StepWorkerStateContextVar" in warning


async def test_a_tool_without_a_gate_works_without_the_steps_state(
    options, make_agent, plans, probe_again, monkeypatch
):
    monkeypatch.delattr("workflows.runtime.types.results.StepWorkerStateContextVar")
    warnings = probe_again(_compat.steps_probe)
    agent = make_agent(sandbox_tool(**options))
    assert plans.saw_only_itself(str(await agent.run(user_msg=plans.visit("a"))), "a")
    (warning,) = warnings()
    assert "out of order" in warning
