"""Progress and elicitation, on each revision of the protocol that the server's SDK speaks."""

import asyncio
import os
import sys
from pathlib import Path

import pytest
from mcp import Client, MCPError, StdioServerParameters, types

# scripts/test-releases sets this, to serve this client from an older SDK.
OLDER_COMMAND = os.environ.get("TEST_MCP_COMMAND")
PYTHON = str(Path(OLDER_COMMAND).with_name("python")) if OLDER_COMMAND else sys.executable
SERVER = """
import asyncio
from agent_sandbox import Allow, Ask, Image, Policy, scope
from agent_sandbox.integrations.mcp import serve_stdio

paid = []

def pay(cents: int) -> list[int]:
    paid.append(cents)
    return paid

def gate(request):
    is_risky = request.arguments["cents"] > 9 if request.tool else "risky" in request.code
    return Ask("it is risky") if is_risky else Allow()

with scope(tools=[pay], inputs={"prices.csv": b""}):
    options = {"image": Image.minimal(), "backend": "gvisor", "gate": gate}
    asyncio.run(serve_stdio(Policy(memory_mb=256), **options))
"""
PAYMENTS = """# risky \x1b[2K
for cents in (1, 10, 20, 30):
    try:
        print(pay(cents))
    except ToolError:
        print("denied")
"""


def connect(**options):
    server = StdioServerParameters(command=PYTHON, args=["-c", SERVER], env=dict(os.environ))
    return Client(server, **options)


async def run(client, code, **options):
    return (await client.call_tool("run_code", {"code": code}, **options)).content[0].text


@pytest.mark.parametrize("mode", ["auto", pytest.param("legacy", marks=pytest.mark.slow)])
async def test_a_person_decides_about_the_code_and_each_call_and_output_streams(mode):
    asked, streamed = [], []

    async def answer(_, form):
        asked.append(form.message)
        is_refused = "20}" in form.message or "never" in form.message
        return types.ElicitResult(action="decline" if is_refused else "accept")

    async def listen(progress, total, message):
        streamed.append(message)

    async with connect(mode=mode, elicitation_callback=answer) as client:
        [tool] = (await client.list_tools()).tools
        assert "pay(cents: int) -> list[int]" in tool.description
        assert "prices.csv" in tool.description
        printed = "[1]\n[1, 10]\ndenied\n[1, 10, 30]"
        assert printed in await run(client, PAYMENTS, progress_callback=listen)
        assert "did not approve" in await run(client, "pay(2)  # risky, never")
        assert "[1, 10, 30, 3]" in await run(client, "pay(3)")
    assert "".join(streamed).strip() == printed
    assert len(asked) == 5 and r"# risky \x1b[2K" in asked[0]
    assert asked[1] == 'it is risky\nThe code wants to call pay with {"cents": 10}'


@pytest.mark.slow
async def test_a_call_beside_one_that_asks_waits_for_it():
    async def answer(*_):
        return types.ElicitResult(action="accept")

    async with connect(mode="legacy", elicitation_callback=answer) as client:
        replies = await asyncio.gather(run(client, "pay(10)"), run(client, "pay(20)"))
    assert sorted(len(reply.split(",")) for reply in replies) == [1, 2]


@pytest.mark.slow
async def test_without_elicitation_ask_is_a_denial():
    async with connect() as client:
        for code in ("pay(1)  # risky", "pay(10)"):
            assert "nobody to ask" in await run(client, code)


@pytest.mark.slow
async def test_an_answer_by_retry_counts_once_and_only_for_its_own_code():
    async def unused(*_):
        raise AssertionError

    async def call(code, question=None):
        retry = {}
        if question is not None:
            yes = dict.fromkeys(question.input_requests, types.ElicitResult(action="accept"))
            retry = {"request_state": question.request_state, "input_responses": yes}
        return await client.session.call_tool(
            "run_code", {"code": code}, allow_input_required=True, **retry
        )

    async with connect(elicitation_callback=unused) as client:
        question = await call("pay(1)  # risky")
        with pytest.raises(MCPError, match="other arguments"):
            await call("pay(2)  # risky", question)
        code = "pay(3); pay(10)  # risky"
        about_code = await call(code)
        about_tool = await call(code, about_code)
        assert "[3, 10]" in (await call(code, about_tool)).content[0].text
        again = (await call(code, about_tool)).content[0].text
        assert "no longer waiting" in again and "pay" in again
        assert isinstance(await call(code, about_code), types.InputRequiredResult)
        assert "[3, 10, 4]" in await run(client, "pay(4)")
