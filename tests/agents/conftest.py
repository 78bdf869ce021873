import pytest

from agent_sandbox import Allow
from agent_sandbox._agents.replies import Reply
from agent_sandbox._agents.runs import APPLICATION, Caller, Run
from agent_sandbox._agents.tool import CodeTool


class Tool(CodeTool):
    """The tool core, called as an integration calls it."""

    def reply(self, arguments, caller=APPLICATION):
        call = self.parse(arguments, caller)
        return call if isinstance(call, Reply) else call.finish(call.decide())

    def __call__(self, code, caller=APPLICATION):
        return self.reply({"code": code}, caller).result

    async def acall(self, code, caller=APPLICATION):
        return (await self.parse({"code": code}, caller).afinish(Allow())).result


@pytest.fixture
def make_tool(options):
    return lambda **changes: Tool(**options | changes)


@pytest.fixture
def tool(make_tool):
    return make_tool()


@pytest.fixture
def agent():
    """Makes the caller for a new run of an agent."""
    return lambda name="agent", nested=False: Caller(Run("tests", nested=nested), (name,))


@pytest.fixture
def key(request):
    return request.node.nodeid
