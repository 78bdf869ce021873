"""One use of a sandbox from LangChain: its history, its place in a message, and its approvals."""

import hashlib
from collections.abc import AsyncIterator, Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolCall, ToolMessage
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.types import Interrupt

from agent_sandbox._agents.call_context import CallContext
from agent_sandbox._agents.history import History, Mark, OlderMarks
from agent_sandbox._agents.lru import LruCache
from agent_sandbox._agents.runs import Caller
from agent_sandbox._agents.tool_config import ToolConfig
from agent_sandbox._gevent import running_loop
from agent_sandbox._result import OutputChunk
from agent_sandbox.integrations._langchain import _compat, runs
from agent_sandbox.integrations._langchain.approvals import StepApprovals
from agent_sandbox.integrations._langchain.checkpoints import Checkpoints
from agent_sandbox.integrations._langchain.interrupts import isolated
from agent_sandbox.integrations._langchain.marks import (
    Entry,
    entries_in,
    latest,
    marks_for,
    messages_in,
)
from agent_sandbox.integrations._langchain.order import Pause
from agent_sandbox.integrations._langchain.progress import shows_a_paused_program
from agent_sandbox.integrations._langchain.steps import Step

_sandbox_tools: LruCache[tuple[str | None, str], bool] = LruCache(100_000)


def register_tools(names: Iterable[str], tool: ToolConfig) -> None:
    """Note that a model's calls of tools with these names reach this configuration's sandbox."""
    for name in names:
        # While an entry is put again, another thread could miss it.
        if not _sandbox_tools.get((name, tool.digest)):
            _sandbox_tools.put((name, tool.digest), True)


class CallSite:
    """Make it where the call is made, and make the call inside `in_turn` or `ain_turn`.

    Attributes:
        caller: Who calls, and what their conversation shows.
        entry: The scope in which their run began.
        tool_name: The tool that the step called, if the call is inside one.
        call_id: The id of the model's call of that tool.
    """

    def __init__(
        self,
        tool: ToolConfig,
        call_id: str | None = None,
        *,
        is_async: bool,
        hurried_tools: Container[str] = (),
    ) -> None:
        """`hurried_tools` would report a long wait, or an interrupt, as their own failure."""
        self._tool = tool
        self._is_async = is_async
        self._origin = origin = runs.identify(call_id)
        self._step = origin.step
        self._is_hurried = origin.tool_name in hurried_tools
        self._pause: Pause | None = None
        self._checkpoints = self._find_checkpoints()
        self._channel: str | None = None
        self._messages: Sequence[object] = ()
        if origin.is_graphs_own:
            self._channel, self._messages = _compat.read_messages(origin.config)
            if origin.tool_name is not None:
                register_tools([origin.tool_name], tool)
        self._open_calls = _open_calls(self._messages)
        self.entry = origin.entry
        self.tool_name = origin.tool_name
        self.call_id = origin.call_id
        self.caller: Caller = origin.caller
        if self._step is not None and origin.caller.run is not None:
            self.caller = replace(origin.caller, history=self._history(self._step))

    @contextmanager
    def in_turn(self, *, may_ask: bool = False) -> Iterator[None]:
        """Wait for the message's earlier calls to this sandbox, and hold up its later ones."""
        # A wait that blocked an event loop could stop the very calls that it waits for.
        earlier = [] if running_loop() else self._earlier_calls()
        with self._at_sandbox():
            if checkpoints := self._checkpoints_to_recall(may_ask or bool(earlier)):
                self._recall(checkpoints.get(checkpoints.current))
            if earlier and self._step is not None:
                order = self._step.superstep.order
                self._pause = order.wait_for(earlier, briefly=self._is_hurried)
            yield

    @asynccontextmanager
    async def ain_turn(self, *, may_ask: bool = False) -> AsyncIterator[None]:
        earlier = self._earlier_calls()
        with self._at_sandbox():
            if checkpoints := self._checkpoints_to_recall(may_ask or bool(earlier)):
                self._recall(await checkpoints.aget(checkpoints.current))
            if earlier and self._step is not None:
                order = self._step.superstep.order
                self._pause = await order.await_for(earlier, briefly=self._is_hurried)
            yield

    def pause_with_earlier_calls(self) -> None:
        """If an earlier call waits for a person, interrupt this one too, so that it runs later."""
        if self._pause is not None and self._step is not None and not self._is_hurried:
            raise self._pause.for_step(self._step.namespace)

    def pause_behind_a_program(self) -> None:
        """A call that ran now, even an approved one, would end an earlier call's paused program."""
        interrupts = self._pause.interrupt.args[0] if self._pause else ()
        if any(shows_a_paused_program(interrupt.value) for interrupt in interrupts):
            self.pause_with_earlier_calls()

    def connect(self, context: CallContext, name: str, *, streams: bool = True) -> None:
        """Give the call's host tools their own interrupts, and its output to the graph's stream."""
        provisions = context.provisions
        if provisions.tools:
            provisions.tools = {called: isolated(tool) for called, tool in provisions.tools.items()}
        writer = _compat.stream_writer(self._origin.config) if streams else None
        if writer is None:
            return
        call = {"type": "sandbox_output", "tool_call_id": self.call_id, "name": name}

        def write(chunk: OutputChunk) -> None:
            writer({**call, "stream": chunk.stream, "text": str(chunk)})

        context.stream_to(write)

    def approvals(self) -> StepApprovals:
        """Outside a graph that has a checkpointer, nobody can be asked."""
        config = self._origin.config
        cannot_interrupt = self._is_hurried or _compat.is_inside_a_host_tool(config)
        if self._step is None or cannot_interrupt or _compat.checkpointer(config) is None:
            return StepApprovals("", can_pause=False)
        # LangGraph keeps an answer that names no interrupt, and would apply it to the next one too.
        if _compat.has_answers_by_id(config) or runs.is_resumed_without_answer(config):
            _compat.drop_unaddressed_answer(config)
        task = _compat.task_id(config)
        approvals = self._step.approvals(task)
        for writer, _, value in self._step.superstep.saved_writes or ():
            if writer == task and isinstance(value, list | tuple):
                for interrupt in value:
                    if isinstance(interrupt, Interrupt):
                        approvals.recall(interrupt.value)
        return approvals

    def _history(self, step: Step) -> History:
        origin = self._origin
        history = History(source=origin.source)
        checkpoint_id = _compat.checkpoint_id(origin.config, step.namespace)
        # A batch builds on itself alone, so a long one would undo other agents' calls.
        is_shared_for_long = self._tool.per == "scope" and self._channel is None
        if checkpoint_id is None or is_shared_for_long:
            return history
        # A resumed step starts from the same checkpoint, and a step that is replayed from a fork.
        history = replace(history, batch=_digest(origin.source, checkpoint_id))
        if self._checkpoints is not None:
            call = (_compat.task_id(origin.config), _compat.attempt(origin.config), origin.call_id)
            history = replace(history, call=_digest(call, step.count(call)))
        if self._channel is None:
            return history
        superstep = step.superstep
        with superstep.lock:
            if superstep.earlier_entries is None:
                superstep.earlier_entries = superstep.marks.read(self._channel, self._messages)
        earlier = superstep.earlier_entries
        rank = earlier[-1].rank + 1 if earlier else 0
        depth = self._depth
        entries = step.entries

        def on_mark(mark: Mark) -> None:
            entries.append(Entry(mark, rank, depth))

        return replace(
            history,
            marks=marks_for(depth, earlier),
            older_marks=self._older_marks(self._channel),
            # Only while a tool call is open is a message sure to follow, and to carry the mark.
            on_mark=on_mark if self._open_calls else None,
        )

    @property
    def _depth(self) -> int:
        return len(self._origin.caller.path) - 1

    def _find_checkpoints(self) -> Checkpoints | None:
        config = self._origin.config
        if self._step is None:
            return None
        saver = _compat.checkpointer(config)
        current = _compat.checkpoint_id(config, self._step.namespace)
        if saver is None or current is None:
            return None
        namespace = _compat.graph_namespace(self._step.namespace)
        configurable = config["configurable"] | {"checkpoint_ns": namespace}
        addressed = None if namespace else config.get("metadata", {}).get("checkpoint_id")
        return Checkpoints(saver, configurable, current, addressed)

    def _older_marks(self, channel: str) -> OlderMarks | None:
        checkpoints = self._checkpoints
        if checkpoints is None:
            return None
        walk = checkpoints.aolder_marks if self._is_async else checkpoints.older_marks
        return partial(walk, channel, self._search)

    def _search(self, messages: Sequence[BaseMessage]) -> list[Mark] | None:
        marks = marks_for(self._depth, latest(entries_in(messages)))
        if any(map(self._is_own, marks)):
            return marks
        # An earlier release left no marks, and an application may have dropped them.
        has_results = any(
            isinstance(message, ToolMessage)
            and message.status == "success"
            and self._reaches_sandbox(message.name)
            for message in messages
        )
        return None if has_results and not marks else []

    def _is_own(self, mark: Mark) -> bool:
        is_same_tool = mark.tool == self._tool.name or self._tool.digest.startswith(mark.digest)
        return is_same_tool and mark.agent == self._origin.caller.path[-1]

    def _reaches_sandbox(self, tool_name: str | None) -> bool:
        return bool(_sandbox_tools.get((tool_name, self._tool.digest)))

    def _earlier_calls(self) -> list[str]:
        ids = [call["id"] for call in self._open_calls]
        if self._tool.per == "call" or ids.count(self._origin.call_id) != 1:
            return []
        earlier = self._open_calls[: ids.index(self._origin.call_id)]
        return [
            call["id"] for call in earlier if call["id"] and self._reaches_sandbox(call["name"])
        ]

    def _at_sandbox(self) -> AbstractContextManager[None]:
        call_id = self._origin.call_id
        if self._step is None or call_id is None or not self._origin.is_graphs_own:
            return nullcontext()
        return self._step.superstep.order.at_sandbox(call_id)

    def _checkpoints_to_recall(self, is_needed: bool) -> Checkpoints | None:
        if not is_needed or self._step is None:
            return None
        superstep = self._step.superstep
        is_unread = superstep.may_be_resumed and superstep.saved_writes is None
        return self._checkpoints if is_unread else None

    def _recall(self, saved: CheckpointTuple | None) -> None:
        """Learn what happened to these steps before a pause, perhaps in another process."""
        assert self._step is not None
        superstep = self._step.superstep
        writes = list(saved.pending_writes or ()) if saved else []
        for _, channel, value in writes:
            if channel == self._channel:
                for message in messages_in(value, channel):
                    if isinstance(message, ToolMessage):
                        superstep.order.end(message.tool_call_id)
        if superstep.saved_writes is None:
            superstep.saved_writes = writes


def _open_calls(messages: Sequence[object]) -> list[ToolCall]:
    """The tool calls of the model's latest message that have no result yet."""
    answered = set()
    for message in reversed(messages):
        if isinstance(message, AIMessage):
            return [call for call in message.tool_calls if call["id"] not in answered]
        if isinstance(message, ToolMessage):
            answered.add(message.tool_call_id)
    return []


def _digest(*parts: Any) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]
