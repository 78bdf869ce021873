"""`Ask` as LangGraph's interrupt, with each answer bound to the request that was shown."""

import hashlib
from collections.abc import Hashable
from dataclasses import dataclass

from langgraph.errors import GraphInterrupt
from langgraph.types import interrupt

from agent_sandbox._agents.approvals import ReplayCache, parse_answer
from agent_sandbox._agents.pauses import Paused
from agent_sandbox._agents.replies import Reply
from agent_sandbox._gate import Ask, Decision, Deny
from agent_sandbox.integrations._langchain.progress import (
    RECORDS,
    Record,
    Waiting,
    from_record,
    to_record,
    waiting_for,
)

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
    It also lists the programs that have called host tools, which must never be started again.
    """

    def __init__(self, task: str, *, can_pause: bool = True, is_single_call: bool = False) -> None:
        super().__init__()
        self._task = task
        self.attempt = object()
        self.can_pause = can_pause
        self._is_single_call = is_single_call
        self._questions: list[_Question] = []
        self._answered = 0
        self._interrupt: GraphInterrupt | None = None
        self._progress: dict[str, Waiting | Reply] = {}
        # An interrupt holds this very dictionary, so it also has calls that end after it is raised.
        self._records: dict[str, Record] = {}

    def start_replay(self) -> None:
        self.attempt = object()
        self._answered = 0
        self._interrupt = None
        self._records = dict(self._records)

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
                for call, record in payload.get(RECORDS, {}).items():
                    if self._records.get(call) != record and not self._has_ended(call):
                        self._records[call] = record
                        self._progress[call] = from_record(record)

    def resolve(self, key: Hashable, decision: Decision, payload: dict[str, object]) -> Decision:
        """Combine the gate's decision with a person's answer. Interrupts until there is one."""
        reason = decision.reason if isinstance(decision, Ask) else ""
        shown = {"type": "tool_approval", **payload, "description": reason}
        own = _Question(self._id_of(key), shown)
        with self.lock:
            self._check_not_paused()
            question = next((asked for asked in self._questions if asked.id == own.id), None)
            if question is not None:
                self._collect_answers(self._questions.index(question) + 1, own)
            elif isinstance(decision, Ask) and self.can_pause:
                is_only_one = self._is_single_call and not self._questions
                question = self._ask(own, takes_any_answer=is_only_one)
            else:
                return decision
        return decision if isinstance(decision, Deny) else parse_answer(question.answer)

    def progress_of(self, key: Hashable) -> Waiting | Reply | None:
        """How far an earlier attempt got with this call, if its code has called a host tool."""
        call = self._id_of(key)
        with self.lock:
            if self._has_ended(call):
                self._check_not_paused()
                # Otherwise the step's next interrupt would get one of this call's answers.
                own = [n for n, asked in enumerate(self._questions) if asked.id.startswith(call)]
                self._collect_answers(max(own, default=-1) + 1, _Question("", None))
            return self._progress.get(call)

    def note(self, key: Hashable, outcome: object, call_id: object) -> object:
        """Keep what a start or a resumption has led to. `Paused` is returned as `Waiting`."""
        call = self._id_of(key)
        if isinstance(outcome, Paused):
            outcome = waiting_for(outcome, call_id)
        if not isinstance(outcome, Waiting | Reply):
            return outcome
        with self.lock:
            if isinstance(outcome, Waiting) or outcome.result.tool_calls or call in self._progress:
                self._progress[call] = outcome
                self._records[call] = to_record(outcome)
        return outcome

    def answer(self, key: Hashable, waiting: Waiting) -> tuple[str | None, object]:
        """The token and the answer to resume a program with. Interrupts until there is one."""
        question_id = f"{self._id_of(key)}:{waiting.token}"
        own = _Question(question_id if waiting.payload is not None else "", waiting.payload)
        with self.lock:
            self._check_not_paused()
            question = next((asked for asked in self._questions if asked.id == question_id), None)
            if question is not None:
                self._collect_answers(self._questions.index(question) + 1, own)
            elif waiting.payload is not None:
                question = self._ask(own, takes_any_answer=False)
            else:
                # Its question was never shown, and is known only to the process that had it.
                return None, None
        answer = question.answer if waiting.is_tools_own else parse_answer(question.answer)
        return waiting.token, answer

    def _id_of(self, key: Hashable) -> str:
        return f"{self._task}:{hashlib.sha256(ascii(key).encode()).hexdigest()[:32]}"

    def _has_ended(self, call: str) -> bool:
        return isinstance(self._progress.get(call), Reply)

    def _check_not_paused(self) -> None:
        """Once one call has paused the step, those that have not begun wait for the replay."""
        if self._interrupt is not None:
            raise GraphInterrupt(*self._interrupt.args)

    def _ask(self, own: _Question, *, takes_any_answer: bool) -> _Question:
        self._collect_answers(len(self._questions), own)
        while True:
            question = _Question(own.id, own.payload)
            self._questions.append(question)
            self._collect_answers(len(self._questions), own)
            # A new question already has an answer, to a question of which there is no record. If
            # the step can hold other calls, the answer may be meant for one of them, so ask again.
            if takes_any_answer:
                return question
            question.id = ""

    def _collect_answers(self, count: int, own: _Question) -> None:
        while self._answered < count:
            question = self._questions[self._answered]
            # LangGraph shows a payload only if it has no answer, as after going back in time.
            shown = own if question.payload is None else question
            ids = [earlier.id for earlier in self._questions[: self._answered]]
            kept = {_IDS: [*ids, shown.id], RECORDS: self._records}
            try:
                question.answer = interrupt({**(shown.payload or {}), **kept})
            except GraphInterrupt as raised:
                self._questions[self._answered :] = [shown]
                self._interrupt = raised
                raise
            self._answered += 1
