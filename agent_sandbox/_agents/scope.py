"""`scope()`: a boundary that no sandbox crosses, with a policy, inputs and outputs of its own."""

import asyncio
import logging
import os
import threading
from collections import deque
from collections.abc import Coroutine, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from agent_sandbox._agents import scope_memory, tool_stores
from agent_sandbox._agents.additions import Additions
from agent_sandbox._agents.narrowing import EffectivePolicy, narrowed
from agent_sandbox._agents.routing import ScopePath, child_path, is_keyed, scope_keys
from agent_sandbox._agents.runs import Run
from agent_sandbox._agents.scope_memory import ScopeConfig
from agent_sandbox._agents.tool_config import checked_sandbox
from agent_sandbox._bridge import arun, run
from agent_sandbox._client.capture import OnOutput
from agent_sandbox._config.arguments import StrPath, callback
from agent_sandbox._config.inputs import InputsOfTurn, NamedInputs, split_removals, without
from agent_sandbox._config.options import SandboxConfig
from agent_sandbox._errors import InvalidArgumentError
from agent_sandbox._policy import MIB, Policy
from agent_sandbox._pool.leases import close_group
from agent_sandbox._pool.request import Group
from agent_sandbox._result import Result
from agent_sandbox._sandbox.handle import Handle
from agent_sandbox._sandbox.sandbox import Sandbox
from agent_sandbox._store.store import Store

logger = logging.getLogger("agent_sandbox")

_MAX_RESULTS = 100
_MAX_RESULT_BYTES = 64 * MIB
_BYTES_PER_OUTPUT_FILE = 1024
_SCOPE_ENDED = "its scope ended"


def scope_group(path: ScopePath) -> Group:
    """The pools' name for all the sandboxes inside a scope."""
    return ("scope", *path)


class ScopeEntry:
    """One `with` block of a scope, combined with the blocks around it.

    For a scope with a key, this is one turn of the conversation.
    """

    def __init__(self, scope: "Scope", outer: "ScopeEntry | None") -> None:
        self.id = os.urandom(16).hex()
        self.scope = scope
        self.outer = outer
        self.path: ScopePath = child_path(outer.path if outer else (), scope.key, self.id)
        self.keys = scope_keys(self.path)
        self.has_exited = False
        self.has_sandboxes = False
        self.conversation_runs: dict[str, Run] = {}
        """By agent name, the run that holds the conversation's sandbox in this entry."""
        self.store: Store | None = scope._store or (outer.store if outer else None)
        self.stored: dict[str, asyncio.Task[Any]] = {}
        """By a store's location, the exchange of this turn's settings with that store."""
        self.given = scope._config
        self.additions: Additions = scope._additions
        self.own_sandbox: Sandbox | None = scope._own_sandbox
        self.descriptions: dict[object, str] = {}
        """For each tool whose description has been read in this entry, that description."""

        own = replace(scope._config, given_in=dict.fromkeys(scope._config.inputs, self.id))
        if outer is not None and outer.path == self.path:
            # A key inside itself only narrows, so later turns must inherit both policies.
            own = replace(own, policies=outer.given_policies + own.policies)
        self.given_policies: tuple[Policy, ...] = own.policies
        if scope.key is not None:
            own = scope_memory.carry_over(self.path, own)
            _warn_of_losses(scope, own)
        self.own = own
        """What this scope sets, with what this process remembers of its earlier turns."""
        first, *others = own.policies or (Policy(),)
        self.policy: EffectivePolicy = narrowed(outer.policy if outer else None, first)
        for policy in others:
            self.policy = narrowed(self.policy, policy)
        self.groups: tuple[Group, ...] = (scope_group(self.path),)
        self.inputs: NamedInputs = own.inputs
        self.removed: frozenset[str] = own.removed
        self.given_in: dict[str, str] = own.given_in
        self.outputs: Path | None = own.outputs
        self.policy_is_lost: bool = own.policy_is_lost
        self.inputs_are_lost: bool = own.inputs_are_lost
        self.outputs_are_lost: bool = own.outputs_are_lost
        self.records: tuple[object, ...] = own.records
        if outer is not None:
            self._inherit(outer)

    def outwards(self) -> list["ScopeEntry"]:
        """This entry, then those around it."""
        return [self, *self.outer.outwards()] if self.outer else [self]

    def has_ended(self) -> bool:
        """Whether a scope without a key, this one or one around it, has been left."""
        return any(entry.has_exited and entry.scope.key is None for entry in self.outwards())

    def has_settings_to_store(self) -> bool:
        """Whether the turn gave something that a store may need, and that no call has stored."""
        given = self.given
        if self.stored or not is_keyed(self.path):
            return False
        has_settings = bool(given.policies or given.inputs or given.removed or given.outputs)
        return has_settings and (self.store is not None or bool(tool_stores.in_use()))

    def _inherit(self, outer: "ScopeEntry") -> None:
        self.additions = outer.additions.then(self.additions)
        if outer.path == self.path:
            self.own_sandbox = self.own_sandbox or outer.own_sandbox
        self.groups += outer.groups
        self.records += outer.records
        self.inputs = without(outer.inputs, self.removed) | self.inputs
        self.removed |= outer.removed.difference(self.inputs)
        self.given_in = outer.given_in | self.given_in
        self.policy_is_lost |= outer.policy_is_lost
        self.inputs_are_lost |= outer.inputs_are_lost
        if self.outputs is None and not self.outputs_are_lost:
            self.outputs = outer.outputs
            self.outputs_are_lost = outer.outputs_are_lost


_current: ContextVar[ScopeEntry | None] = ContextVar("agent_sandbox.scope", default=None)
current_entry = _current.get


class Scope:
    """A boundary around the sandboxes of the tools that are called inside it.

    `scope()` makes one. Use it in a `with` or `async with` statement.

    Attributes:
        key: The name of the conversation, or None for a scope that ends on exit.
    """

    def __init__(
        self,
        key: str | None,
        config: ScopeConfig,
        store: Store | None = None,
        additions: Additions | None = None,
        own_sandbox: Sandbox | None = None,
    ) -> None:
        self.key = key
        self._additions = additions or Additions()
        self._own_sandbox = own_sandbox
        self._latest_handle: Handle | None = None
        self._sandbox = own_sandbox
        self._store = store
        self._config = config
        self._open_entries: list[ScopeEntry] = []
        self._latest_path: ScopePath | None = None
        self._results: deque[Result] = deque()
        self._result_bytes = 0
        self._lock = threading.Lock()

    @property
    def results(self) -> list[Result]:
        """The latest results of tools inside this scope, oldest first: up to 100, or 64 MiB."""
        with self._lock:
            return list(self._results)

    @property
    def sandbox(self) -> Sandbox | None:
        """The sandbox that the top agent last used inside this scope. The pool still owns it."""
        with self._lock:
            handle = self._latest_handle
            if handle is None:
                return self._sandbox
            if self._sandbox is None or self._sandbox._session is not handle.session:
                self._sandbox = Sandbox._with(handle)
            return self._sandbox

    def close(self) -> None:
        """End the sandboxes inside this scope, and forget its policy, inputs and outputs.

        What a store has of the conversation stays there, until `Store.delete`.
        """
        run(close_group(self._forget()))

    async def aclose(self) -> None:
        """The async form of `close`."""
        await arun(close_group(self._forget()))

    def __enter__(self) -> Self:
        entry = ScopeEntry(self, _current.get())
        self._open_entries.append(entry)
        self._latest_path = entry.path
        _current.set(entry)
        return self

    def __exit__(self, *_: object) -> None:
        ending = self._leave()
        if ending is not None:
            run(ending)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        ending = self._leave()
        if ending is not None:
            await arun(ending)

    def __repr__(self) -> str:
        return "scope()" if self.key is None else f"scope({self.key!r})"

    def _leave(self) -> Coroutine[Any, Any, None] | None:
        """Returns what the core must then do, if anything."""
        entry = self._entry_in_context()
        if entry is None:
            # A generator or a fixture may leave in another context than it entered in.
            entry = self._open_entries[0]
        else:
            _current.set(entry.outer)
        self._open_entries.remove(entry)
        entry.has_exited = True
        if self.key is not None:
            return _store_turn(entry) if entry.has_settings_to_store() else None
        # Nothing can enter the scopes inside this one again.
        scope_memory.forget(entry.path)
        return close_group(scope_group(entry.path), _SCOPE_ENDED) if entry.has_sandboxes else None

    def _entry_in_context(self) -> ScopeEntry | None:
        current = _current.get()
        for entry in current.outwards() if current else ():
            if entry in self._open_entries:
                return entry
        return None

    def _forget(self) -> Group:
        path = self._path()
        scope_memory.forget(path)
        return scope_group(path)

    def _path(self) -> ScopePath:
        """Where this scope is open, or else where it last was, or else where it would be."""
        entry = self._entry_in_context()
        if entry is not None:
            return entry.path
        if self._latest_path is not None:
            return self._latest_path
        outer = _current.get()
        return child_path(outer.path if outer else (), self.key, "never entered")

    def _note_use(self, handle: Handle, own_sandbox: Sandbox | None) -> None:
        with self._lock:
            self._latest_handle = handle
            self._sandbox = own_sandbox or self._sandbox

    def _record(self, result: Result) -> None:
        with self._lock:
            self._results.append(result)
            self._result_bytes += _size(result)
            while len(self._results) > 1 and self._has_too_many_results():
                self._result_bytes -= _size(self._results.popleft())

    def _has_too_many_results(self) -> bool:
        return len(self._results) > _MAX_RESULTS or self._result_bytes > _MAX_RESULT_BYTES


def scope(
    key: str | None = None,
    *,
    policy: Policy | None = None,
    inputs: InputsOfTurn | None = None,
    outputs: StrPath | None = None,
    store: Store | StrPath | None = None,
    env: Mapping[str, str] | None = None,
    setup: str | None = None,
    tools: Iterable[object] | None = None,
    on_output: OnOutput | None = None,
    sandbox: Sandbox | None = None,
) -> Scope:
    """Keep the sandboxes of the tools that are called inside apart from all others.

    Args:
        key: The name of a conversation, which must be unique to a user. Each entry is then one
            turn: the top agent finds its state again, and the policy, inputs and outputs of
            earlier turns still apply. Without a key, the sandboxes close on exit.
        policy: Narrows the policies of the enclosing scopes and of the tools.
        inputs: Files to show under /inputs, besides those of the enclosing scopes and the tools.
            A name that maps to None is removed.
        outputs: A host folder that replaces that of the enclosing scopes and the tools.
        store: A `Store` or its location. It replaces that of the enclosing scopes and the tools.
        env: Environment variables, besides theirs. A later turn inherits none of the arguments
            from here on.
        setup: Python source that each new interpreter runs, after theirs.
        tools: Host tools that the code may call, besides theirs.
        on_output: A function that gets each `OutputChunk` as code runs.
        sandbox: Your own sandbox, for the top agent. It stays yours to close.

    Returns:
        A context manager, for `with` or `async with`.

    Raises:
        InvalidArgumentError: If an argument is invalid.
        FileError: If an input does not exist.

    A nested scope is named by all the scopes around it, so `scope("research")` under `scope("ann")`
    is not the one under `scope("bob")`. A scope without a key also closes the sandboxes of
    conversations and paused runs inside it. If runs of one agent overlap inside one `with`, the
    first has the conversation's sandbox and the others have their own.

    **A later turn** may add, replace or remove inputs, and change a secret's value or the limits on
    host tools, without losing state. Without a store, any other change of policy gets a different
    sandbox. An environment variable stays set for as long as the sandbox lasts.

    **Inputs are copies.** The first call in each `with` block, and in each run of an agent, copies
    again those of the tool's and this turn's inputs that have changed on the host. An earlier
    turn's input stays as it was until you pass it again. If an input is deleted from the host, a
    sandbox keeps its copy. A new sandbox starts without it, and the model is told. A file that the
    code has open keeps its old content. If open files hold every version of `/inputs`, the call
    runs with the earlier inputs, the model is told to close its files, and the next call tries
    again.

    **A secret's new value** is used from the turn's first call, also on open connections, and the
    old value stays masked. Its name, hosts and header must stay the same. A tool that is made again
    with a new value takes over the sandbox in a later turn, if the tool and its agent keep their
    names. Tools with different values never share a live sandbox if they are called in one turn, or
    if both existed before its first call.

    **The tool's description** is written anew inside each scope, with what the scope adds and
    without what its policy hides. A model that was bound to the tool outside any scope keeps the
    old description, and its first reply says what has changed. That description names the tool's
    own `inputs`, so put files with private names on a scope. A description does not read a store,
    so pass an input and the `policy` that hides it in the same turn.

    **The process can forget** the settings of a conversation that has no sandbox. It keeps the most
    recently used, and logs a warning when a turn needs one that it dropped. Pass them on every turn
    to be independent of these limits:

    - `policy`, for 100,000 scopes. Calls are then denied until you pass a policy again, even an
      empty one, or `close()` that scope.
    - `inputs`, up to 256 MiB, counting those given as bytes. The model is then told that earlier
      files are gone.
    - `outputs`, for 100,000 scopes. No file is then copied to the host, and the model is told.

    Dropped keys are recorded in a Bloom filter, so after millions a new key can be mistaken for
    one.
    """
    if key is not None and not (isinstance(key, str) and key):
        raise InvalidArgumentError(f"A scope's key must be a string that is not empty: {key!r}.")
    added, removed = split_removals(inputs)
    checked = SandboxConfig.of(
        policy, inputs=added, outputs=outputs, store=store, env=env, setup=setup, tools=tools
    )
    policies = () if policy is None else (policy,)
    config = ScopeConfig(policies, checked.inputs, checked.outputs, removed)
    additions = Additions.of(checked, callback("on_output", on_output))
    return Scope(key, config, checked.store, additions, checked_sandbox(sandbox))


async def _store_turn(entry: ScopeEntry) -> None:
    # A program without a store does not pay for this import.
    from agent_sandbox._agents import stored_scopes

    await stored_scopes.store_unseen_turn(entry)


def _warn_of_losses(scope: Scope, config: ScopeConfig) -> None:
    arguments = {
        "policy": config.policy_is_lost,
        "inputs": config.inputs_are_lost,
        "outputs": config.outputs_are_lost,
    }
    lost = [name for name, is_lost in arguments.items() if is_lost]
    if lost:
        logger.warning(
            "%r was unused for so long that this process has dropped its earlier %s. "
            "Pass that to scope() on every turn, or close() the scope to start afresh.",
            scope,
            " and ".join(lost),
        )


def _size(result: Result) -> int:
    """The bytes in all the parts of a result that the guest can make large."""
    texts = [result.text, result.stdout, result.stderr, result.value or ""]
    if result.error:
        texts += [result.error.message, result.error.traceback]
    texts += [file.path for file in result.files]
    texts += [str(call.arguments) for call in result.tool_calls]
    text_bytes = sum(len(text) * (1 if text.isascii() else 4) for text in texts)
    display_bytes = sum(len(display.data) for display in result.displays)
    raw_bytes = len(result.raw_stdout or b"")
    return text_bytes + raw_bytes + display_bytes + _BYTES_PER_OUTPUT_FILE * len(result.files)
