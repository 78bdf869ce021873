"""`sandbox_tools` in an agent."""

import json

from workflows.events import HumanResponseEvent, InputRequiredEvent

from agent_sandbox.integrations.llamaindex import sandbox_tools


async def test_the_tools_work_in_order_in_one_sandbox_for_each_agent(
    options, make_agent, coding_plan
):
    plan, check = coding_plan
    check(str(await make_agent(*sandbox_tools(**options)).run(user_msg=plan)))


async def test_a_person_decides_about_each_write(options, make_agent, two_writes):
    plan, gate = two_writes
    handler = make_agent(*sandbox_tools(**options, gate=gate)).run(user_msg=plan)
    async for event in handler.stream_events():
        if isinstance(event, InputRequiredEvent):
            assert f"content: {event.arguments['content']}" in event.prefix
            answer = "yes" if event.arguments["content"] == "one" else "no"
            handler.ctx.send_event(HumanResponseEvent(response=answer))
    _, refused, read = json.loads(str(await handler))
    assert "did not approve" in refused and read == "1\tone"
