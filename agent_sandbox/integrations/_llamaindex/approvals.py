"""`Ask` as LlamaIndex's InputRequiredEvent, with each answer bound to one request.

A plain HumanResponseEvent wakes every waiter of a run, even one that it has woken before, until
that waiter's step is over. So a run has one question open at a time, and retires each waiter.
"""

import hashlib
import os
from collections import Counter
from contextlib import suppress

from workflows import Context
from workflows.events import Event, HumanResponseEvent, InputRequiredEvent

from agent_sandbox._agents.approvals import ReplayCache, parse_answer
from agent_sandbox._agents.replies import Reply
from agent_sandbox._agents.runs import Run
from agent_sandbox._agents.tool import Call
from agent_sandbox._gate import Allow, Ask, Decision, Deny
from agent_sandbox.integrations._llamaindex import _compat

_FIRST_POLL_SECONDS = 0.1
_MAX_POLL_SECONDS = 5


class _NeverSent(Event):
    """Waiting for this sleeps without holding one of a step's few workers."""


class RunApprovals:
    """The approvals that one run of a workflow asks for."""

    def __init__(self, run: Run, *, one_call_per_step: bool) -> None:
        self._run = run
        self._one_call_per_step = one_call_per_step
        self._open_question: str | None = None
        self._polls: Counter[str] = Counter()
        self._id = os.urandom(8).hex()

    async def decide_and_finish(self, call: Call, ctx: Context, tool: str) -> Reply:
        """Until a person has answered, this suspends the step, which later runs from its top."""
        step, attempt = _compat.current_step()
        cache = self._run.replay_caches.get(step) or ReplayCache()
        key = cache.call_key(call.request, attempt=attempt)
        question_id = hashlib.sha256(ascii((step, key)).encode()).hexdigest()
        decision = Allow() if cache.has(key) else await call.adecide()
        # Once a person has been asked, their answer counts even if the gate now allows the call.
        was_asked = self._open_question == question_id
        must_ask = not cache.has(key) and (isinstance(decision, Ask) or was_asked)
        if must_ask or not self._one_call_per_step:
            self._run.replay_caches[step] = cache
        if not must_ask:
            return await cache.aonce(key, lambda: call.afinish(decision))
        await self._open(ctx, question_id)
        answer = await _ask(ctx, question_id, call, getattr(decision, "reason", ""), tool)
        self._run.is_paused = False
        final = decision if isinstance(decision, Deny) else answer
        try:
            return await cache.aonce(key, lambda: call.afinish(final))
        finally:
            self._open_question = None

    async def _open(self, ctx: Context, question_id: str) -> None:
        """Wait until no other question is open, and open this one."""
        while self._open_question not in (None, question_id):
            polls = self._polls[question_id]
            with suppress(TimeoutError):
                await ctx.wait_for_event(
                    _NeverSent,
                    waiter_id=f"{question_id}-{self._id}-{polls}",
                    # A restored run tries the step again only if its waiter has requirements.
                    requirements={"name": question_id},
                    timeout=min(_FIRST_POLL_SECONDS * (polls + 1), _MAX_POLL_SECONDS),
                )
            self._polls[question_id] += 1
        self._open_question = question_id
        self._run.is_paused = True


async def _ask(ctx: Context, question_id: str, call: Call, reason: str, tool: str) -> Decision:
    question = InputRequiredEvent(  # type: ignore[call-arg]  # It takes any field.
        prefix=f"{reason or 'Approval is needed'}\n{call.request.code}\nRun it? (yes/no) ",
        tool_name=tool,
        code=call.request.code,
        language=call.request.language,
        reason=reason,
    )
    answer: Decision
    try:
        event = await ctx.wait_for_event(HumanResponseEvent, question, waiter_id=question_id)
        answer = parse_answer(event.get("response"))
    except TimeoutError:
        answer = Deny("nobody answered the request for approval")
    _compat.retire_waiter(question_id, _NeverSent)
    return answer
