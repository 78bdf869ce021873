"""`Ask` as LlamaIndex's InputRequiredEvent, with each answer bound to one request.

A plain HumanResponseEvent wakes every waiter of a run, even one that it has woken before, until
that waiter's step is over. So a run has one question open at a time, and retires each waiter.
"""

import hashlib
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable
from functools import partial
from typing import Any, Protocol
from weakref import WeakValueDictionary

from workflows import Context
from workflows.events import Event, HumanResponseEvent, InputRequiredEvent

from agent_sandbox._agents.approvals import ReplayCache, parse_answer
from agent_sandbox._agents.calls import Call
from agent_sandbox._agents.lease_requests import store_of
from agent_sandbox._agents.pauses import Paused
from agent_sandbox._agents.replies import Reply, failure
from agent_sandbox._agents.runs import Run
from agent_sandbox._gate import Allow, Ask, Decision, Deny
from agent_sandbox._sandbox.provisions import Question
from agent_sandbox.integrations._llamaindex import _compat, bookmarks
from agent_sandbox.integrations._llamaindex.bookmarks import Bookmark
from agent_sandbox.integrations._llamaindex.order import Poller
from agent_sandbox.integrations._question_text import request_text, whole_arguments

_ANSWER_SECONDS = 2000
_UNANSWERED = Deny("nobody answered the request for approval")
_ALREADY_RAN = "This code ran before the workflow was stored, and was not run again."

# Each program keeps its latest pause alive.
_pauses: WeakValueDictionary[str, Paused] = WeakValueDictionary()


# Stored Contexts name this class, so it must stay in this module.
class _NeverSent(Event):
    """Waiting for this sleeps without holding one of a step's few workers."""


class ReplayableCall(Protocol):
    """A call whose step may run again.

    Attributes:
        name: The same in each replay of the step, in any process.
        is_recorded: Whether a store has its result, and gives that in place of running the code.
    """

    call: Call
    name: str
    is_recorded: bool

    async def start(self, decision: Decision) -> Reply | Paused: ...

    async def resume(self, bookmark: Bookmark, answer: object) -> Reply | Paused: ...


class RunApprovals:
    """The approvals that one run of a workflow asks for."""

    def __init__(self, run: Run, *, one_call_per_step: bool, is_new_turn: bool) -> None:
        self._run = run
        self._one_call_per_step = one_call_per_step
        self._is_new_turn = is_new_turn
        self._asked: set[str] = set()
        self.open_question: str | None = None
        self.poller = Poller(_NeverSent)

    async def decide_and_finish(self, replayable: ReplayableCall, ctx: Context) -> Reply:
        """Until a person has answered, this suspends the step, which later runs from its top."""
        step, attempt = _compat.current_step()
        cache = self._run.replay_caches.get(step) or ReplayCache()
        key = cache.key_of((None, *replayable.call.identity), attempt=attempt)
        place = bookmarks.latest(replayable.name)
        if place is not None and not place.token:
            if cache.has((key, "")) or not replayable.is_recorded:
                ran = failure("AlreadyRan", f"{_ALREADY_RAN} {place.calls_made}")
                return await cache.aonce((key, ""), partial(_given, ran))
            place = None
        outcome = place or await self._start(replayable, ctx, cache, key)
        has_paused = not isinstance(outcome, Reply)
        while not isinstance(outcome, Reply):
            self._run.replay_caches[step] = cache
            place = _bookmark(replayable.name, outcome)
            await self._open(ctx, place.token)
            answer = await _ask_for_program(ctx, replayable.call, place)
            work = partial(replayable.resume, place, answer)
            outcome = await self._close_after(cache, (key, place.token), work)
        # A later call of the same step may suspend it.
        if not self._one_call_per_step and (has_paused or outcome.result.tool_calls):
            bookmarks.add(replayable.name, Bookmark("", _tools_called(outcome)), _NeverSent)
            await cache.aonce((key, ""), partial(_given, outcome))
        return outcome

    async def _start(
        self, replayable: ReplayableCall, ctx: Context, cache: ReplayCache, key: Hashable
    ) -> Reply | Paused:
        step, _ = _compat.current_step()
        question_id = hashlib.sha256(ascii((step, key)).encode()).hexdigest()
        decision = Allow() if cache.has(key) else await replayable.call.adecide()
        # Once a person has been asked, their answer counts even if the gate now allows the call.
        was_asked = self.open_question == question_id
        must_ask = not cache.has(key) and (isinstance(decision, Ask) or was_asked)
        if must_ask or not self._one_call_per_step:
            self._run.replay_caches[step] = cache
        if not must_ask:
            return await _once(cache, key, partial(replayable.start, decision))
        await self._open(ctx, question_id)
        reason = getattr(decision, "reason", "")
        answer = await _ask_about_code(ctx, question_id, replayable.call, reason)
        final = decision if isinstance(decision, Deny) else answer
        return await self._close_after(cache, key, partial(replayable.start, final))

    async def _open(self, ctx: Context, question_id: str) -> None:
        """Wait until no other question is open, and open this one."""
        # A turn that failed leaves its waiters in the Context, and this turn's answers wake them.
        if self._is_new_turn and question_id in _compat.waiters().keys() - self._asked:
            _compat.add_idle_waiter(question_id, _NeverSent)
            await ctx.wait_for_event(_NeverSent, waiter_id=f"{question_id}-over", timeout=None)
        self._asked.add(question_id)
        while self.open_question not in (None, question_id):
            await self.poller.sleep(ctx, question_id)
        self.open_question = question_id
        self._run.is_paused = True

    async def _close_after(
        self, cache: ReplayCache, key: Hashable, work: Callable[[], Awaitable[Reply | Paused]]
    ) -> Reply | Paused:
        """Act on the answer to the open question, whose waiter is retired only after that."""
        self._run.is_paused = False
        try:
            return await _once(cache, key, work)
        finally:
            self.open_question = None


async def _once(
    cache: ReplayCache, key: Hashable, work: Callable[[], Awaitable[Any]]
) -> Reply | Paused:
    """The cache keeps a pause just as it keeps a reply."""
    return await cache.aonce(key, work)


async def _given(reply: Reply) -> Reply:
    return reply


def _bookmark(call: str, outcome: Paused | Bookmark) -> Bookmark:
    if isinstance(outcome, Bookmark):
        return outcome
    _pauses[outcome.token] = outcome
    bookmark = Bookmark(outcome.token, outcome.calls_made, outcome.question.is_tools_own)
    bookmarks.add(call, bookmark, _NeverSent)
    return bookmark


def _tools_called(reply: Reply) -> str:
    counts = Counter(call.name for call in reply.result.tool_calls if call.status != "denied")
    made = ", ".join(f"{count} of {name}" for name, count in counts.items())
    return f"Its calls of tools were: {made or 'none'}."


async def _ask_about_code(ctx: Context, question_id: str, call: Call, reason: str) -> Decision:
    question = InputRequiredEvent(  # type: ignore[call-arg]  # It takes any field.
        prefix=f"{reason or 'Approval is needed'}\n{call.text}\nRun it? (yes/no) ",
        **_fields(call, reason),
    )
    waiting = _compat.Waiting(question_id, HumanResponseEvent, question, {}, _patience(call))
    return _decision(await _wait(ctx, question_id, waiting))


async def _ask_for_program(ctx: Context, call: Call, bookmark: Bookmark) -> object:
    waiter_id = bookmark.token
    paused = _pauses.get(bookmark.token)
    if paused is not None:
        waiting = _waiting_for(call, paused)
    elif (event_type := _compat.waiters().get(waiter_id)) is not None:
        # The program is gone. Its answer is still awaited, lest that reach a later question.
        waiting = _compat.Waiting(waiter_id, event_type, None, {}, _patience(call))
    else:
        return None
    event = await _wait(ctx, waiter_id, waiting)
    if not bookmark.is_tools_own:
        return _decision(event)
    is_of_other_framework = paused is not None and waiting is not paused.question.content
    return event.get("response") if is_of_other_framework and event is not None else event


def _waiting_for(call: Call, paused: Paused) -> _compat.Waiting:
    if isinstance(paused.question.content, _compat.Waiting):
        return paused.question.content
    question = _about_tool(call, paused.question)
    return _compat.Waiting(paused.token, HumanResponseEvent, question, {}, _patience(call))


def _about_tool(call: Call, question: Question) -> InputRequiredEvent:
    request = question.request
    reason = str(question.content) if question.is_tools_own else question.reason
    prompt = "Your answer:" if question.is_tools_own else "Allow it? (yes/no)"
    fields = _fields(call, reason) | {"tool": request.tool, "arguments": whole_arguments(request)}
    return InputRequiredEvent(  # type: ignore[call-arg]  # It takes any field.
        prefix=f"{request_text(request, reason)}\n{prompt} ", **fields
    )


def _fields(call: Call, reason: str) -> dict[str, Any]:
    return {
        "tool_name": call.tool.name,
        "code": call.request.code,
        "language": call.request.language,
        "arguments": dict(call.arguments),
        "reason": reason,
    }


def _patience(call: Call) -> float | None:
    # A store keeps the sandbox for as long as the answer takes.
    return None if store_of(call.tool.config, call.context.entry) else _ANSWER_SECONDS


async def _wait(ctx: Context, waiter_id: str, waiting: _compat.Waiting) -> Event | None:
    """None if nobody answers in time."""
    try:
        event = await ctx.wait_for_event(
            waiting.event_type, waiting.question, waiter_id, waiting.requirements, waiting.timeout
        )
    except TimeoutError:
        event = None
    _compat.retire_waiter(waiter_id, _NeverSent)
    return event


def _decision(event: Event | None) -> Decision:
    return _UNANSWERED if event is None else parse_answer(event.get("response"))
