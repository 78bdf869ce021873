"""`Ask` as LangGraph's interrupt, with each answer bound to the request that was shown."""

from collections.abc import Hashable
from dataclasses import dataclass

from langgraph.errors import GraphInterrupt
from langgraph.types import interrupt

from agent_sandbox._agents.approvals import Ledger, verdict
from agent_sandbox._gate import Ask, Decision, Deny


@dataclass
class _Question:
    entry: Hashable
    shown: dict[str, object]
    answer: object = None


class Questions(Ledger):
    """LangGraph matches answers to a step's interrupts by their order alone.

    Calls that run side by side in one step come in any order, so whichever comes first replays
    the interrupts in the order in which they were first raised.
    """

    def __init__(self, *, can_pause: bool = True, alone: bool = False) -> None:
        super().__init__()
        self._can_pause, self._alone = can_pause, alone
        self._asked: list[_Question] = []
        self.attempt = object()
        self._answered = 0
        self._pause: GraphInterrupt | None = None

    def replay(self) -> None:
        self.attempt = object()
        self._answered, self._pause = 0, None

    def settle(self, entry: Hashable, decision: Decision, shown: dict[str, object]) -> Decision:
        """The decision with a person's answer in it. Raises the interrupt until there is one."""
        with self.lock:
            self._check_not_paused()
            question = next((asked for asked in self._asked if asked.entry == entry), None)
            if question is not None:
                self._collect(self._asked.index(question) + 1)
            elif isinstance(decision, Ask) and self._can_pause:
                question = self._ask(entry, shown | {"description": decision.reason})
            else:
                return decision
        return decision if isinstance(decision, Deny) else verdict(question.answer)

    async def asettle(
        self, entry: Hashable, decision: Decision, shown: dict[str, object]
    ) -> Decision:
        try:
            return self.settle(entry, decision, shown)
        except GraphInterrupt:
            await self.quiet()  # an async step ends at its first exception, with calls in flight
            raise

    def _check_not_paused(self) -> None:
        """Once one call has paused the step, those that have not begun wait for the replay."""
        if self._pause is not None:
            raise GraphInterrupt(*self._pause.args)

    def _ask(self, entry: Hashable, shown: dict[str, object]) -> _Question:
        self._collect(len(self._asked))
        while True:
            self._asked.append(question := _Question(entry, {"type": "tool_approval", **shown}))
            self._collect(len(self._asked))
            # An answer to a question that another process asked. If the step may hold other
            # calls, it may be theirs, so ask again.
            if self._alone:
                return question
            question.entry = object()

    def _collect(self, count: int) -> None:
        while self._answered < count:
            question = self._asked[self._answered]
            try:
                question.answer = interrupt(question.shown)
            except GraphInterrupt as pause:
                self._pause = pause
                raise
            self._answered += 1
