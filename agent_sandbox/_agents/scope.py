"""`scope()`: a boundary that no sandbox crosses, with a policy, inputs and outputs of its own."""

import threading
from collections import deque
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from weakref import WeakValueDictionary

from agent_sandbox._bridge import arun, run
from agent_sandbox._config.arguments import SandboxConfig, StrPath
from agent_sandbox._config.inputs import Inputs, NamedInputs
from agent_sandbox._errors import InvalidArgumentError
from agent_sandbox._policy import MIB, Policy
from agent_sandbox._pool.claim import ScopeId
from agent_sandbox._pool.leases import end_scope
from agent_sandbox._pool.narrowing import Limits, narrowed
from agent_sandbox._pool.recent import Recent
from agent_sandbox._result import Result

_MAX_RESULTS = 100
_MAX_RESULT_BYTES = 64 * MIB
_BYTES_FOR_A_FILE = 1024
_REMEMBERED_BYTES = 256 * MIB
_BYTES_TO_REMEMBER_ONE = 4096
_EXITED = "its scope ended"


@dataclass(frozen=True)
class Terms:
    """What a scope names. A conversation's carry over to its next turn."""

    policy: Policy | None = None
    inputs: NamedInputs = field(default_factory=dict)
    versions: dict[str, object] = field(default_factory=dict)
    outputs: Path | None = None

    def updated(self, later: "Terms") -> "Terms":
        return Terms(
            later.policy or self.policy,
            self.inputs | later.inputs,
            self.versions | later.versions,
            later.outputs or self.outputs,
        )


# By scope, for as long as a turn or a sandbox refers to them, and after that while there is room.
_in_use: WeakValueDictionary[ScopeId, Terms] = WeakValueDictionary()
_remembered: Recent[ScopeId, Terms] = Recent(_REMEMBERED_BYTES)


class Turn:
    """One entry into a scope."""

    def __init__(self, scope: "Scope", outer: "Turn | None") -> None:
        self.scope, self.outer = scope, outer
        self.id = _id_under(outer, scope.key)
        self.own = scope._terms if scope.key is None else _carried_over(self.id, scope._terms)
        self.terms: Terms = outer.terms.updated(self.own) if outer else self.own
        self.limits: Limits = narrowed(outer.limits if outer else None, self.own.policy or Policy())
        self.path = tuple(key for key in self.id if isinstance(key, str))
        self.exited = self.used = False
        self.top_runs: dict[str, object] = {}
        """By agent name, the run that has the conversation's sandbox in this turn."""

    def outwards(self) -> list["Turn"]:
        return [self, *self.outer.outwards()] if self.outer else [self]

    def is_closed(self) -> bool:
        return any(turn.exited and turn.scope.key is None for turn in self.outwards())


_current: ContextVar[Turn | None] = ContextVar("agent_sandbox.scope", default=None)
current_turn = _current.get


class Scope:
    """Made by `scope()`, and used in a `with` or `async with` statement."""

    def __init__(self, key: str | None, terms: Terms) -> None:
        self.key, self._terms = key, terms
        self._open: list[Turn] = []
        self._id: ScopeId | None = None
        self._results: deque[Result] = deque()
        self._result_bytes = 0
        self._lock = threading.Lock()

    @property
    def results(self) -> list[Result]:
        """The latest results of tools beneath this scope, oldest first: up to 100, or 64 MiB."""
        with self._lock:
            return list(self._results)

    def close(self) -> None:
        """End the sandboxes beneath this scope, and forget the conversation."""
        run(end_scope(self._forget(), None))

    async def aclose(self) -> None:
        await arun(end_scope(self._forget(), None))

    def __enter__(self) -> Self:
        turn = Turn(self, _current.get())
        self._open.append(turn)
        self._id = turn.id
        _current.set(turn)
        return self

    def __exit__(self, *_: object) -> None:
        if turn := self._leave():
            run(end_scope(turn.id, _EXITED))

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        if turn := self._leave():
            await arun(end_scope(turn.id, _EXITED))

    def __repr__(self) -> str:
        return "scope()" if self.key is None else f"scope({self.key!r})"

    def _leave(self) -> Turn | None:
        """Returns the turn if it has sandboxes to close."""
        # A generator or a fixture may leave in another context than it entered in.
        if turn := self._turn_here():
            _current.set(turn.outer)
        turn = turn or self._open[0]
        self._open.remove(turn)
        turn.exited = True
        return turn if self.key is None and turn.used else None

    def _turn_here(self) -> Turn | None:
        turns = current.outwards() if (current := _current.get()) else []
        return next((turn for turn in turns if turn in self._open), None)

    def _forget(self) -> ScopeId:
        turn = self._turn_here()
        own = turn.id if turn else self._id or _id_under(_current.get(), self.key)
        _remembered.forget(lambda other: other[: len(own)] == own)
        for other in list(_in_use):
            if other[: len(own)] == own:
                _in_use.pop(other, None)
        return own

    def _record(self, result: Result) -> None:
        with self._lock:
            self._results.append(result)
            self._result_bytes += _size(result)
            while len(self._results) > (
                _MAX_RESULTS if self._result_bytes <= _MAX_RESULT_BYTES else 1
            ):
                self._result_bytes -= _size(self._results.popleft())


def scope(
    key: str | None = None,
    *,
    policy: Policy | None = None,
    inputs: Inputs | None = None,
    outputs: StrPath | None = None,
) -> Scope:
    """Keep the sandboxes of the tools called inside apart from all others.

    Without a key they close on exit. With one, this is a turn of a conversation: the top agent
    finds its state again under that key, so keep keys unique to a user. `policy` narrows the
    enclosing scope's and the tools', `inputs` add to theirs, and `outputs` replaces theirs.
    """
    if key is not None and not (isinstance(key, str) and key):
        raise InvalidArgumentError(f"A scope's key must be a string that is not empty: {key!r}.")
    checked = SandboxConfig.of(policy, inputs=inputs, outputs=outputs)
    return Scope(key, Terms(policy, checked.inputs, _versions(checked.inputs), checked.outputs))


def _id_under(outer: Turn | None, key: str | None) -> ScopeId:
    above = outer.id if outer else ()
    if key is None:
        return (*above, object())
    return above if above[-1:] == (key,) else (*above, key)  # entered twice, it is one conversation


def _carried_over(scope_id: ScopeId, named: Terms) -> Terms:
    terms = (_remembered.get(scope_id) or _in_use.get(scope_id) or Terms()).updated(named)
    if terms != Terms():
        held = sum(len(source) for source in terms.inputs.values() if isinstance(source, bytes))
        _remembered.put(scope_id, terms, _BYTES_TO_REMEMBER_ONE + held)
        _in_use[scope_id] = terms
    return terms


def _versions(inputs: NamedInputs) -> dict[str, object]:
    def version(source: Path | bytes) -> object:
        if isinstance(source, bytes):
            return source
        status = source.stat()
        return source, status.st_ino, status.st_size, status.st_mtime_ns

    return {name: version(source) for name, source in inputs.items()}


def _size(result: Result) -> int:
    """All of it that the guest can make large."""
    error = (result.error.message, result.error.traceback) if result.error else ()
    texts = [result.text, result.stdout, result.stderr, result.value or "", *error]
    texts += [file.path for file in result.files]
    return (
        sum(len(text) * (1 if text.isascii() else 4) for text in texts)
        + sum(len(display.data) for display in result.displays)
        + _BYTES_FOR_A_FILE * len(result.files)
    )
