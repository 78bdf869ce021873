import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from agent_sandbox.integrations.langchain import sandbox_tool


def test_the_audit_and_the_spans_show_each_sub_agent(options, make_agent, invoke, plans, traces):
    events = []
    agent = make_agent(sandbox_tool(**options, audit=events.append))
    with traces.span("app"):
        invoke(agent, plans.audited_family())
    plans.check_audit(events, traces)


@pytest.mark.parametrize(("answer", "sequel"), [(True, "call"), (False, "denial")])
def test_a_persons_answer_is_recorded(answer, sequel, options, make_agent, gate, plans):
    events = []
    run_code = sandbox_tool(**options, gate=gate, audit=events.append)
    agent = make_agent(run_code, checkpointer=InMemorySaver())
    config = {"configurable": {"thread_id": "t"}}
    agent.invoke({"messages": [plans.of(plans.COUNT)]}, config)
    agent.invoke(Command(resume=answer), config)
    asked, *_, approval, last = [event for event in events if event.get("code") == plans.COUNT]
    assert (asked["decision"], approval["approved"], last["event"]) == ("ask", answer, sequel)
