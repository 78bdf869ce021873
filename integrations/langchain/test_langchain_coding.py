"""`sandbox_tools` in an agent."""

import json

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from agent_sandbox.integrations.langchain import sandbox_tools


def test_the_tools_work_in_order_in_one_sandbox_for_each_agent(
    options, make_agent, invoke, coding_plan
):
    plan, check = coding_plan
    check(invoke(make_agent(*sandbox_tools(**options)), plan))


def test_a_person_sees_a_write_and_may_edit_it(worker, make_agent, invoke, two_writes):
    def agent():
        return make_agent(*sandbox_tools(**worker(), gate=gate), checkpointer=saver)

    plan, gate = two_writes
    saver = InMemorySaver()
    (first,) = invoke(agent(), plan, "thread")
    assert first.value["args"] == {"path": "/workspace/a", "content": "one"}
    edit = {"type": "edit", "args": {"content": "edited"}}
    (second,) = invoke(agent(), Command(resume=edit), "thread")
    assert second.value["args"]["content"] == "two"
    _, refused, read = json.loads(invoke(agent(), Command(resume="no"), "thread"))
    assert "did not approve" in refused and read == "1\tedited"
