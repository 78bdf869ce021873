"""Code calls the SDK's own tools, and pauses through the SDK's own approval."""

import asyncio
import dataclasses
import json

import pytest
from agents import (
    Agent,
    RunConfig,
    RunContextWrapper,
    RunHooks,
    Runner,
    RunState,
    ShellTool,
    SQLiteSession,
    ToolGuardrailFunctionOutput,
    ToolInputGuardrailTripwireTriggered,
    WebSearchTool,
    function_tool,
    get_current_span,
    tool_input_guardrail,
    tool_output_guardrail,
)
from agents.exceptions import AgentsException
from agents.mcp import MCPServer, MCPUtil
from agents.sandbox import LocalSnapshotSpec, SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Filesystem, Shell
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from mcp.types import CallToolResult, Tool

from agent_sandbox import (
    Allow,
    Ask,
    InvalidArgumentError,
    Policy,
    Sandbox,
    acurrent_sandbox,
    current_sandbox,
    scope,
)
from agent_sandbox.integrations._openai_agents import _compat
from agent_sandbox.integrations.openai_agents import SandboxClient, sandbox_tool, shell_executor


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    async def is_large(context, arguments, call_id):
        return arguments["cents"] > 9

    @function_tool(needs_approval=is_large)
    def pay(context: RunContextWrapper, cents: int) -> int:
        paid.append(cents)
        return cents

    return pay


def tried(*calls):
    """Code that prints each call's value, or its error."""
    return "\n".join(
        f"try: print(repr({call}))\nexcept ToolError as error: print('error', error)"
        for call in calls
    )


def shown(result):
    return [(item.name, json.loads(item.arguments)) for item in result.interruptions]


def outputs(result):
    return json.loads(result.final_output)


def answered(result, yes=True, **how):
    state = result.to_state()
    for item in result.interruptions:
        (state.approve if yes else state.reject)(item, **how)
    return state


async def through_json(agent, result, yes=True, **how):
    state = await RunState.from_string(agent, result.to_state().to_string())
    for item in state.get_interruptions():
        (state.approve if yes else state.reject)(item, **how)
    return state


async def test_a_tool_runs_as_the_sdk_would_run_it(options, make_agent, plans):
    seen = []

    @tool_input_guardrail
    def before(data):
        if "stop" in data.context.tool_arguments:
            return ToolGuardrailFunctionOutput.raise_exception()
        if "rude" in data.context.tool_arguments:
            return ToolGuardrailFunctionOutput.reject_content("be polite")
        return ToolGuardrailFunctionOutput.allow()

    @tool_output_guardrail
    def after(data):
        if data.output["text"] == "secret":
            return ToolGuardrailFunctionOutput.reject_content("not for you")
        return ToolGuardrailFunctionOutput.allow()

    @function_tool(tool_input_guardrails=[before], tool_output_guardrails=[after])
    def echo(context: RunContextWrapper, text: str, times: int = 1, to: str | None = None) -> dict:
        return {
            "text": text * times,
            "user": context.context,
            "in": get_current_span().span_data.name,
        }

    @function_tool(failure_error_function=lambda *_: "fine", timeout=0.05)
    async def broken(hangs: bool) -> str:
        await asyncio.sleep(60 * hangs)
        raise KeyError("no such row")

    @function_tool(is_enabled=lambda context, agent: context.context != "ann")
    def hidden() -> str:
        return "found"

    class Hooks(RunHooks):
        async def on_tool_start(self, context, agent, tool):
            seen.append(("start", tool.name))
            if tool is echo and "costly" in context.tool_arguments:
                raise OverflowError("over budget")

        async def on_tool_end(self, context, agent, tool, result):
            seen.append(("end", tool.name))

    tool = sandbox_tool(**options, tools=[echo, broken, hidden])
    assert "echo(text: str, times: int = 1, to: str | None = None) -> dict" in tool.description
    agent = make_agent(tool)
    calls = (
        "echo('a')",
        "echo(5)",
        "echo('rude')",
        "echo('secret')",
        "broken(False)",
        "broken(True)",
    )
    plan = plans.of(tried(*calls, "hidden()"))
    lines = outputs(await Runner.run(agent, plan, context="ann", hooks=Hooks()))[0].splitlines()
    assert lines[0] == repr({"text": "a", "user": "ann", "in": "echo"})
    reasons = "'string'", "be polite", "not for you", "no such row", "timed out", "not enabled"
    for line, reason in zip(lines[1:7], reasons, strict=True):
        assert line.startswith("error") and reason in line
    assert seen[:3] == [("start", "run_code"), ("start", "echo"), ("end", "echo")]
    with pytest.raises(ToolInputGuardrailTripwireTriggered):
        await Runner.run(agent, plans.of(tried("echo('stop')")))
    with pytest.raises(AgentsException, match="over budget"):
        await Runner.run(agent, plans.of(tried("echo('costly')")), hooks=Hooks())


async def test_an_mcp_tool_gives_its_structured_content_or_raises(options, make_agent, plans):
    number = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    wrapped = {"type": "object", "properties": {"result": {"type": "array"}}}

    class Server(MCPServer):
        name = "numbers"
        connect = cleanup = list_prompts = get_prompt = None

        async def list_tools(self, *_):
            return [
                Tool.model_validate(
                    {"name": "count-to", "inputSchema": number, "outputSchema": wrapped}
                )
            ]

        async def call_tool(self, name, arguments, meta=None):
            n = arguments["n"]
            fields = {"isError": n < 0, "structuredContent": {"result": list(range(n))}}
            text = {"type": "text", "text": "too low" if n < 0 else "words"}
            return CallToolResult.model_validate({"content": [text], **fields})

    server = Server(require_approval="always")
    tools = await MCPUtil.get_function_tools(server, False, RunContextWrapper(None), Agent("a"))
    agent = make_agent(sandbox_tool(**options, tools=tools))
    assert "count_to(n: int) -> list" in agent.tools[0].description
    paused = await Runner.run(agent, plans.of(tried("count_to(2)", "count_to(-1)")))
    assert shown(paused) == [("count-to", {"n": 2})]
    (text,) = outputs(await Runner.run(agent, answered(paused, always_approve=True)))
    assert text.splitlines()[:2] == ["[0, 1]", "error count_to: too low"]


def test_outside_a_run_a_tool_works_and_an_approval_is_denied(options, pay, paid):
    with Sandbox(
        image=options.get("image"), backend=options.get("backend"), tools=[pay]
    ) as sandbox:
        assert sandbox.run_code(tried("pay(1)", "pay(10)")).stdout.startswith("1\nerror")
    assert paid == [1]
    for other in (WebSearchTool(), Agent("a")):
        with pytest.raises(InvalidArgumentError, match="only a FunctionTool"):
            sandbox_tool(tools=[other])


def test_a_program_pauses_for_each_approval_and_nothing_runs_twice(
    backend, options, make_agent, run, plans, pay, paid, nothing_left
):
    asked = []

    def gate(request):
        asked.append(request.kind)
        return Ask() if request.kind == "code" or request.arguments == {"cents": 2} else Allow()

    # The agent has the tool itself too, and the SDK must not take the approval for a call of that.
    agent = make_agent(sandbox_tool(**options, tools=[pay], gate=gate), pay)
    result = run(agent, plans.of(tried("pay(1)", "pay(2)", "pay(10)", "pay(20)")))
    assert shown(result)[0][0] == "run_code"
    result = run(agent, answered(result))
    assert (shown(result), paid) == ([("pay", {"cents": 2})], [1])
    result = run(agent, result.to_state())
    assert (shown(result), paid) == ([("pay", {"cents": 2})], [1])
    result = run(agent, answered(result))
    assert shown(result) == [("pay", {"cents": 10})]
    result = run(agent, answered(result, False, rejection_message="Too much."))
    assert shown(result) == [("pay", {"cents": 20})]
    first, second, third, fourth = outputs(run(agent, answered(result)))[0].splitlines()[:4]
    assert (first, second, fourth, paid) == ("1", "2", "20", [1, 2, 20]) and "Too much." in third
    assert asked.count("tool") == 4
    nothing_left()


async def test_users_with_the_same_calls_resume_their_own_through_json(options, make_agent, plans):
    done = []

    @function_tool(needs_approval=True)
    def sign(context: RunContextWrapper, page: int) -> str:
        done.append((context.context["user"], page))
        return context.context["user"]

    agent = make_agent(sandbox_tool(**options))
    plan = plans.of("names = [sign(1), sign(2)]", "names")
    async with scope(tools=[sign]):
        runs = [await Runner.run(agent, plan, context={"user": user}) for user in "ab"]
        for _ in range(2):
            runs = [await Runner.run(agent, await through_json(agent, run)) for run in runs[::-1]]
    assert [outputs(run)[1] for run in runs] == ["['a', 'a']", "['b', 'b']"]
    assert done == [("b", 1), ("a", 1), ("a", 2), ("b", 2)]


@pytest.mark.parametrize("has_store", [False, pytest.param(True, marks=pytest.mark.slow)])
async def test_a_program_that_is_gone_is_never_started_again(
    has_store, worker, make_agent, plans, pay, paid
):
    options = worker() if has_store else worker(store=None)
    agent = make_agent(sandbox_tool(**options, tools=[pay]))
    session = SQLiteSession("ann")
    paused = await Runner.run(agent, plans.of("x = 1", "pay(1); pay(10)"), session=session)
    stored = paused.to_state().to_json()
    state = await through_json(agent, paused)
    # Another turn takes the sandbox, and that ends the program.
    await Runner.run(agent, plans.of("x"), session=SQLiteSession("ann") if has_store else session)
    reply = outputs(await Runner.run(agent, state, session=session))[-1]
    assert "no longer waiting" in reply and "pay" in reply
    assert outputs(await Runner.run(agent, plans.of("x"), session=session))[0].startswith("1")
    del stored["last_processed_response"]["functions"][0]["agent_run_state"]
    state = await RunState.from_json(agent, stored)
    with pytest.raises(AgentsException):
        state.approve(state.get_interruptions()[0])
        await Runner.run(agent, state)
    assert paid == [1]


async def test_no_call_of_the_same_message_ends_a_paused_program(
    options, make_agent, plans, pay, paid
):
    def gate(request):
        return Ask() if "risky" in (request.code or "") else Allow()

    agent = make_agent(sandbox_tool(**options, tools=[pay], gate=gate))
    calls = map(plans.code, ["x  # risky", "x = pay(10)", "pay(1)"])
    paused = await Runner.run(agent, plans.of(list(calls)))
    assert sorted(name for name, _ in shown(paused)) == ["pay", "run_code"]
    first, _, third = outputs(await Runner.run(agent, answered(paused)))
    assert (first, paid) == ("10", [10]) and third.startswith("Nothing ran")


async def test_an_agent_that_is_a_tool_pauses_the_program_for_its_own_approvals(
    options, model, make_agent, plans, pay, paid, nothing_left
):
    clerk = Agent("clerk", model=model, tools=[pay, sandbox_tool(**options, tools=[pay])])
    agent = make_agent(sandbox_tool(**options, tools=[clerk.as_tool("clerk", "Pays.")]))
    job = plans.of([["pay", {"cents": 10}], ["pay", {"cents": 20}]], "pay(30)")
    result = await Runner.run(agent, plans.of(f"print(clerk({job!r}))"))
    for cents in (10, 20, 30):
        assert shown(result) == [("pay", {"cents": cents})]
        assert result.interruptions[0].tool_namespace == "clerk"
        result = await Runner.run(agent, await through_json(agent, result, cents != 20))
    first, second, third = json.loads(outputs(result)[0].splitlines()[0])
    assert (first, third, paid) == ("10", "30", [10, 30]) and second.startswith("Denied")
    nothing_left()


async def test_a_sub_agents_program_pauses_too(options, model, plans, pay, paid):
    child = Agent("child", model=model, tools=[sandbox_tool(**options, tools=[pay])])
    agent = Agent("parent", model=model, tools=[child.as_tool("delegate", "")])
    plan = plans.of([["delegate", {"input": plans.of("pay(1) + pay(10) + pay(20)")}]])
    result = await Runner.run(agent, plan)
    result = await Runner.run(agent, await through_json(agent, result))
    result = await Runner.run(agent, answered(result))
    assert (json.loads(outputs(result)[0])[0].split()[0], paid) == ("31", [1, 10, 20])


async def test_where_the_sdk_cannot_pause_the_call_is_denied(
    options, model, make_agent, plans, pay, paid, probe_again, monkeypatch
):
    monkeypatch.setitem(_compat.pause_probe._checks, "a name that is gone", lambda: False)
    warnings = probe_again(_compat.pause_probe)
    clerk = Agent("clerk", model=model, tools=[pay]).as_tool("clerk", "")
    agent = make_agent(sandbox_tool(**options, tools=[pay, clerk]))
    job = plans.of([["pay", {"cents": 10}]])
    (text,) = outputs(await Runner.run(agent, plans.of(tried("pay(10)", f"clerk({job!r})"))))
    assert "nobody to ask" in text and "without an answer" in text
    assert (paid, len(warnings())) == ([], 1)


async def test_the_model_reads_its_own_scopes_description(options, pay):
    def describe(call):
        return [assistant_message(call.tools[0].description)]

    tool = sandbox_tool(**options, inputs={"wages.csv": b""})
    agent = Agent("a", model=ScriptedModel([ModelStep.respond(describe)] * 2), tools=[tool])
    async with scope(tools=[pay], policy=Policy(visible_inputs=[])):
        inside = (await Runner.run(agent, "")).final_output
        agent.tools = [dataclasses.replace(tool, name="renamed")]
    outside = (await Runner.run(agent, "")).final_output
    assert "pay(" in inside and "wages" not in inside
    assert "pay(" not in outside and "wages" in outside
    assert dataclasses.replace(tool, description="Mine.").description == "Mine."


async def test_other_tools_reach_the_agents_sandbox(options, make_agent, plans, nothing_left):
    @function_tool
    def blocking(name: str) -> None:
        current_sandbox(tool).files.write(name, b"")

    @function_tool
    async def awaiting(name: str) -> None:
        await (await acurrent_sandbox(tool)).files.awrite(name, b"")

    @function_tool
    async def on_the_loop(name: str) -> None:
        current_sandbox(executor).files.write(name, b"")

    chunks = []
    options = options | {"tools": [blocking]}
    tool = sandbox_tool(**options, on_output=chunks.append)
    executor = shell_executor(**options)
    agent = make_agent(tool, blocking, awaiting, on_the_loop)
    calls = [["blocking", {"name": "a"}], ["awaiting", {"name": "b"}], plans.code("blocking('c')")]
    child = [["delegate", {"input": plans.of([["on_the_loop", {"name": "e"}]], plans.LOOK)}]]
    plan = plans.of(calls, [["on_the_loop", {"name": "d"}]], child, plans.LOOK, "print('live')")
    *_, child, own, _ = outputs(await Runner.run(agent, plan))
    assert (own, json.loads(child)[1]) == (repr((None, list("abcd"))), repr((None, ["e"])))
    assert "live" in "".join(chunks)
    nothing_left()


@pytest.mark.parametrize("how", ["delegate", "nested", "transfer_to_heir", "from_code"])
async def test_another_agent_inherits_a_copy(how, options, model, make_agent, plans, nothing_left):
    @function_tool
    async def nested(input: str) -> str:
        return (await Runner.run(heir, input)).final_output

    tool = sandbox_tool(**options, inherit=True, tools=[nested])
    agent = make_agent(tool, nested)
    heir = Agent("heir", model=model, tools=[tool])
    agent.handoffs = [heir]
    change = "x += 1; x"
    if how == "transfer_to_heir":
        assert outputs(await Runner.run(agent, plans.of("x = 41", [[how, {}]], change)))[
            -1
        ].startswith("42")
    else:
        job = plans.of(change)
        call = tried(f"nested({job!r})") if how == "from_code" else [[how, {"input": job}]]
        _, child, own = outputs(await Runner.run(agent, plans.of("x = 41", call, "x")))
        # An interpreter that is in the middle of a call cannot be copied.
        assert ("not a copy" if how == "from_code" else "42") in child and own == "41"
    nothing_left()


@pytest.mark.parametrize("has_store", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_turn_that_follows_a_response_id_is_told_of_its_fresh_sandbox(
    has_store, worker, options, run
):
    def turn(**arguments):
        calls = [[function_call("run_code", {"code": "1"}, call_id=name)] for name in "ab"]
        agent = Agent("a", model=ScriptedModel([*calls, [assistant_message("")]]), tools=[tool])
        with scope() as this_turn:
            texts = [
                str(getattr(item, "output", "")) for item in run(agent, "", **arguments).new_items
            ]
        return [result.state_lost for result in this_turn.results], "".join(texts)

    tool = sandbox_tool(**(worker() if has_store else options))
    assert turn(auto_previous_response_id=True)[0] == [False, False]
    lost, text = turn(previous_response_id="resp-789")
    assert lost == [True, False] and "previous_response_id" in text


async def test_the_shell_pauses_only_for_what_the_gate_asks_about(options, make_agent, gate, plans):
    def shell(command):
        call = {"type": "shell_call", "id": "item", "status": "completed"}
        return [[None, call | {"action": {"commands": [command]}}]]

    executor = shell_executor(**options, gate=gate)
    agent = make_agent(ShellTool(executor, needs_approval=executor.needs_approval))
    paused = await Runner.run(agent, plans.of(shell("echo 4 >n"), shell("cat n  # risky")))
    assert "risky" in str(paused.interruptions[0].raw_item)
    result = await Runner.run(agent, await through_json(agent, paused))
    assert outputs(result)[1][0]["stdout"].strip() == "4"


@pytest.mark.slow
async def test_a_sandbox_agent_pauses_for_what_the_gate_asks_about(options, model, plans, tmp_path):
    def gate(request):
        is_risky = "# risky" in (request.code or "") or request.path == "/workspace/note"
        return Ask() if is_risky else Allow()

    @function_tool
    def hand_over() -> None:
        current_sandbox(client).run_code("open('note', 'w').write('old\\n')")

    client = SandboxClient(**options, gate=gate)
    capabilities = [kind(configure_tools=client.configure_tools) for kind in (Shell, Filesystem)]
    agent = SandboxAgent(name="a", model=model, tools=[hand_over], capabilities=capabilities)
    snapshot = LocalSnapshotSpec(base_path=tmp_path)
    config = RunConfig(sandbox=SandboxRunConfig(client=client, snapshot=snapshot))
    patch = "*** Begin Patch\n*** Update File: note\n@@\n-old\n+new\n*** End Patch\n"
    patching = [None, {"type": "custom_tool_call", "name": "apply_patch", "input": patch}]
    reading = ["exec_command", {"cmd": "cat note  # risky", "workdir": "."}]
    plan = plans.of([["hand_over", {}]], [patching], [reading])
    result = await Runner.run(agent, plan, run_config=config)
    for name in ("apply_patch", "exec_command"):
        assert [item.name for item in result.interruptions] == [name]
        result = await Runner.run(agent, await through_json(agent, result), run_config=config)
    assert "\nnew" in outputs(result)[-1]


def test_a_client_refuses_what_its_sessions_cannot_do(options):
    with pytest.raises(InvalidArgumentError, match="inherit"):
        SandboxClient(**options, inherit=True)
