import io
from pathlib import Path

from agents import Runner

from agent_sandbox.integrations.openai_agents import SandboxClient, sandbox_tool


def test_the_audit_and_the_spans_show_each_sub_agent(options, make_agent, run, plans, traces):
    events = []
    agent = make_agent(sandbox_tool(**options, audit=events.append))
    with traces.span("app"):
        run(agent, plans.audited_family())
    plans.check_audit(events, traces)


async def test_a_persons_approval_is_recorded(options, make_agent, gate, plans):
    events = []
    agent = make_agent(sandbox_tool(**options, gate=gate, audit=events.append))
    paused = await Runner.run(agent, plans.of(plans.COUNT))
    state = paused.to_state()
    state.approve(paused.interruptions[0])
    await Runner.run(agent, state)
    asked, *_, approval, call = [event for event in events if event.get("code") == plans.COUNT]
    assert (asked["decision"], approval["approved"], call["event"]) == ("ask", True, "call")


async def test_the_sandbox_client_records_its_files(options):
    events = []
    client = SandboxClient(**options, audit=events.append)
    async with await client.create() as session:
        await session.write(Path("a"), io.BytesIO(b"1"))
    written = [event for event in events if event.get("kind") == "write"]
    assert [(e["scope"], e["path"]) for e in written] == [(["sandbox"], "/workspace/a")]
