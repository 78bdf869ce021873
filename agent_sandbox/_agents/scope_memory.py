"""What a conversation's later turns inherit from its earlier ones.

Policies, inputs and outputs folders have a table each, so that no amount of one can push out
another. A forked child keeps all three: a policy must hold there too.
"""

import os
import threading
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from agent_sandbox._agents.routing import ScopePath
from agent_sandbox._agents.scope_table import ScopeTable
from agent_sandbox._config.inputs import NamedInputs, without
from agent_sandbox._policy import MIB, Policy

MAX_SCOPES = 100_000
MAX_INPUT_BYTES = 256 * MIB
_BYTES_PER_SCOPE = 2048
_BYTES_PER_INPUT = 512


@dataclass(frozen=True)
class ScopeConfig:
    """What a scope sets for the tools inside it.

    Attributes:
        policies: All of these hold. There are several where a key was entered inside itself.
        removed: The inputs that a turn has removed, and no later one has given again.
        given_in: For each input, the id of the entry that last passed it.
        policy_is_lost: An earlier turn set a policy that is no longer known.
        inputs_are_lost: An earlier turn gave inputs that are no longer known.
        outputs_are_lost: An earlier turn named an outputs folder that is no longer known.
        stored_turns: Each store's location and turn whose inputs that store has been given.
        records: While these are referred to, the scope's settings cannot be lost.
    """

    policies: tuple[Policy, ...] = ()
    inputs: NamedInputs = field(default_factory=dict)
    outputs: Path | None = None
    removed: frozenset[str] = frozenset()
    given_in: dict[str, str] = field(default_factory=dict)
    policy_is_lost: bool = False
    inputs_are_lost: bool = False
    outputs_are_lost: bool = False
    stored_turns: set[tuple[str, str]] = field(default_factory=set)
    records: tuple[object, ...] = ()


@dataclass
class _Inputs:
    sources: NamedInputs = field(default_factory=dict)
    given_in: dict[str, str] = field(default_factory=dict)
    has_unreported_loss: bool = False
    stored_turns: set[tuple[str, str]] = field(default_factory=set)
    removed: frozenset[str] = frozenset()


_policies: ScopeTable[tuple[Policy, ...]] = ScopeTable(MAX_SCOPES)
_inputs: ScopeTable[_Inputs] = ScopeTable(MAX_INPUT_BYTES, _BYTES_PER_SCOPE)
_outputs: ScopeTable[Path] = ScopeTable(MAX_SCOPES)
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A child must not inherit a table that another thread was changing.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def carry_over(path: ScopePath, given: ScopeConfig) -> ScopeConfig:
    """Complete what a turn gives with what earlier turns gave, and remember the result."""
    with _lock:
        policies = given.policies or _policies.get(path) or ()
        earlier = _inputs.get(path) or _Inputs(has_unreported_loss=_inputs.has_lost(path))
        inputs = _Inputs(
            without(earlier.sources, given.removed) | given.inputs,
            earlier.given_in | given.given_in,
            earlier.has_unreported_loss,
            {each for each in earlier.stored_turns if each[1] in earlier.given_in.values()},
            earlier.removed.difference(given.inputs) | given.removed,
        )
        outputs = given.outputs or _outputs.get(path)
        policy_is_lost = not policies and _policies.has_lost(path)
        outputs_are_lost = outputs is None and _outputs.has_lost(path)
        records: list[object] = []
        if policies:
            records.append(_policies.put(path, _interned(policies)))
        if inputs.sources or inputs.removed:
            records.append(_inputs.put(path, inputs, _weight(inputs)))
        if outputs is not None:
            records.append(_outputs.put(path, outputs))
    return ScopeConfig(
        policies=policies,
        inputs=inputs.sources,
        outputs=outputs,
        removed=inputs.removed,
        given_in=inputs.given_in,
        policy_is_lost=policy_is_lost,
        inputs_are_lost=inputs.has_unreported_loss,
        outputs_are_lost=outputs_are_lost,
        stored_turns=inputs.stored_turns,
        records=tuple(records),
    )


def mark_input_loss_reported(path: ScopePath) -> None:
    with _lock:
        inputs = _inputs.get(path)
        if inputs is not None:
            inputs.has_unreported_loss = False


def forget_inputs(path: ScopePath) -> None:
    with _lock:
        _inputs.forget(path)


def forget(path: ScopePath) -> None:
    """Forget a conversation, and those inside it."""
    with _lock:
        _policies.forget(path)
        _inputs.forget(path)
        _outputs.forget(path)


@lru_cache(maxsize=256)
def _interned(policies: tuple[Policy, ...]) -> tuple[Policy, ...]:
    """Most conversations have equal policies, and one object can serve them all."""
    return policies


def _weight(inputs: _Inputs) -> int:
    uploaded = sum(len(source) for source in inputs.sources.values() if isinstance(source, bytes))
    return _BYTES_PER_INPUT * (len(inputs.sources) + len(inputs.removed)) + uploaded
