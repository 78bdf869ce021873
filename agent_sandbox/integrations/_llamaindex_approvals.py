"""`Ask` as LlamaIndex's InputRequiredEvent, with each answer bound to one request."""

import asyncio
import hashlib
from collections import Counter
from collections.abc import Hashable
from contextlib import suppress

from workflows import Context
from workflows.events import HumanResponseEvent, InputRequiredEvent
from workflows.runtime.types.results import StepWorkerStateContextVar

from agent_sandbox._gate import Allow, Ask, Decision, Deny, GateRequest
from agent_sandbox._scoping.approvals import Ledger, verdict
from agent_sandbox._scoping.runs import Run

_FIRST_LOOK_SECONDS = 0.5
_LONGEST_LOOK_SECONDS = 60


class Questions:
    """One run's questions. A plain HumanResponseEvent wakes every waiter, so they take turns."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._ledgers: dict[Hashable, tuple[object, Ledger]] = {}
        self._open: str | None = None
        self._looks: Counter[str] = Counter()

    def ledger(self) -> Ledger:
        """That of the step that is running here, which is the same one in each replay."""
        attempt = StepWorkerStateContextVar.get()
        last, ledger = self._ledgers.get(_step(), (attempt, Ledger()))
        if last is not attempt:
            ledger.replay()
        self._ledgers[_step()] = attempt, ledger
        return ledger

    async def settle(
        self, ctx: Context, entry: Hashable, decision: Decision, request: GateRequest, tool: str
    ) -> Decision:
        """The decision with a person's answer in it. Until there is one, this suspends the step."""
        name = hashlib.sha256(ascii((_step(), entry)).encode()).hexdigest()
        # Once a person has been asked, their answer counts even if the gate has relented since.
        if not isinstance(decision, Ask) and self._open != name:
            return decision
        reason = "" if isinstance(decision, Allow) else decision.reason
        while self._open not in (None, name):
            await self._wait_for_turn(ctx, name)
        self._open, self._run.paused = name, True
        question = InputRequiredEvent(  # type: ignore[call-arg]  # it takes any field
            prefix=f"{reason or 'Approval is needed'}\n{request.code}\nRun it? (yes/no) ",
            tool_name=tool,
            code=request.code,
            language=request.language,
            reason=reason,
        )
        try:
            answer = await ctx.wait_for_event(HumanResponseEvent, question, waiter_id=name)
            answered = verdict(answer.get("response"))
        except TimeoutError:
            answered = Deny("nobody answered the request for approval")
        self._open, self._run.paused = None, False
        return decision if isinstance(decision, Deny) else answered

    async def _wait_for_turn(self, ctx: Context, name: str) -> None:
        """Wakes at the answer to the open question, and at times in case that came too soon."""
        looks = self._looks[name]
        seconds = min(_FIRST_LOOK_SECONDS * 2 ** min(looks, 10), _LONGEST_LOOK_SECONDS)
        with suppress(TimeoutError):
            await ctx.wait_for_event(
                HumanResponseEvent, waiter_id=f"{name}-{looks}", timeout=seconds
            )
            await asyncio.sleep(0.05)  # the step that the answer was for wakes at the same time
        self._looks[name] += 1


def _step() -> Hashable:
    state = StepWorkerStateContextVar.get().state
    return state.step_name, state.work_item_id
