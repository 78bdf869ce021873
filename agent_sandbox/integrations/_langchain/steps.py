"""What is kept for a graph's steps while they run."""

import threading
from collections import Counter
from collections.abc import Hashable

from langgraph.errors import GraphInterrupt

from agent_sandbox._agents.lru import LruCache
from agent_sandbox.integrations._langchain.approvals import StepApprovals
from agent_sandbox.integrations._langchain.marks import Entry, GraphMarks
from agent_sandbox.integrations._langchain.order import CallOrder, Pause

_interrupted: LruCache[str | None, tuple[dict[str, StepApprovals], list[Entry]]] = LruCache(1000)


class Superstep:
    """The steps that a graph runs side by side, from one checkpoint. Their calls are one batch."""

    def __init__(self, number: object, previous: "Superstep | None") -> None:
        self.number = number
        self.may_be_resumed = previous is None
        self.marks: GraphMarks = previous.marks if previous else GraphMarks()
        self.order = CallOrder()
        self.lock = threading.Lock()
        self.earlier_entries: list[Entry] | None = None
        """What the conversation showed before any of these steps ran, once it has been read."""
        self.saved_writes: list[tuple[str, str, object]] | None = None
        """What earlier attempts at these steps left in the checkpointer, once it has been read."""


class Step:
    """One attempt at one step.

    Attributes:
        call_id: The id of the tool call that the step carries out, if it has exactly one.
        entries: The marks of its calls.
        inputs: What the graph has passed to it.
    """

    def __init__(self, superstep: Superstep, namespace: str | None, inputs: object) -> None:
        self.inputs = inputs
        self.superstep = superstep
        self.namespace = namespace
        self.is_single_call = False
        self.call_id: str | None = None
        self._occurrences: Counter[Hashable] = Counter()
        self._approvals, self.entries = _interrupted.pop(namespace) or ({}, [])
        for approvals in self._approvals.values():
            approvals.start_replay()

    def count(self, call: Hashable) -> int:
        """How many times this attempt has made such a call, with this one."""
        with self.superstep.lock:
            self._occurrences[call] += 1
            return self._occurrences[call]

    def approvals(self, task: str) -> StepApprovals:
        """Each task of the functional API has its own interrupts, though they share a step."""
        with self.superstep.lock:
            if task not in self._approvals:
                self._approvals[task] = StepApprovals(task, is_single_call=self.is_single_call)
            return self._approvals[task]

    def end_tool(self, call_id: str, error: BaseException | None) -> None:
        # Where the call has the step to itself, middleware may yet use the sandbox for it.
        if self.call_id is None:
            self.superstep.order.end(call_id, self._pause(error))

    def end(self, output: object, error: BaseException | None) -> None:
        if isinstance(error, GraphInterrupt) and self._approvals:
            _interrupted.put(self.namespace, (self._approvals, self.entries))
        self.superstep.marks.write(self.entries, output)
        if self.call_id is not None:
            self.superstep.order.end(self.call_id, self._pause(error))

    def _pause(self, error: BaseException | None) -> Pause | None:
        return Pause(error, self.namespace) if isinstance(error, GraphInterrupt) else None
