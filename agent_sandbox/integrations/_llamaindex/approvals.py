"""`Ask` as LlamaIndex's InputRequiredEvent, with each answer bound to one request.

A plain HumanResponseEvent wakes every waiter of a run, even one that it has woken before, until
that waiter's step is over. So a run has one question open at a time, and retires each waiter.
"""

import hashlib
from collections.abc import Awaitable, Callable

from workflows import Context
from workflows.events import Event, HumanResponseEvent, InputRequiredEvent

from agent_sandbox._agents.approvals import ReplayCache, parse_answer
from agent_sandbox._agents.lease_requests import store_of
from agent_sandbox._agents.replies import Reply
from agent_sandbox._agents.runs import Run
from agent_sandbox._agents.tool import Call
from agent_sandbox._gate import Allow, Ask, Decision, Deny
from agent_sandbox.integrations._llamaindex import _compat
from agent_sandbox.integrations._llamaindex.order import Poller

_ANSWER_SECONDS = 2000


# Stored Contexts name this class, so it must stay in this module.
class _NeverSent(Event):
    """Waiting for this sleeps without holding one of a step's few workers."""


class RunApprovals:
    """The approvals that one run of a workflow asks for."""

    def __init__(self, run: Run, *, one_call_per_step: bool) -> None:
        self._run = run
        self._one_call_per_step = one_call_per_step
        self.open_question: str | None = None
        self.poller = Poller(_NeverSent)

    async def decide_and_finish(
        self, call: Call, ctx: Context, finish: Callable[[Decision], Awaitable[Reply]]
    ) -> Reply:
        """Until a person has answered, this suspends the step, which later runs from its top."""
        step, attempt = _compat.current_step()
        cache = self._run.replay_caches.get(step) or ReplayCache()
        key = cache.call_key(call.request, attempt=attempt)
        question_id = hashlib.sha256(ascii((step, key)).encode()).hexdigest()
        decision = Allow() if cache.has(key) else await call.adecide()
        # Once a person has been asked, their answer counts even if the gate now allows the call.
        was_asked = self.open_question == question_id
        must_ask = not cache.has(key) and (isinstance(decision, Ask) or was_asked)
        if must_ask or not self._one_call_per_step:
            self._run.replay_caches[step] = cache
        if not must_ask:
            return await cache.aonce(key, lambda: finish(decision))
        await self._open(ctx, question_id)
        answer = await _ask(ctx, question_id, call, getattr(decision, "reason", ""))
        self._run.is_paused = False
        final = decision if isinstance(decision, Deny) else answer
        try:
            return await cache.aonce(key, lambda: finish(final))
        finally:
            self.open_question = None

    async def _open(self, ctx: Context, question_id: str) -> None:
        """Wait until no other question is open, and open this one."""
        while self.open_question not in (None, question_id):
            await self.poller.sleep(ctx, question_id)
        self.open_question = question_id
        self._run.is_paused = True


async def _ask(ctx: Context, question_id: str, call: Call, reason: str) -> Decision:
    question = InputRequiredEvent(  # type: ignore[call-arg]  # It takes any field.
        prefix=f"{reason or 'Approval is needed'}\n{call.request.code}\nRun it? (yes/no) ",
        tool_name=call.tool.name,
        code=call.request.code,
        language=call.request.language,
        reason=reason,
    )
    # A store keeps the sandbox for as long as the answer takes.
    seconds = None if store_of(call.tool.config, call.context.entry) else _ANSWER_SECONDS
    answer: Decision
    try:
        event = await ctx.wait_for_event(
            HumanResponseEvent, question, waiter_id=question_id, timeout=seconds
        )
        answer = parse_answer(event.get("response"))
    except TimeoutError:
        answer = Deny("nobody answered the request for approval")
    _compat.retire_waiter(question_id, _NeverSent)
    return answer
