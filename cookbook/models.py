"""A model for each framework: the one that `--model` names, or else one that follows a script.

A script is a list of steps, or a function from the user's message to one. A step is Python for
`run_code`, or a tool's name and arguments. After the last step the model answers with its output.
"""

import argparse
import os
import uuid

CONTEXT_WINDOW = 32_000
SECONDS_FOR_A_REPLY = 600


def command_line(description):
    """A parser that has the options for choosing a model."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--model",
        type=_reachable,
        help="a real model, at OpenAI (set OPENAI_API_KEY) or at OPENAI_BASE_URL",
    )
    parser.add_argument(
        "--chat-completions", action="store_true", help="for a server without the Responses API"
    )
    return parser


def langchain_model(options, script):
    if options.model:
        from langchain_openai import ChatOpenAI

        responses = not options.chat_completions
        return ChatOpenAI(model=options.model, use_responses_api=responses, **_server())

    from langchain.chat_models import BaseChatModel
    from langchain.messages import AIMessage
    from langchain_core.outputs import ChatGeneration, ChatResult
    from langchain_core.utils.function_calling import convert_to_openai_tool

    class ScriptedModel(BaseChatModel):
        _llm_type = "scripted"

        def bind_tools(self, tools, **_):
            # Like a real model, it reads each description. Otherwise a result would repeat it.
            for tool in tools:
                convert_to_openai_tool(tool)
            return self

        def _generate(self, messages, stop=None, run_manager=None, **_):
            roles = {"human": "user", "tool": "tool"}
            match _next_move(script, [(roles.get(m.type), m.text) for m in messages]):
                case call_id, name, arguments:
                    call = {"id": call_id, "name": name, "args": arguments}
                    reply = AIMessage("", tool_calls=[call])
                case answer:
                    reply = AIMessage(answer)
            return ChatResult(generations=[ChatGeneration(message=reply)])

    return ScriptedModel()


def llamaindex_model(options, script):
    if options.model:
        return _real_llamaindex_model(options)

    from llama_index.core.base.llms.types import ToolCallBlock
    from llama_index.core.llms import ChatMessage
    from llama_index.core.llms.mock import MockFunctionCallingLLM

    def reply(messages, **_):
        match _next_move(script, [(m.role, m.content) for m in messages]):
            case call_id, name, arguments:
                call = ToolCallBlock(tool_call_id=call_id, tool_name=name, tool_kwargs=arguments)
                return ChatMessage(role="assistant", blocks=[call])
            case answer:
                return ChatMessage(answer, role="assistant")

    return MockFunctionCallingLLM(response_generator=reply, is_chat_model=True)


def openai_agents_model(options, script):
    import agents
    from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)  # traces go to OpenAI, whoever serves the model
    if options.model:
        client = AsyncOpenAI(**_server())
        if options.chat_completions:
            return agents.OpenAIChatCompletionsModel(options.model, client)
        return agents.OpenAIResponsesModel(options.model, client)

    def said(item):
        if "output" not in item:
            return item.get("role"), item.get("content")
        output = item["output"]
        return "tool", output if isinstance(output, str) else output[0]["text"]

    def reply(call):
        match _next_move(script, [said(item) for item in call.input]):
            case call_id, name, arguments:
                return [function_call(name, arguments, call_id=call_id)]
            case answer:
                return [assistant_message(answer)]

    return ScriptedModel([ModelStep.respond(reply)] * 100)


def _next_move(script, messages):
    """A call, as (id, name, arguments); or the answer. `messages` are (role, text)."""
    asked = max(n for n, (role, _) in enumerate(messages) if role == "user")
    steps = script(messages[asked][1]) if callable(script) else script
    outputs = [text for role, text in messages[asked:] if role == "tool"]
    if len(outputs) == len(steps):
        return outputs[-1]
    step = steps[len(outputs)]
    return uuid.uuid4().hex, *(("run_code", {"code": step}) if isinstance(step, str) else step)


def _reachable(name):
    if not os.environ.get("OPENAI_API_KEY") and not os.environ.get("OPENAI_BASE_URL"):
        raise argparse.ArgumentTypeError("set OPENAI_API_KEY, or OPENAI_BASE_URL for your server")
    return name


def _server():
    return {
        "base_url": os.environ.get("OPENAI_BASE_URL") or None,
        "api_key": os.environ.get("OPENAI_API_KEY") or "none",  # the clients insist on one
        "timeout": SECONDS_FOR_A_REPLY,
    }


def _real_llamaindex_model(options):
    """LlamaIndex reads another variable for the URL, and knows only OpenAI's context windows."""
    from llama_index.core.llms import LLMMetadata
    from llama_index.llms.openai import OpenAI, OpenAIResponses

    class AnyModel(OpenAI if options.chat_completions else OpenAIResponses):
        @property
        def metadata(self):
            return LLMMetadata(
                model_name=self.model,
                context_window=CONTEXT_WINDOW,
                is_chat_model=True,
                is_function_calling_model=True,
            )

    server = _server()
    return AnyModel(model=options.model, api_base=server.pop("base_url"), **server)
