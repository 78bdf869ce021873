"""Code that calls LlamaIndex's tools, pauses at them and streams; and the way to its sandbox."""

import asyncio
import json
import re
from types import SimpleNamespace

import pytest
from llama_index.core.agent.workflow import AgentWorkflow, CodeActAgent, FunctionAgent
from llama_index.core.llms import ChatMessage
from llama_index.core.llms.mock import MockFunctionCallingLLM
from llama_index.core.query_engine import CustomQueryEngine
from llama_index.core.retrievers import BaseRetriever
from llama_index.core.schema import NodeWithScore, TextNode
from llama_index.core.tools import (
    BaseTool,
    FunctionTool,
    QueryEngineTool,
    RetrieverTool,
    ToolMetadata,
    ToolOutput,
)
from llama_index.llms.openai import OpenAI
from pydantic import BaseModel, create_model
from workflows import Context, Workflow, step
from workflows.context.serializers import JsonSerializer
from workflows.events import HumanResponseEvent, InputRequiredEvent, StartEvent, StopEvent

from agent_sandbox import (
    Allow,
    Ask,
    Deny,
    InvalidArgumentError,
    acurrent_sandbox,
    current_sandbox,
    scope,
)
from agent_sandbox.integrations.llamaindex import code_executor, sandbox_tool

ATTEMPT = """
def attempt(function, *arguments, **keywords):
    try:
        return function(*arguments, **keywords)
    except ToolError as error:
        return f"failed: {error}"
"""


@pytest.fixture
def bank():
    paid = []

    def pay(cents: int) -> int:
        """Pay, and return the total so far."""
        paid.append(cents)
        return sum(paid)

    def gate(request):
        is_risky = (
            request.arguments.get("cents", 0) > 9 if request.tool else "risky" in request.code
        )
        return Ask("it is risky") if is_risky else Allow()

    return SimpleNamespace(paid=paid, pay=pay, options={"tools": [pay], "gate": gate})


async def answering(handler, answer=lambda question: HumanResponseEvent(response="yes")):
    """The questions that a run asks, its output events, and its result."""
    questions, output = [], []
    async for event in handler.stream_events():
        if isinstance(event, InputRequiredEvent):
            questions.append(event)
            handler.ctx.send_event(answer(event))
        elif event.get("type") == "sandbox_output":
            output.append(event)
    return questions, output, json.loads(str(await handler))


async def stored_at_question(handler):
    async for event in handler.stream_events():
        if isinstance(event, InputRequiredEvent):
            break
    text = json.dumps(handler.ctx.to_dict())
    memory = await handler.ctx.store.get("memory", default=None)  # which to_dict() leaves out
    await handler.cancel_run()
    await asyncio.gather(handler, return_exceptions=True)
    return text, memory


async def approved(workflow, text, memory):
    handler = workflow.run(ctx=Context.from_dict(workflow, json.loads(text)))
    if memory is not None:
        await handler.ctx.store.set("memory", memory.model_copy(deep=True))
    handler.ctx.send_event(HumanResponseEvent(response="yes"))
    return (await answering(handler))[2]


def from_elsewhere(text):
    """The tokens of live programs and sandboxes mean nothing in another process."""
    for token in set(re.findall(r"(?:bookmark.*?\[|_ticket)\W+([0-9a-f]{32})", text)):
        text = text.replace(token, token[::-1])
    return text


class Point(BaseModel):
    x: int


class Echo(CustomQueryEngine):
    def custom_query(self, query_str):
        return f"about {query_str}"


class Finder(BaseRetriever):
    def _retrieve(self, query_bundle):
        metadata = {"page": 1, "owner": "ann"}
        node = TextNode(text="found", metadata=metadata, excluded_llm_metadata_keys=["owner"])
        return [NodeWithScore(node=node, score=0.5)]


class Failing(BaseTool):
    metadata = ToolMetadata("It fails.", "failing")

    def __call__(self, input):
        return ToolOutput("failing", f"no {input}", raw_input={}, is_error=True)


async def test_each_kind_of_tool_gives_its_value_and_keeps_the_hosts_arguments(
    options, make_agent, plans
):
    def rows(user: str, point: Point) -> list[dict]:
        return [{"user": user, "x": point.x}]

    async def remember(ctx: Context, note: str) -> None:
        await ctx.store.set("note", note)

    async def helper(task: str):
        return await make_agent(sandbox_tool(**options)).run(user_msg=task)

    schema = create_model("Rows", user=(str, ...), point=(Point, ...))
    tools = [
        FunctionTool.from_defaults(rows, fn_schema=schema, partial_params={"user": "ann"}),
        FunctionTool.from_defaults(remember),
        FunctionTool.from_defaults(helper),
        FunctionTool.from_defaults(lambda: "key", name="hidden", callback=lambda _: "***"),
        QueryEngineTool.from_defaults(Echo(), name="ask-docs"),
        RetrieverTool.from_defaults(Finder(), name="find"),
        Failing(),
    ]
    expected = {
        "rows({'x': '1'})": "[{'user': 'ann', 'x': 1}]",
        "rows({'x': 1}, user='bob')": "takes no argument 'user'",
        "rows({'x': 'one'})": "point.x: Input should be a valid integer",
        "remember('kept') is None": "True",
        "remember('a', ctx=1)": "takes no argument 'ctx'",
        """helper('["6 * 7"]')""": """'["42"]'""",
        "hidden()": "'***'",
        "ask_docs('tax')": "'about tax'",
        "find('tax')": "[{'text': 'found', 'score': 0.5, 'metadata': {'page': 1}}]",
        "failing('luck')": "ToolError: failing: no luck",
    }
    tool = sandbox_tool(**options, tools=tools)
    handler = make_agent(tool).run(user_msg=plans.of(*expected))
    for wanted, seen in zip(expected.values(), json.loads(str(await handler)), strict=True):
        assert wanted in seen
    assert await handler.ctx.store.get("note") == "kept"
    assert 'rows(point: {"x": int}) -> list[dict]' in tool.metadata.description
    assert "needs a Context" in (await tool.acall(code="remember('a')")).content


def test_what_is_not_a_tool_is_refused(make_agent):
    with pytest.raises(InvalidArgumentError, match="function that runs the agent"):
        sandbox_tool(tools=[make_agent()])


async def test_an_mcp_tool_gives_its_structured_content_or_raises(options):
    class CallToolResult(BaseModel):
        """The shape of the SDK's result. This extra does not install the SDK."""

        __module__ = "mcp.types"
        content: list[dict] = [{"type": "text", "text": "no such city"}]
        structuredContent: dict | None = None
        isError: bool = False

    async def async_tool_fn(**arguments):
        return CallToolResult(structuredContent=arguments, isError=arguments["at"] != {"x": 1})

    metadata = ToolMetadata("The weather.", "weather", create_model("Weather", at=(Point, ...)))
    tool = sandbox_tool(**options, tools=[FunctionTool(async_fn=async_tool_fn, metadata=metadata)])
    output = await tool.acall(code=ATTEMPT + "weather({'x': 1}), attempt(weather, {'x': 2})")
    assert output.content.strip() == "({'at': {'x': 1}}, 'failed: weather: no such city')"


async def test_a_program_pauses_at_each_risky_call_and_nothing_runs_twice(
    backend, options, make_agent, bank, plans, nothing_left
):
    code = ATTEMPT + "for n in (1, 10, 20, 30): print(attempt(pay, n))  # risky"
    plan = plans.of([plans.code(code), plans.code("pay(40)"), plans.code("pay(2)")])
    handler = make_agent(sandbox_tool(**options, **bank.options)).run(user_msg=plan)

    def answer(question):
        return HumanResponseEvent(response=question.get("arguments") != {"cents": 20})

    questions, output, seen = await answering(handler, answer)
    shown = [(question.get("tool"), question.get("arguments")) for question in questions]
    assert shown[0] == (None, {"code": code, "language": "python"})
    assert shown[1:] == [("pay", {"cents": n}) for n in (10, 20, 30, 40)]
    assert 'pay with {"cents": 10}' in questions[1].prefix
    assert bank.paid == [1, 10, 30, 40, 2] and seen[1:] == ["81", "83"]
    assert re.fullmatch(r"1\n11\nfailed: .*approve.*\n41\n", "".join(e.text for e in output))
    stored = JsonSerializer().deserialize(JsonSerializer().serialize(output[0]))
    assert (stored.type, stored.stream, stored.tool_name) == (
        "sandbox_output",
        "stdout",
        "run_code",
    )
    nothing_left()


@pytest.mark.parametrize("waiter_id", [None, "confirm"])
async def test_a_tools_own_answer_is_never_used_for_its_next_call(
    waiter_id, options, make_agent, plans
):
    async def confirm(ctx: Context, item: str) -> str:
        question = InputRequiredEvent(prefix=item)
        answer = await ctx.wait_for_event(HumanResponseEvent, question, waiter_id, {"user": "ann"})
        return answer.response

    async def impatient(ctx: Context) -> None:
        await ctx.wait_for_event(HumanResponseEvent, timeout=0.01)

    def answer(question):
        handler.ctx.send_event(HumanResponseEvent(response="wrong", user="bob"))
        return HumanResponseEvent(response=f"{question.prefix}{next(counts)}", user="ann")

    counts = iter(range(3))
    tools = list(map(FunctionTool.from_defaults, (confirm, impatient)))
    plan = plans.of("[confirm(item) for item in 'aab']", "impatient()")
    handler = make_agent(sandbox_tool(**options, tools=tools)).run(user_msg=plan)
    answers, late = (await answering(handler, answer))[2]
    assert answers == "['a0', 'a1', 'b2']" and "TimeoutError" in late


@pytest.mark.parametrize("has_store", [False, pytest.param(True, marks=pytest.mark.slow)])
async def test_a_stored_pause_goes_on_once_and_elsewhere_lists_the_calls_made(
    has_store, options, worker, make_agent, bank, plans
):
    agent = make_agent(sandbox_tool(**(worker() if has_store else options), **bank.options))
    plan = plans.of("x = 0", "x = pay(1); x = pay(10); x = pay(20)", "x")
    text, memory = await stored_at_question(agent.run(user_msg=plan))
    assert (await approved(agent, text, memory))[-1] == "31"
    for copy in (text, from_elsewhere(text)):
        told = (await approved(agent, copy, memory))[1]
        assert "no longer waiting" in told and "pay(cents=1)" in told
    assert bank.paid == [1, 10, 20]


class Failure(HumanResponseEvent):
    """A waiter takes only its own class of event, and not this."""


class Typed(BaseModel):
    count: int = 0


async def test_a_plain_step_with_a_typed_state_repeats_no_call_of_a_tool(options, bank):
    tool = sandbox_tool(**options, **bank.options)

    class Paying(Workflow):
        @step
        async def pay(self, ctx: Context[Typed], event: StartEvent) -> StopEvent:
            codes = ["pay(1)", "pay(10)", "pay(10)"]
            return StopEvent(json.dumps([(await tool.acall(code=code)).content for code in codes]))

    workflow = Paying(timeout=None)
    questions, _, seen = await answering(workflow.run())
    assert (len(questions), seen) == (2, ["1", "11", "21"])
    bank.paid.clear()
    text, _ = await stored_at_question(workflow.run())
    first, second, third = await approved(workflow, from_elsewhere(text), None)
    assert "1 of pay" in first and "no longer waiting" in second and "11" in third
    assert bank.paid == [1, 10]


@pytest.mark.slow
async def test_an_answer_never_reaches_the_question_of_a_turn_that_failed(options, bank):
    tool = sandbox_tool(**options, **bank.options)

    class Paying(Workflow):
        @step
        async def pay(self, event: StartEvent) -> StopEvent:
            return StopEvent([(await tool.acall(code=code)).content for code in event.codes][-1])

        @step
        async def fail(self, event: Failure) -> StopEvent:
            raise RuntimeError("it failed")

    workflow = Paying(timeout=None)
    ctx = Context(workflow)
    handler = workflow.run(ctx=ctx, codes=["pay(5)  # risky"])
    with pytest.raises(RuntimeError, match="it failed"):
        await answering(handler, lambda _: Failure())
    # The turn lasts long enough for the old step to get its chance.
    codes = ["pay(1)  # risky", "import time; time.sleep(1.5)", "pay(2)"]
    (question,), _, _ = await answering(workflow.run(ctx=ctx, codes=codes))
    assert (question.code, bank.paid) == (codes[0], [1, 2])


async def test_a_code_act_agent_calls_the_tools_that_its_prompt_offers(options, bank):
    async def double(n: int) -> int:
        return 2 * n

    def wipe() -> None:
        raise AssertionError

    def barred() -> None:
        raise AssertionError

    def gate(request):
        return Deny("never") if request.tool == "wipe" else bank.options["gate"](request)

    def reply(messages, **_):
        if len(messages) > 2:
            return ChatMessage(json.dumps(messages[-1].content), role="assistant")
        assert "def double(n: int) -> int" in messages[0].content
        code = ATTEMPT + "pay(double(5)), attempt(wipe), 'barred' in dir(), 'execute' in dir()"
        return ChatMessage(f"<execute>{code}</execute>", role="assistant")

    policy = options["policy"].model_copy(update={"allow_tools": ("pay", "twice", "wipe")})
    agent = CodeActAgent(
        code_executor(**options | {"policy": policy}, gate=gate),
        llm=MockFunctionCallingLLM(response_generator=reply, is_chat_model=True),
        tools=[bank.pay, FunctionTool.from_defaults(double, name="twice"), wipe, barred],
    )
    for workflow, total in ((agent, 10), (AgentWorkflow([agent]), 20)):
        (question,), _, seen = await answering(workflow.run(user_msg="Go."))
        assert question.arguments == {"cents": 10}
        assert re.search(rf"\({total}, 'failed: .*never.*', False, False\)", seen)


async def test_the_openai_client_sends_each_scopes_own_long_description(
    options, openai_server, bank
):
    tool = sandbox_tool(**options, instructions="Be brief. " * 100)
    llm = OpenAI(model="gpt-4o", api_base=openai_server.url, api_key="none")
    agent = FunctionAgent(llm=llm, tools=[tool], streaming=False)
    openai_server.code = "1"
    async with scope(tools=[bank.pay], inputs={"ann.csv": b""}):
        await agent.run("Go.")
    inside = openai_server.requests[0]["tools"][0]["function"]["description"]
    outside = tool.metadata.to_openai_tool()["function"]["description"]
    assert "pay(cents: int) -> int" in inside and "ann.csv" in inside
    assert len(outside) > 1024 and "pay(" not in outside and "ann.csv" not in outside


async def test_other_tools_reach_the_agents_sandbox_in_its_messages_order(
    options, make_agent, plans
):
    def upload(name: str) -> str:
        current_sandbox(tool).files.write(name, "given")
        return name

    async def upload_on_loop(name: str) -> str:
        return upload(name)

    async def download(name: str) -> str:
        return (await (await acurrent_sandbox(tool)).files.aread(name)).decode()

    def download_blocking(name: str) -> str:
        return current_sandbox(tool).files.read(name).decode()

    async def turn(*turns):
        return json.loads(str(await workflow.run(user_msg=plans.of(*turns), ctx=ctx)))

    tool = sandbox_tool(**options, tools=[upload])
    workflow = AgentWorkflow(
        [make_agent(tool, upload, upload_on_loop, download, download_blocking)]
    )
    ctx = Context(workflow)
    await turn([["upload", {"name": "a"}]])
    await turn([["upload_on_loop", {"name": "b"}]])
    code = "upload('c'); import os; open('d', 'w').write(str(sorted(os.listdir())))"
    downloads = [[name, {"name": "d"}] for name in ("download", "download_blocking")]
    assert (await turn([plans.code(code), *downloads]))[1:] == ["['a', 'b', 'c', 'd']"] * 2


@pytest.mark.slow
async def test_sub_agents_and_hand_offs_inherit_a_copy(options, make_agent, plans):
    tool = sandbox_tool(**options, inherit=True)
    children = [["delegate", {"input": plans.of(f"x += {n}; x")}] for n in (1, 2)]
    handler = make_agent(tool).run(user_msg=plans.of("x = 10", children, "x"))
    assert json.loads(str(await handler))[1:] == ['["11"]', '["12"]', "10"]

    def hand_off(name):
        return [["handoff", {"to_agent": name, "reason": "it is theirs"}]]

    agents = [make_agent(tool, name=name, description=name) for name in ("ann", "bob")]
    plan = plans.of("x = 10", hand_off("bob"), "x += 1; x", hand_off("ann"), "x")
    seen = json.loads(str(await AgentWorkflow(agents, root_agent="ann").run(user_msg=plan)))
    assert (seen[2], seen[4]) == ("11", "10")
