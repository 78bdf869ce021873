"""Runs a page's examples as a reader would:  python reader.py PAGE

It supplies what the pages leave to the reader, a `model` and an `llm`, and puts a question to each
`agent` that a block makes.
"""

import ast
import asyncio
import builtins
import os
import re
import subprocess
import sys
from ipaddress import ip_address
from pathlib import Path

from pages import Page

CODE, QUESTION = "print(6 * 7)", "What is 6 times 7?"
# The other commands install, download, serve, prune the shared cache or take a minute.
RUNNABLE = re.compile(
    r"^(?:echo .*> [\w.]+|(?:echo .*\| )?agent-sandbox (?:run|audit|store) .*)$", re.M
)


def keep_to_loopback(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    assert ip_address(host).is_loopback, f"a page tried to reach {host}"  # a name fails too


def langchain_model():
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage
    from langchain_core.outputs import ChatGeneration, ChatResult

    class Scripted(BaseChatModel):
        @property
        def _llm_type(self):
            return "scripted"

        def bind_tools(self, tools, **options):
            return self

        def _generate(self, messages, stop=None, run_manager=None, **options):
            call = {"id": "1", "name": "run_code", "args": {"code": CODE}}
            is_done = messages[-1].type == "tool"
            reply = AIMessage(messages[-1].text) if is_done else AIMessage("", tool_calls=[call])
            return ChatResult(generations=[ChatGeneration(message=reply)])

    return Scripted()


def llamaindex_model():
    from llama_index.core.base.llms.types import ToolCallBlock
    from llama_index.core.llms import ChatMessage
    from llama_index.core.llms.mock import MockFunctionCallingLLM

    def reply(messages, **options):
        if messages[-1].role == "tool":
            return ChatMessage(messages[-1].content, role="assistant")
        call = ToolCallBlock(tool_call_id="1", tool_name="run_code", tool_kwargs={"code": CODE})
        return ChatMessage(role="assistant", blocks=[call])

    return MockFunctionCallingLLM(response_generator=reply, is_chat_model=True)


async def answer_of(agent):
    if hasattr(agent, "ainvoke"):
        return (await agent.ainvoke({"messages": [QUESTION]}))["messages"][-1].text
    if hasattr(agent, "run"):
        return str(await agent.run(QUESTION))

    from agents import RunConfig, Runner
    from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

    def reply(call):
        if "output" in call.input[-1]:
            return [assistant_message(call.input[-1]["output"])]
        return [function_call("run_code", {"code": CODE}, call_id="1")]

    config = RunConfig(model=ScriptedModel([ModelStep.respond(reply)] * 2), tracing_disabled=True)
    return (await Runner.run(agent, QUESTION, run_config=config)).final_output


def run(page, block, namespace):
    source = "\n" * (block.line - 1) + block.text
    tree, printed = ast.parse(source, page.path), {}

    def record(*values):
        printed[sys._getframe(1).f_lineno] = " ".join(map(str, values)).strip()
        builtins.print(*values)

    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    for name, make in (("model", langchain_model), ("llm", llamaindex_model)):
        if name in names:  # It replaces a real one that an earlier block has made.
            namespace[name] = make()
    earlier, namespace["print"] = namespace.get("agent"), record
    exec(compile(tree, page.path, "exec"), namespace)

    for number, line in enumerate(source.splitlines(), 1):
        if promise := re.fullmatch(r" *print\(.*\)  # (.*)", line):
            got = printed.get(number)
            assert got in promise[1].split(", or "), f"{page}:{number} printed {got!r}"
    if namespace.get("agent") is not earlier:
        answer = asyncio.run(answer_of(namespace["agent"]))
        assert answer.strip() == "42", f"{page}:{block.line}: its agent answered {answer!r}"


def run_commands(page, block):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for command in RUNNABLE.findall(block.text):
        done = subprocess.run(
            ["bash", "-c", command], env=os.environ | {"PATH": path}, stdin=subprocess.DEVNULL
        )
        assert done.returncode == 0, f"{page}:{block.line}: `{command}` failed"


if __name__ == "__main__":
    sys.addaudithook(keep_to_loopback)
    page, namespace = Page(sys.argv[1]), {"__name__": "__main__"}
    for block in page.blocks_of("python", "sh"):
        if block.language == "python":
            run(page, block, namespace)
        else:
            run_commands(page, block)
