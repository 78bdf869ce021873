"""Puts a paused program's question to a person, as an approval of the SDK's.

Each question is the state of a nested run, which a RunState keeps, also through JSON. That run
never runs: it only holds the question, the answer, and what is needed to find the program.
"""

import hashlib
import json
import math
from typing import Any, NamedTuple

from agents import Agent, RunContextWrapper, RunState, ToolApprovalItem
from agents.tool_context import ToolContext
from openai.types.responses import ResponseFunctionToolCall

from agent_sandbox._agents.approvals import parse_answer
from agent_sandbox._agents.calls import Call
from agent_sandbox._agents.lru import LruCache
from agent_sandbox._agents.pauses import Paused
from agent_sandbox._agents.replies import Reply
from agent_sandbox._agents.tool_config import ToolConfig
from agent_sandbox._gate import Approved, Rejected
from agent_sandbox._rendering.values import recorded
from agent_sandbox.integrations._openai_agents import _compat, runs

# The SDK takes an approval that names the calling agent for a call of that agent's own tool.
# Applications store RunStates, so this name must stay as it is.
ASKER: Agent[Any] = Agent(name="sandboxed code")

# By a run's durable id and a tool's digest, the id of the call whose program is paused here.
_paused_calls: LruCache[tuple[str, str], str | None] = LruCache(100_000)


class InnerCall(NamedTuple):
    """What an agent that is itself a host tool wants approved. `arguments` is JSON."""

    name: str
    arguments: str


def is_possible(context: ToolContext[Any]) -> bool:
    return context.tool_call is not None and _compat.pause_probe.passes()


def ask(
    context: ToolContext[Any], paused: Paused, answers: RunContextWrapper[Any] | None = None
) -> RunState[Any]:
    """`answers` holds the program's earlier ones, of which some may be for every call of a tool."""
    answers = answers or RunContextWrapper(None)
    # The application's serializer of contexts is given this one too.
    answers.context = context.context
    note = json.dumps({"version": 1, "token": paused.token, "calls_made": paused.calls_made})
    state = _compat.state_that_asks(_item(paused), answers, note)
    _compat.leave_nested_state(context, state)
    return state


def asked_earlier(context: ToolContext[Any]) -> RunState[Any] | None:
    """If there is such a state, the code has begun, and must never be started again."""
    return _compat.nested_state(context)


async def resume(call: Call, context: ToolContext[Any], state: RunState[Any]) -> Reply | None:
    """Go on for as long as there are answers. None means that a question is waiting."""
    while True:
        (item,) = state.get_interruptions()
        answer = _answer(state, item)
        if answer is None:
            return None
        note = _parse(_compat.note_in(state))
        token = note.get("token")
        is_its_question = isinstance(token, str) and item.call_id == _call_id(token)
        _compat.drop_nested_state(context)
        outcome = await call.aresume(
            token if is_its_question else None, answer, note.get("calls_made")
        )
        if isinstance(outcome, Reply):
            return outcome
        state = ask(context, outcome, _compat.context_of(state))


def note_paused(task: runs.Task, tool: ToolConfig, call_id: str | None) -> None:
    if tool.per != "call":
        _paused_calls.put((task.progress.id, tool.digest), call_id)


def paused_call(task: runs.Task, tool: ToolConfig, context: RunContextWrapper[Any]) -> str | None:
    """The id of the call whose program a new call in this sandbox would end."""
    call_id = _paused_calls.get((task.progress.id, tool.digest))
    if call_id is None or call_id not in _compat.unfinished_calls(context):
        return None
    return call_id if _compat.has_begun(context, call_id) else None


def is_approved(context: ToolContext[Any], arguments: str) -> bool:
    """Whether a person approved this very call of the model's."""
    call = context.tool_call
    agent = context.agent
    if call is None or call.arguments != arguments or not isinstance(agent, Agent):
        return False
    namespace = context.tool_namespace
    item = ToolApprovalItem(agent, call, tool_name=call.name, tool_namespace=namespace)
    return bool(
        context.get_approval_status(
            call.name, call.call_id, tool_namespace=namespace, current_invocation=item
        )
    )


def _item(paused: Paused) -> ToolApprovalItem:
    request = paused.question.request
    inner = paused.question.content
    name = request.tool or ""
    namespace = None
    if isinstance(inner, InnerCall):
        # With the namespace, a yes to every call of this tool is none to a host tool of its name.
        namespace = name
        name, arguments = inner
    elif paused.question.is_tools_own:
        namespace = name
        name = "answer"
        arguments = json.dumps(recorded({"question": inner}, math.inf))
    else:
        arguments = json.dumps(recorded(request.arguments or {}, math.inf))
    call = ResponseFunctionToolCall(
        type="function_call", call_id=_call_id(paused.token), name=name, arguments=arguments
    )
    if namespace is not None:
        call.namespace = namespace
    return ToolApprovalItem(ASKER, call, tool_name=name, tool_namespace=namespace)


def _call_id(token: str) -> str:
    """It ties an answer to its question, and does not give the token away to whoever is asked."""
    return "call_" + hashlib.sha256(token.encode(errors="replace")).hexdigest()[:32]


def _answer(state: RunState[Any], item: ToolApprovalItem) -> Approved | Rejected | None:
    is_yes = _compat.answer_in(state, item)
    if is_yes is None:
        return None
    message = _compat.context_of(state).get_rejection_message(
        item.name or "",
        item.call_id or "",
        tool_namespace=item.tool_namespace,
        existing_pending=item,
    )
    return parse_answer({"type": is_yes, "message": message})


def _parse(note: object) -> dict[str, object]:
    try:
        fields = json.loads(note) if isinstance(note, str) else None
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}
