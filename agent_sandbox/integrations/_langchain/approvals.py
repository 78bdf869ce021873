"""`Ask` as LangGraph's interrupt, with each answer bound to the request that was shown."""

import hashlib
from collections.abc import Hashable
from dataclasses import dataclass

from langgraph.errors import GraphInterrupt
from langgraph.types import interrupt

from agent_sandbox._agents.approvals import ReplayCache, parse_answer
from agent_sandbox._gate import Ask, Decision, Deny

_IDS = "approval_ids"


@dataclass
class _Question:
    """`id` names the call that it is about. `payload` is None if another process asked it."""

    id: str
    payload: dict[str, object] | None
    answer: object = None


class StepApprovals(ReplayCache):
    """The approvals that one step of a graph has asked for.

    LangGraph matches answers to a step's interrupts by their order alone. Parallel calls in one
    step arrive in any order, so whichever arrives first replays the interrupts in the order in
    which they were first raised. Each interrupt lists that order, for any process that resumes it.
    """

    def __init__(self, task: str, *, can_pause: bool = True, is_single_call: bool = False) -> None:
        super().__init__()
        self._task = task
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

    def recall(self, payload: object) -> None:
        """Take the questions from the step's last interrupt, as its checkpointer has it."""
        ids = payload.get(_IDS) if isinstance(payload, dict) else None
        # A sub-agent's interrupt is stored with its parent's step too.
        if not isinstance(ids, list) or not ids or not str(ids[-1]).startswith(f"{self._task}:"):
            return
        assert isinstance(payload, dict)
        with self.lock:
            if self._answered == 0 and self._interrupt is None:
                self._questions = [_Question(str(question_id), None) for question_id in ids]
                self._questions[-1].payload = payload

    def resolve(self, key: Hashable, decision: Decision, payload: dict[str, object]) -> Decision:
        """Combine the gate's decision with a person's answer. Interrupts until there is one."""
        question_id = f"{self._task}:{hashlib.sha256(ascii(key).encode()).hexdigest()[:32]}"
        reason = decision.reason if isinstance(decision, Ask) else ""
        own = _Question(question_id, {"type": "tool_approval", **payload, "description": reason})
        with self.lock:
            self._check_not_paused()
            question = next((asked for asked in self._questions if asked.id == own.id), None)
            if question is not None:
                self._collect_answers(self._questions.index(question) + 1, own)
            elif isinstance(decision, Ask) and self._can_pause:
                question = self._ask(own)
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

    def _ask(self, own: _Question) -> _Question:
        self._collect_answers(len(self._questions), own)
        while True:
            question = _Question(own.id, own.payload)
            self._questions.append(question)
            self._collect_answers(len(self._questions), own)
            # A new question already has an answer, to a question of which there is no record. If
            # the step can hold other calls, the answer may be meant for one of them, so ask again.
            if self._is_single_call:
                return question
            question.id = ""

    def _collect_answers(self, count: int, own: _Question) -> None:
        while self._answered < count:
            question = self._questions[self._answered]
            # LangGraph shows a payload only if it has no answer, as after going back in time.
            shown = own if question.payload is None else question
            ids = [earlier.id for earlier in self._questions[: self._answered]]
            try:
                question.answer = interrupt({**(shown.payload or {}), _IDS: [*ids, shown.id]})
            except GraphInterrupt as raised:
                self._questions[self._answered :] = [shown]
                self._interrupt = raised
                raise
            self._answered += 1
