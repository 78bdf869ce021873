from agent_sandbox.integrations.llamaindex import sandbox_tool


async def test_the_audit_and_the_spans_show_each_sub_agent(options, make_agent, plans, traces):
    events = []
    agent = make_agent(sandbox_tool(**options, audit=events.append))
    with traces.span("app"):
        await agent.run(user_msg=plans.audited_family())
    plans.check_audit(events, traces)
