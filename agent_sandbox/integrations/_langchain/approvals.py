"""`Ask` as LangGraph's interrupt, with each answer bound to the request that was shown."""

from collections.abc import Hashable
from dataclasses import dataclass

from langgraph.errors import GraphInterrupt
from langgraph.types import interrupt

from agent_sandbox._agents.approvals import ReplayCache, parse_answer
from agent_sandbox._gate import Ask, Decision, Deny


@dataclass
class _Question:
    call_key: Hashable
    payload: dict[str, object]
    answer: object = None


class StepApprovals(ReplayCache):
    """The approvals that one step of a graph has asked for.

    LangGraph matches answers to a step's interrupts by their order alone. Parallel calls in one
    step arrive in any order, so whichever arrives first replays the interrupts in the order in
    which they were first raised.
    """

    def __init__(self, *, can_pause: bool = True, is_single_call: bool = False) -> None:
        super().__init__()
        self.attempt = object()
        self._can_pause = can_pause
        self._is_single_call = is_single_call
        self._questions: list[_Question] = []
        self._answered = 0
        self._interrupt: GraphInterrupt | None = None

    def start_replay(self) -> None:
        self.attempt = object()
        self._answered = 0
        self._interrupt = None

    def resolve(self, key: Hashable, decision: Decision, payload: dict[str, object]) -> Decision:
        """Combine the gate's decision with a person's answer. Interrupts until there is one."""
        with self.lock:
            self._check_not_paused()
            question = next((asked for asked in self._questions if asked.call_key == key), None)
            if question is not None:
                self._collect_answers(self._questions.index(question) + 1)
            elif isinstance(decision, Ask) and self._can_pause:
                question = self._ask(key, payload | {"description": decision.reason})
            else:
                return decision
        return decision if isinstance(decision, Deny) else parse_answer(question.answer)

    async def aresolve(
        self, key: Hashable, decision: Decision, payload: dict[str, object]
    ) -> Decision:
        try:
            return self.resolve(key, decision, payload)
        except GraphInterrupt:
            # An async step ends at its first exception, even if other calls are still running.
            await self.wait_for_replies()
            raise

    def _check_not_paused(self) -> None:
        """Once one call has paused the step, those that have not begun wait for the replay."""
        if self._interrupt is not None:
            raise GraphInterrupt(*self._interrupt.args)

    def _ask(self, key: Hashable, payload: dict[str, object]) -> _Question:
        self._collect_answers(len(self._questions))
        while True:
            question = _Question(key, {"type": "tool_approval", **payload})
            self._questions.append(question)
            self._collect_answers(len(self._questions))
            # A new question already has an answer, so another process asked it. If the step can
            # hold other calls, the answer may be meant for one of them, so ask again.
            if self._is_single_call:
                return question
            question.call_key = object()

    def _collect_answers(self, count: int) -> None:
        while self._answered < count:
            question = self._questions[self._answered]
            try:
                question.answer = interrupt(question.payload)
            except GraphInterrupt as raised:
                self._interrupt = raised
                raise
            self._answered += 1
