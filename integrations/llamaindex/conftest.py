import pytest
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.base.llms.types import ToolCallBlock
from llama_index.core.llms import ChatMessage
from llama_index.core.llms.mock import MockFunctionCallingLLM


@pytest.fixture(autouse=True)
def _share_tokenizers(monkeypatch):
    """Older releases of workflows copy an agent's tokenizer at each step, which is very slow."""
    monkeypatch.setattr("tiktoken.Encoding.__deepcopy__", lambda self, _: self, raising=False)


@pytest.fixture
def llm(plans):
    def reply(messages, **options):
        start = max(n for n, message in enumerate(messages) if message.role == "user")
        results = [message for message in messages[start:] if message.role == "tool"]
        results.sort(key=lambda message: message.additional_kwargs["tool_call_id"])
        move = plans.next_move(messages[start].content, [message.content for message in results])
        if isinstance(move, str):
            return ChatMessage(move, role="assistant")
        calls = [ToolCallBlock(tool_call_id=i, tool_name=n, tool_kwargs=a) for i, n, a in move]
        return ChatMessage(role="assistant", blocks=calls)

    return MockFunctionCallingLLM(response_generator=reply, is_chat_model=True)


@pytest.fixture
def make_agent(llm):
    """An agent whose `delegate` tool runs that same agent object."""

    def make(*tools, **arguments):
        async def delegate(input: str) -> str:
            """Hand a plan to a sub-agent."""
            return str(await agent.run(user_msg=input))

        agent = FunctionAgent(llm=llm, tools=[*tools, delegate], **arguments)
        return agent

    return make
