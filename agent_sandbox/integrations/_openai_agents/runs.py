"""Tells which run of the OpenAI Agents SDK a call belongs to, from its spans."""

import asyncio
import json
import os
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from agents import RunContextWrapper, Span, SQLiteSession, get_current_span

from agent_sandbox._agents import runs
from agent_sandbox._agents.history import History, Mark
from agent_sandbox._agents.lease_requests import store_of
from agent_sandbox._agents.lru import LruCache
from agent_sandbox._agents.runs import APPLICATION, UNKNOWN, Caller, Run, new_id
from agent_sandbox._agents.scope import current_entry
from agent_sandbox._agents.tool_config import ToolConfig
from agent_sandbox._gate import Decision
from agent_sandbox.integrations._openai_agents import _compat, history
from agent_sandbox.integrations._progress import Progress, no_marks

_RUN_SPAN_TYPES = {"task", "agent", "turn", "function", "handoff", "guardrail"}
_LOSS_REASON = "it did not outlast the pause for approval"
_UNNAMED = "it ended with its turn, and a previous_response_id does not name a sandbox"

# A record of resume tokens that is not among these is a copy, which only a RunState makes.
_original_records: WeakSet[object] = WeakSet()
_databases_in_memory: WeakKeyDictionary[SQLiteSession, str] = WeakKeyDictionary()
# A conversation's items do not say which agent made a call. This has it by thread and label.
_callers: LruCache[tuple[str | None, str], str] = LruCache(100_000)


class Task:
    """One call of `Runner.run`. It is kept on the span that lasts as long as the call."""

    def __init__(
        self, span: Span[Any], top_span: Span[Any], context: RunContextWrapper[Any], *, nested: bool
    ) -> None:
        self.run = Run("openai-agents", nested=nested)
        self.run.id = _run_id(span)
        self.progress = Progress()
        self.decisions: dict[Hashable, Decision] = {}
        """What the gate said of calls that are about to run, so that it is asked only once."""
        conversation = _compat.runner_of(top_span)
        own_runner = conversation if span is top_span else _compat.runner_of(span)
        self._has_unseen_turns = own_runner.previous_response_id is not None
        self._told: set[tuple[str, str]] = set()
        # A RunState may have passed through a client, so it is never asked for the thread.
        self._thread = _thread(conversation)
        self._database = _database(conversation.session)
        is_on_server = conversation.conversation_id is not None
        self._session = None if is_on_server or span is not top_span else conversation.session
        self._transcripts: dict[str, history.Transcript] = {}
        self._context = context
        self._token = new_id()
        self._stored: _compat.ResumeTokens | None = None
        self._is_resumed = False
        if _compat.resume_probe.passes():
            self._stored = _compat.ResumeTokens(context)
            self._exchange_token(self._stored)
        _compat.on_finish(span, self._finish)
        vars(span)["agent_sandbox_task"] = self

    async def with_history(
        self, caller: Caller, tool: ToolConfig, call_id: str, arguments: object
    ) -> Caller:
        """The caller, with what its conversation shows at a call with this id and arguments."""
        await self.read_history(tool)
        caller = self.between_calls(caller, tool)
        batch = self.progress.batches.pop(call_id, None)
        label = history.label(call_id, arguments)
        _callers.put((caller.thread, label), caller.path[-1])
        call = None if batch is None else call_id
        shown = replace(caller.history, label=label, batch=batch, call=call, on_mark=self._add_mark)
        return replace(caller, history=shown)

    async def read_history(self, tool: ToolConfig) -> None:
        if tool.digest not in self._transcripts:
            transcript = await history.read(tool, self._context.turn_input, self._session)
            self._transcripts[tool.digest] = transcript

    def between_calls(self, caller: Caller, tool: ToolConfig) -> Caller:
        """The caller, with what its conversation shows. Only `read_history` reads its session."""
        thread = self._thread
        # Only a store asks for ids that are unique. Without one, each database may repeat them.
        if thread is not None and store_of(tool, current_entry()) is None:
            thread += self._database
        transcript = self._transcripts.get(tool.digest) or history.of(self._context.turn_input)
        agent = caller.path[-1]
        self._tell_of_unseen_turns(agent, tool)
        labels = transcript.labels(tool)
        own_labels = [name for name in labels if _callers.get((thread, name)) in (None, agent)]
        shown = History(
            marks=self.progress.marks,
            older_marks=no_marks if transcript.is_whole or self._has_own_sandbox() else None,
            # An agent that has only seen others' calls must learn that its sandbox is new.
            labels=labels if not own_labels or tool.per == "scope" else own_labels,
            source=thread,
        )
        return replace(caller, thread=thread, durable_id=self.progress.id, history=shown)

    def _tell_of_unseen_turns(self, agent: str, tool: ToolConfig) -> None:
        """Only OpenAI's server has the earlier turns, so any of them may have run code."""
        if not self._has_unseen_turns or tool.per == "call" or not self._has_own_sandbox():
            return
        is_told = (agent, tool.digest) in self._told
        self._told.add((agent, tool.digest))
        marks = self.progress.marks
        has_called = any(m.agent == agent and tool.digest.startswith(m.digest) for m in marks)
        if not is_told and not has_called:
            self.run.loss_reason = _UNNAMED

    def _has_own_sandbox(self) -> bool:
        """Whether the sandbox began with this run, so that the run's marks are all there are."""
        entry = current_entry()
        is_named = self._thread is not None or (entry is not None and bool(entry.keys))
        return not (self.run.is_top and is_named)

    def _add_mark(self, mark: Mark) -> None:
        self.progress.add(mark)
        self._save()

    def _save(self) -> None:
        if self._stored is not None:
            # Runs that share a context cannot tell whose progress a RunState should get.
            is_alone = self._stored.tokens == [self._token]
            self._stored.progress[:] = [json.dumps(self.progress.to_json())] if is_alone else []

    def _exchange_token(self, stored: _compat.ResumeTokens) -> None:
        """Go on from the run that a RunState was made of, and leave a new token in its place."""
        if stored.record not in _original_records and (stored.tokens or stored.progress):
            self._is_resumed = True
            self._resume(stored)
            stored.tokens.clear()
        _original_records.add(stored.record)
        stored.tokens.append(self._token)
        self._save()

    def _resume(self, stored: _compat.ResumeTokens) -> None:
        # Several tokens mean that runs shared one context, so none identifies this run.
        is_live = len(stored.tokens) == 1 and self.run.resume(stored.tokens[0])
        progress = _parse(stored.progress) if len(stored.tokens) <= 1 else None
        if progress is not None:
            self.progress = progress
        elif not is_live:
            self.run.loss_reason = _LOSS_REASON

    def _finish(self, has_failed: bool) -> None:
        stored = self._stored
        waiting = [] if has_failed else _compat.unfinished_calls(self._context)
        for call_id in waiting:
            # Each run that resumes this one gets the same batch, so a store runs the call once.
            self.progress.batch_of(call_id)
        self._save()
        if waiting and self.run.agents:
            self.run.is_paused = True
            self.run.allow_resume(self._token)
        else:
            self.run.end()
        if not waiting and stored is not None and self._token in stored.tokens:
            stored.tokens.remove(self._token)
        if stored is not None and self._is_resumed:
            _original_records.discard(stored.record)


def _parse(texts: list[str]) -> Progress | None:
    try:
        (text,) = texts
        return Progress.from_json(json.loads(text))
    except (ValueError, RecursionError):
        return None


def _thread(conversation: _compat.Runner) -> str | None:
    name = conversation.conversation_id
    if name is None:
        # A session that lives on OpenAI's server raises until it has been used.
        with suppress(ValueError):
            name = getattr(conversation.session, "session_id", None)
    return str(name) if name else None


def _database(session: object) -> str:
    """What tells a SQLiteSession from another one with the same id."""
    while inner := getattr(session, "underlying_session", None):
        session = inner
    if not isinstance(session, SQLiteSession):
        return ""
    if str(session.db_path) in (":memory:", ""):
        return " in " + _databases_in_memory.setdefault(session, new_id())
    return f" in {os.path.abspath(session.db_path)} {session.messages_table}"


class _Place(NamedTuple):
    """The spans of the agents around a call, and those of their runs, from the innermost."""

    agent_spans: list[Span[Any]]
    task_spans: list[Span[Any]]
    is_nested: bool


def identify(context: RunContextWrapper[Any] | None = None) -> tuple[Caller, Task | None]:
    """Without a context, a run that has no Task yet must be on the running loop."""
    place = _place()
    if isinstance(place, Caller):
        return place, None
    own_span = place.task_spans[0]
    task = _task_of(own_span)
    if task is None:
        context = context or _compat.runner_of(own_span).context_wrapper
        if context is None:
            return UNKNOWN, None
        task = Task(own_span, place.task_spans[-1], context, nested=place.is_nested)
    note_loop()
    path = tuple(span.span_data.name for span in reversed(place.agent_spans))
    run_ids = tuple(_run_id(span) for span in reversed(place.task_spans))
    return Caller(task.run, path, run_ids=run_ids), task


def current_runner(loop: asyncio.AbstractEventLoop | None = None) -> _compat.Runner:
    place = _place()
    if isinstance(place, Caller):
        return _compat.Runner()
    return _compat.runner_of(place.task_spans[0], loop)


def note_loop() -> None:
    """A blocking tool runs on another thread, from which nothing else leads to its run's loop."""
    place = _place()
    if isinstance(place, _Place):
        vars(place.task_spans[0]).setdefault("agent_sandbox_loop", asyncio.get_running_loop())


def loop_of_run() -> asyncio.AbstractEventLoop | None:
    place = _place()
    if isinstance(place, Caller):
        return None
    return getattr(place.task_spans[0], "agent_sandbox_loop", None)


def caller_outside_runs() -> Caller | None:
    """None if the caller is an agent that can be identified."""
    place = _place()
    return place if isinstance(place, Caller) else None


def _place() -> _Place | Caller:
    if not _compat.spans_probe.passes():
        return APPLICATION if get_current_span() is None else UNKNOWN
    chain, is_complete = _compat.span_chain()
    spans = [span for span in chain if span.span_data.type in _RUN_SPAN_TYPES]
    if is_complete and not spans:
        return APPLICATION
    types = [span.span_data.type for span in spans]
    if "agent" not in types or "task" in types[: types.index("agent")]:
        return UNKNOWN
    agent_spans = []
    task_spans = []
    for index, span in enumerate(spans):
        if types[index] == "agent":
            agent_spans.append(span)
            # With `include_task_and_turn_spans` off there is no task, and the agent stands in.
            has_task = types[index + 1 : index + 2] == ["task"]
            task_spans.append(spans[index + 1] if has_task else span)
    own_span = task_spans[0]
    if not is_complete and own_span is chain[-1]:
        # Its span has finished, so the run is over.
        return UNKNOWN
    return _Place(agent_spans, task_spans, not is_complete or own_span is not spans[-1])


def _task_of(span: Span[Any]) -> Task | None:
    return getattr(span, "agent_sandbox_task", None)


def _run_id(span: Span[Any]) -> str:
    """A sub-agent may need its parent's id before the parent has called a tool and has a Task."""
    task = _task_of(span)
    if task is not None:
        return task.run.id
    run_id: str = vars(span).setdefault("agent_sandbox_id", new_id())
    return run_id


def track_if_resumed(context: RunContextWrapper[Any]) -> None:
    """A resumed run has to close its sandboxes even if it never calls a tool again."""
    if _compat.has_resume_tokens(context):
        identify(context)


def _is_inside_a_run() -> bool:
    chain, _ = _compat.span_chain()
    return any(span.span_data.type in _RUN_SPAN_TYPES for span in chain)


runs.frameworks["openai-agents"] = _is_inside_a_run
