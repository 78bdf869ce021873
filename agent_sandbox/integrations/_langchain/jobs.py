"""Carries out one use of a sandbox in a step that may pause, before it or in the middle of it."""

from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

from langgraph.errors import GraphInterrupt

from agent_sandbox._gate import Approved, Decision, Deny
from agent_sandbox.integrations._langchain.approvals import StepApprovals
from agent_sandbox.integrations._langchain.calls import CallSite
from agent_sandbox.integrations._langchain.progress import Waiting


@dataclass(frozen=True)
class Job:
    """Each replay of the step makes it again, and it goes on from where it had got to.

    Attributes:
        key: Names it in every replay.
        approval_key: Names what a person approves. Several jobs may share that.
        payload: What the person is shown.
    """

    site: CallSite
    approvals: StepApprovals
    key: Hashable
    approval_key: Hashable
    payload: dict[str, object]

    def carry_out(
        self,
        decide: Callable[[], Decision],
        start: Callable[[Decision], object],
        resume: Callable[[object, object, object], object],
    ) -> Any:
        """Returns what `start` or `resume` did, once that is not `Paused`; or else a `Reply`."""

        def noting(work: Callable[..., object], *arguments: object) -> object:
            return self._note(work(*arguments))

        outcome: object = self._progress()
        if outcome is None:
            decision = self._resolve(decide())
            outcome = self.approvals.once(self.key, partial(noting, start, decision))
        while isinstance(outcome, Waiting):
            token, answer = self.approvals.answer(self.key, outcome)
            go_on = partial(noting, resume, token, answer, outcome.calls_made)
            outcome = self.approvals.once((self.key, outcome.token), go_on)
        return outcome

    async def acarry_out(
        self,
        decide: Callable[[], Awaitable[Decision]],
        start: Callable[[Decision], Awaitable[object]],
        resume: Callable[[object, object, object], Awaitable[object]],
    ) -> Any:
        async def noting(work: Callable[..., Awaitable[object]], *arguments: object) -> object:
            return self._note(await work(*arguments))

        try:
            outcome: object = self._progress()
            if outcome is None:
                decision = self._resolve(await decide())
                outcome = await self.approvals.aonce(self.key, partial(noting, start, decision))
            while isinstance(outcome, Waiting):
                token, answer = self.approvals.answer(self.key, outcome)
                go_on = partial(noting, resume, token, answer, outcome.calls_made)
                outcome = await self.approvals.aonce((self.key, outcome.token), go_on)
        except GraphInterrupt:
            # An async step ends at its first exception, even if other calls are still running.
            await self.approvals.wait_for_replies()
            raise
        return outcome

    def _progress(self) -> object:
        progress = self.approvals.progress_of(self.key)
        if progress is None:
            self.site.pause_behind_a_program()
        return progress

    def _resolve(self, decision: Decision) -> Decision:
        decision = self.approvals.resolve(self.approval_key, decision, self.payload)
        # LangGraph would forget a person's answer if the call paused now, and ask them again.
        if not isinstance(decision, Approved | Deny):
            self.site.pause_with_earlier_calls()
        return decision

    def _note(self, outcome: object) -> object:
        return self.approvals.note(self.key, outcome, self.payload["tool_call_id"])
