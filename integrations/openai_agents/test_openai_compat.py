"""What happens when a release changes a private name."""

import json

import pytest
from agents import Runner, SQLiteSession

from agent_sandbox import scope
from agent_sandbox.integrations._openai_agents import _client_compat, _compat
from agent_sandbox.integrations.openai_agents import SandboxClient, sandbox_tool


@pytest.mark.parametrize(
    "name",
    [
        "spans_probe",
        "resume_probe",
        "session_probe",
        "order_probe",
        "client_probe",
        "pause_probe",
        "tools_probe",
        "command_probe",
    ],
)
def test_the_installed_release_has_every_name(name, probe_again):
    probe = (vars(_compat) | vars(_client_compat))[name]
    warnings = probe_again(probe)
    assert probe.passes() and not warnings()


async def test_without_the_link_between_spans_it_warns_and_no_call_shares(
    options, make_agent, plans, probe_again, monkeypatch, nothing_left
):
    monkeypatch.delattr("agents.tracing.spans.SpanImpl._prev_span_token")
    warnings = probe_again(_compat.spans_probe)
    async with scope():
        result = await Runner.run(make_agent(sandbox_tool(**options)), plans.visit("a"))
        assert json.loads(result.final_output)[2] == plans.NOTHING
        nothing_left()
    (warning,) = warnings()
    assert "_prev_span_token" in warning


async def test_without_the_approval_record_a_run_still_waits_for_approval(
    options, make_agent, gate, plans, probe_again, monkeypatch, nothing_left
):
    warnings = probe_again(_compat.resume_probe)
    # The SDK needs the name itself, so it is gone only while the probe looks.
    with monkeypatch.context() as patch:
        patch.delattr("agents.run_context._ApprovalRecord")
        assert not _compat.resume_probe.passes()
    agent = make_agent(sandbox_tool(**options, gate=gate))
    async with scope() as turn:
        paused = await Runner.run(agent, plans.of("x = 10", plans.COUNT))
        assert (len(paused.interruptions), len(turn.results)) == (1, 1)
        nothing_left()
    assert len(warnings()) == 1


async def test_where_the_session_is_not_found_the_next_turn_is_told(
    options, make_agent, plans, probe_again, monkeypatch
):
    monkeypatch.setitem(_compat.session_probe._checks, "a name that is gone", lambda: False)
    warnings = probe_again(_compat.session_probe)
    agent = make_agent(sandbox_tool(**options))
    session = SQLiteSession("ann")
    await Runner.run(agent, plans.of(plans.mark("ann")), session=session)
    seen = (await Runner.run(agent, plans.of(plans.LOOK), session=session)).final_output
    assert plans.NOTHING in seen and "fresh sandbox" in seen
    assert len(warnings()) == 1


def test_a_client_warns_of_a_hook_that_is_gone(options, probe_again, monkeypatch):
    monkeypatch.delattr("agents.sandbox.session.BaseSandboxSession._shutdown_backend")
    warnings = probe_again(_client_compat.client_probe)
    SandboxClient(**options)
    SandboxClient(**options)
    (warning,) = warnings()
    assert "_shutdown_backend" in warning
