"""One connection's calls, with their output as progress and their questions as elicitation."""

import asyncio
from contextlib import nullcontext
from dataclasses import dataclass

from agent_sandbox._agents.calls import Call
from agent_sandbox._agents.lru import LruCache
from agent_sandbox._agents.pauses import Paused
from agent_sandbox._agents.replies import Reply
from agent_sandbox._agents.runs import new_id
from agent_sandbox._gate import Approved, Ask, Deny, Rejected
from agent_sandbox._result import OutputChunk
from agent_sandbox.integrations._mcp._compat import Form, InputRequired, Request, invalid_params
from agent_sandbox.integrations._question_text import call_text, request_text

_MAX_OPEN_QUESTIONS = 1000
_BEFORE_START = "code"
_IN_PROGRAM = "tool"
NO_FIELDS = {"type": "object", "properties": {}}
_TEXT_FIELD = {
    "type": "object",
    "properties": {"answer": {"type": "string"}},
    "required": ["answer"],
}


@dataclass(frozen=True)
class _Question:
    """It is about the call of that `identity`, or else about the host tool at which that paused."""

    identity: object
    form: Form
    paused: Paused | None = None


_open_questions: LruCache[str, _Question] = LruCache(_MAX_OPEN_QUESTIONS)


class Calls:
    def __init__(self) -> None:
        self._turn = asyncio.Lock()

    async def carry_out(self, call: Call, request: Request) -> Reply | InputRequired:
        if request.wants_progress:
            call.context.stream_to(_Progress(request).report)
        if request.state is not None:
            return self._for_retry(await self._go_on(call, request))
        if not request.can_elicit:
            return await call.afinish(await call.adecide())
        if request.answers_by_retry:
            return self._for_retry(await _begin(call))
        # Another call in the same sandbox would end a program that is waiting for its answer.
        must_queue = call.context.provisions.tools and call.tool.config.per != "call"
        async with self._turn if must_queue else nullcontext():
            outcome = await _begin(call)
            while isinstance(outcome, _Question):
                outcome = await _apply(call, outcome, await request.elicit(outcome.form))
            return outcome

    def _for_retry(self, outcome: Reply | _Question) -> Reply | InputRequired:
        """The state also tells a later server that the code has begun, and what it has done."""
        if isinstance(outcome, Reply):
            return outcome
        question_id = new_id()
        _open_questions.put(question_id, outcome)
        if outcome.paused is None:
            return InputRequired(outcome.form, f"{_BEFORE_START}:{question_id}:")
        return InputRequired(
            outcome.form, f"{_IN_PROGRAM}:{question_id}:{outcome.paused.calls_made}"
        )

    async def _go_on(self, call: Call, request: Request) -> Reply | _Question:
        """The client may have changed the state or the code. An answer counts once, as asked."""
        stage, _, rest = (request.state or "").partition(":")
        question_id, _, calls_made = rest.partition(":")
        if stage not in (_BEFORE_START, _IN_PROGRAM):
            raise invalid_params("This server did not give that requestState.")
        question = _open_questions.pop(question_id)
        if question is not None and question.identity != call.identity:
            raise invalid_params("That requestState belongs to a call with other arguments.")
        if question is not None:
            return await _apply(call, question, request.answer)
        if stage == _IN_PROGRAM:
            return _next(call, await call.aresume(None, None, calls_made))
        decision = await call.adecide()
        if isinstance(decision, Deny):
            return await call.afinish(decision)
        # The answer may have been a no, or may have been used, so even `Allow` runs nothing yet.
        return _about_code(call, getattr(decision, "reason", ""))


class _Progress:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._characters = 0

    async def report(self, chunk: OutputChunk) -> None:
        # The protocol wants a number that grows with each notification.
        if chunk:
            self._characters += len(chunk)
            await self._request.report_progress(self._characters, str(chunk))


async def _begin(call: Call) -> Reply | _Question:
    decision = await call.adecide()
    if isinstance(decision, Ask):
        return _about_code(call, decision.reason)
    return _next(call, await call.astart(decision))


async def _apply(
    call: Call, question: _Question, fields: dict[str, object] | None
) -> Reply | _Question:
    """`fields` is None unless the person accepted the form."""
    decision = Rejected("a person did not approve it") if fields is None else Approved()
    paused = question.paused
    if paused is None:
        # The gate may have changed its mind while the person was thinking.
        latest = await call.adecide()
        return _next(call, await call.astart(latest if isinstance(latest, Deny) else decision))
    answer = (fields or {}).get("answer") if paused.question.is_tools_own else decision
    return _next(call, await call.aresume(paused.token, answer, paused.calls_made))


def _about_code(call: Call, reason: str) -> _Question:
    return _Question(call.identity, Form(call_text(call, reason), NO_FIELDS))


def _next(call: Call, outcome: Reply | Paused) -> Reply | _Question:
    if isinstance(outcome, Reply):
        return outcome
    question = outcome.question
    if question.is_tools_own:
        form = Form(request_text(question.request, str(question.content)), _TEXT_FIELD)
    else:
        form = Form(request_text(question.request, question.reason), NO_FIELDS)
    return _Question(call.identity, form, outcome)
