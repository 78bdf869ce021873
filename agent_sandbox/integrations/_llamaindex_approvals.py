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
from workflows.runtime.types.results import AddWaiter, StepWorkerStateContextVar

from agent_sandbox._agents.approvals import Ledger, verdict
from agent_sandbox._agents.replies import Reply
from agent_sandbox._agents.runs import Run
from agent_sandbox._agents.tool import Call
from agent_sandbox._gate import Allow, Ask, Decision, Deny

_FIRST_LOOK_SECONDS = 0.1
_LONGEST_LOOK_SECONDS = 5


class _NeverSent(Event):
    """To wait for this is to sleep without holding one of a step's few workers."""


class Questions:
    def __init__(self, run: Run, *, one_call_a_step: bool) -> None:
        self._run, self._one_call_a_step = run, one_call_a_step
        self._open: str | None = None
        self._looks: Counter[str] = Counter()
        self._id = os.urandom(8).hex()

    async def carry_out(self, call: Call, ctx: Context, tool: str) -> Reply:
        """Until a person has answered, this suspends the step, which later runs from its top."""
        attempt = StepWorkerStateContextVar.get()
        step = attempt.state.step_name, attempt.state.work_item_id
        ledger = self._run.ledgers.get(step) or Ledger()
        entry = ledger.entry(call, attempt=attempt)
        name = hashlib.sha256(ascii((step, entry)).encode()).hexdigest()
        decision = Allow() if ledger.has(entry) else await call.visit.adecide(call.request)
        # Once a person has been asked, their answer counts even if the gate has relented since.
        asks = not ledger.has(entry) and (isinstance(decision, Ask) or self._open == name)
        if asks or not self._one_call_a_step:
            self._run.ledgers[step] = ledger
        if not asks:
            return await ledger.aonce(entry, lambda: call.afinish(decision))
        await self._take_turn(ctx, name)
        answer = await _ask(ctx, name, call, getattr(decision, "reason", ""), tool)
        self._run.paused = False
        try:
            final = decision if isinstance(decision, Deny) else answer
            return await ledger.aonce(entry, lambda: call.afinish(final))
        finally:
            self._open = None

    async def _take_turn(self, ctx: Context, name: str) -> None:
        while self._open not in (None, name):
            looks = self._looks[name]
            with suppress(TimeoutError):
                await ctx.wait_for_event(
                    _NeverSent,
                    waiter_id=f"{name}-{self._id}-{looks}",
                    requirements={"name": name},  # with any, a restored run tries the step again
                    timeout=min(_FIRST_LOOK_SECONDS * (looks + 1), _LONGEST_LOOK_SECONDS),
                )
            self._looks[name] += 1
        self._open, self._run.paused = name, True


async def _ask(ctx: Context, name: str, call: Call, reason: str, tool: str) -> Decision:
    question = InputRequiredEvent(  # type: ignore[call-arg]  # it takes any field
        prefix=f"{reason or 'Approval is needed'}\n{call.request.code}\nRun it? (yes/no) ",
        tool_name=tool,
        code=call.request.code,
        language=call.request.language,
        reason=reason,
    )
    try:
        event = await ctx.wait_for_event(HumanResponseEvent, question, waiter_id=name)
        answer = verdict(event.get("response"))
    except TimeoutError:
        answer = Deny("nobody answered the request for approval")
    # Before the order to delete the waiter, which takes effect only if the step completes.
    retired: AddWaiter[Event] = AddWaiter(waiter_id=name, event_type=_NeverSent, timeout=None)
    StepWorkerStateContextVar.get().returns.return_values.insert(-1, retired)
    return answer
