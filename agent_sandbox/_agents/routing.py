"""Decides which sandbox a call reaches.

`route` is a pure function: it reads only its argument, and changes nothing. Its keys hold only
strings, so they can be stored. A conversation's key is the same in every process.
"""

import json
from typing import Literal, NamedTuple, Self

Per = Literal["agent", "call", "scope"]
HolderKind = Literal["call", "scope", "application", "conversation", "thread", "run"]
Problem = Literal["no scope", "unknown agent"]

ScopePath = tuple[str, ...]
"""One segment for each scope, from the outermost. `child_path` makes them."""

# Every segment has one of these prefixes, so no key can be mistaken for a generated id.
_KEYED = "key:"
_KEYLESS = "id:"


def child_path(parent: ScopePath, key: str | None, entry_id: str) -> ScopePath:
    """The path of a scope inside `parent`. One without a key is named by its random `entry_id`."""
    if key is None:
        return (*parent, _KEYLESS + entry_id)
    segment = _KEYED + key
    # A key that is entered again directly inside itself names the same conversation.
    if parent and parent[-1] == segment:
        return parent
    return (*parent, segment)


def scope_keys(path: ScopePath) -> tuple[str, ...]:
    """The keys in a path, as the application gave them."""
    return tuple(segment.removeprefix(_KEYED) for segment in path if segment.startswith(_KEYED))


class SandboxKey(NamedTuple):
    """Two calls reach the same sandbox only if their keys are equal.

    Attributes:
        scope: The scopes around the call.
        kind: What holds the sandbox within those scopes.
        holder: Which one of that kind it is.
        tool: The digest of the tool's configuration.
    """

    scope: ScopePath
    kind: HolderKind
    holder: tuple[str, ...]
    tool: str

    def to_json(self) -> str:
        # With escapes, a pair of lone surrogates would be read back as a different string.
        return json.dumps(self, ensure_ascii=False)

    @classmethod
    def from_json(cls, text: str) -> Self:
        scope, kind, holder, tool = json.loads(text)
        return cls(tuple(scope), kind, tuple(holder), tool)

    @property
    def is_held_by_scope(self) -> bool:
        return self.kind in ("scope", "application")

    def loss_key(self) -> "SandboxKey":
        """What stays the same if the holder calls again after a scope without a key has ended."""
        if self.is_held_by_scope:
            return self
        keyed = tuple(segment for segment in self.scope if segment.startswith(_KEYED))
        return SandboxKey(keyed, self.kind, self.holder, self.tool)


class StoredName(NamedTuple):
    """Where a store keeps a sandbox: under a conversation's key, and its holder within that."""

    key: str
    holder: tuple[object, ...]


def is_keyed(path: ScopePath) -> bool:
    """Whether every scope in the path has a key, so that a later turn can enter it again."""
    return all(segment.startswith(_KEYED) for segment in path)


def stored_name(key: SandboxKey, thread: str | None, durable_id: str | None) -> StoredName | None:
    """None for a sandbox that no other process could name.

    A scope without a key keeps one user from another, so a key inside it names no conversation.
    """
    holder: tuple[str | None, ...] = key.holder
    if key.kind == "thread":
        own_name = key.holder[0]
    elif key.kind == "run" and durable_id is not None:
        own_name = thread or durable_id
        holder = (thread, durable_id, key.holder[-1])
    elif key.kind in ("conversation", "scope", "application") and is_keyed(key.scope):
        own_name = ""
    else:
        return None
    keys = scope_keys(key.scope)
    is_under_a_key = bool(key.scope) and is_keyed(key.scope[:1])
    return StoredName(keys[0] if is_under_a_key else own_name, (keys, key.kind, holder))


class AgentFacts(NamedTuple):
    """What routing needs to know of the agent that calls.

    Attributes:
        name: The agent's name. It repeats across users, so it is never a key by itself.
        run_id: The random id of the agent's run.
        thread: The framework's own name for the conversation, if it has one.
        is_top: Whether the application started the run, and not another agent.
        run_has_ended: Whether the run is over.
        has_run_sandbox: Whether the agent already has a sandbox that ends with this run.
        conversation_is_taken: Whether another active run of this agent holds the conversation's
            sandbox in this entry of the scope.
    """

    name: str
    run_id: str
    thread: str | None = None
    is_top: bool = True
    run_has_ended: bool = False
    has_run_sandbox: bool = False
    conversation_is_taken: bool = False


class CallFacts(NamedTuple):
    """All that routing needs to know of a call.

    Attributes:
        call_id: A random id, which names a sandbox that serves this call alone.
        tool: The digest of the tool's configuration.
        per: The tool's `per` option.
        scope: The scopes around the call.
        scope_has_ended: Whether one of them has no key and has been left.
        agent: The agent that calls, or None if the application does.
        is_unknown: Whether an agent calls that cannot be identified.
    """

    call_id: str
    tool: str
    per: Per = "agent"
    scope: ScopePath = ()
    scope_has_ended: bool = False
    agent: AgentFacts | None = None
    is_unknown: bool = False


class Route(NamedTuple):
    """A key, and the problem that forced a temporary sandbox on the call, if there was one."""

    key: SandboxKey
    problem: Problem | None = None


def route(call: CallFacts) -> Route:
    """Choose the sandbox for a call. In any doubt, the call gets a temporary one."""
    if call.per == "call" or call.scope_has_ended:
        return _temporary(call)
    if call.per == "scope":
        return _held_by(call, "scope") if call.scope else _temporary(call, "no scope")
    if call.is_unknown:
        return _temporary(call, "unknown agent")
    agent = call.agent
    if agent is None:
        return _held_by(call, "application") if call.scope else _temporary(call)
    if agent.run_has_ended:
        return _temporary(call)
    if agent.is_top and not agent.has_run_sandbox:
        if call.scope and call.scope[-1].startswith(_KEYED):
            if not agent.conversation_is_taken:
                return _held_by(call, "conversation", agent.name)
        elif agent.thread is not None:
            return _held_by(call, "thread", agent.thread, agent.name)
    return _held_by(call, "run", agent.run_id, agent.name)


def _held_by(call: CallFacts, kind: HolderKind, *holder: str) -> Route:
    return Route(SandboxKey(call.scope, kind, holder, call.tool))


def _temporary(call: CallFacts, problem: Problem | None = None) -> Route:
    return Route(_held_by(call, "call", call.call_id).key, problem)
