"""`sandbox_tools` in an agent, and the terminals of `SandboxClient`."""

import json

from agents import Runner

from agent_sandbox import Allow, Deny
from agent_sandbox.integrations.openai_agents import SandboxClient, sandbox_tools


def test_the_tools_work_in_order_in_one_sandbox_for_each_agent(
    options, make_agent, run, coding_plan
):
    plan, check = coding_plan
    tools = sandbox_tools(**options)
    for tool in tools:
        schema = tool.params_json_schema
        assert set(schema["required"]) == set(schema["properties"])
        assert not any("default" in field for field in schema["properties"].values())
    check(run(make_agent(*tools), plan).final_output)


async def test_a_person_decides_about_each_write(worker, make_agent, two_writes):
    plan, gate = two_writes
    agent = make_agent(*sandbox_tools(**worker(), gate=gate))
    result = await Runner.run(agent, plan)
    for decide in ("approve", "reject"):
        state = result.to_state()
        getattr(state, decide)(*result.interruptions)
        result = await Runner.run(agent, state)
    assert json.loads(result.final_output)[2] == "1\tone"


async def test_a_session_has_terminals_whose_input_passes_the_gate(options):
    def gate(request):
        return Deny("not that") if "forbidden" in (request.code or "") else Allow()

    async def type_until(wanted, text):
        output = b""
        for _ in range(100):
            update = await session.pty_write_stdin(session_id=terminal, chars=text, yield_time_s=1)
            output += update.output
            text = ""
            if wanted in output or update.exit_code is not None:
                return output, update.exit_code
        raise AssertionError(output)

    async with await SandboxClient(**options, gate=gate).create() as session:
        started = await session.pty_exec_start("bash", shell=False, tty=True, yield_time_s=0)
        terminal = started.process_id
        assert b"42" in (await type_until(b"42", "test -t 0 && echo $((6 * 7))\n"))[0]
        await type_until(b"touch forb", "touch forb")
        await type_until(b"not that", "idden\n")
        assert (await type_until(b"never", "\x15exit $(ls | wc -l)3\n"))[1] == 3
