"""A conversation's policy, inputs and outputs folder, as a store carries them between workers."""

import asyncio
import hashlib
import logging
import os
import tempfile
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from pydantic import BaseModel

from agent_sandbox._agents import tool_stores
from agent_sandbox._agents.narrowing import EffectivePolicy, restricted
from agent_sandbox._agents.routing import ScopePath, is_keyed
from agent_sandbox._agents.scope_memory import ScopeConfig
from agent_sandbox._bridge import in_background, in_thread
from agent_sandbox._cache.cache import section, writing_cache
from agent_sandbox._checkpoints.checkpoint import opened, signed
from agent_sandbox._checkpoints.packing import Packer
from agent_sandbox._checkpoints.page_trees import Damaged, Pack, Sha256, Tree, scan
from agent_sandbox._checkpoints.unpacking import unpack
from agent_sandbox._config.inputs import NamedInputs
from agent_sandbox._errors import SandboxError
from agent_sandbox._files.input_copies import copy_inputs
from agent_sandbox._policy import Policy
from agent_sandbox._pool.fingerprints import take_fingerprint
from agent_sandbox._store.layout import KEY, Conversation, hashed
from agent_sandbox._store.store import Store
from agent_sandbox._warnings import warn_once

logger = logging.getLogger("agent_sandbox")

_INPUT = "input"
_GRANTS = ("network", "private_hosts", "secrets", "allow_install", "allow_root")


class Turn(Protocol):
    """What this module needs of a `ScopeEntry`."""

    path: ScopePath
    keys: tuple[str, ...]
    given: ScopeConfig
    own: ScopeConfig
    given_policies: tuple[Policy, ...]
    store: Store | None
    stored: dict[str, asyncio.Task[Any]]

    def outwards(self) -> Sequence["Turn"]: ...


class _Input(BaseModel):
    tree: Sha256
    fingerprint: str | None
    """That of its source, so that an input which is passed again is not read again."""


class _Record(BaseModel):
    """A policy's dump has the names and hosts of its secrets, and never their values."""

    policies: list[dict[str, Any]] = []
    inputs: dict[str, _Input] = {}
    removed: list[str] = []
    has_outputs: bool = False
    outputs: str | None = None


@dataclass
class Settings:
    """What the scopes around a call set, with what their earlier turns stored.

    Attributes:
        restrictions: Stored policies. They may only narrow the one in force.
        inputs: The inputs that this turn passes.
        stored_inputs: The tree of each input that the store has.
        removed: The inputs that a turn has removed.
    """

    conversation: Conversation
    restrictions: list[dict[str, Any]] = field(default_factory=list)
    inputs: NamedInputs = field(default_factory=dict)
    stored_inputs: dict[str, str] = field(default_factory=dict)
    outputs: Path | None = None
    outputs_are_lost: bool = False
    removed: frozenset[str] = frozenset()

    def remove(self, names: Collection[str], *, given: Collection[str]) -> None:
        """Apply an inner scope's removals. It undoes those of the inputs that it has `given`."""
        self.removed = self.removed.difference(given).union(names)
        for name in names:
            self.inputs.pop(name, None)
            self.stored_inputs.pop(name, None)

    def restrict(self, policy: EffectivePolicy) -> EffectivePolicy:
        for stored in self.restrictions:
            try:
                policy = restricted(policy, stored)
            except (ValueError, TypeError):
                problem = "it has a policy that this release cannot read. Pass `policy` to scope()"
                raise self.conversation.objects.fault(None, problem) from None
            if any(stored.get(name) and not getattr(policy.policy, name) for name in _GRANTS):
                warn_once(
                    "A stored policy only narrows, so what an earlier turn's scope granted is not "
                    "granted in this one. Pass that `policy` to scope() on every turn."
                )
        return policy

    def fetch(self, tree: str, into: Path) -> Path | None:
        """Make a stored input again, in a new folder. None if it is damaged. Blocks."""
        objects = self.conversation.objects
        folder = self.conversation.folder
        with suppress(Damaged), writing_cache():
            into.mkdir()
            unpack(objects, folder, Tree.read(objects, folder, tree), into)
            return into / _INPUT
        objects.check_present()
        return None


async def settings_of(innermost: Turn, store: Store) -> Settings:
    """The outermost scope must have a key."""
    settings = Settings(_conversation(innermost, store))
    for entry in reversed(innermost.outwards()):
        own = entry.own
        if is_keyed(entry.path):
            _add_stored(settings, entry, await synchronize(entry, store))
            continue
        settings.remove(own.removed, given=own.inputs)
        settings.inputs |= own.inputs
        for name in own.inputs:
            settings.stored_inputs.pop(name, None)
        if own.outputs is not None or own.outputs_are_lost:
            settings.outputs = own.outputs
            settings.outputs_are_lost = own.outputs_are_lost
    return settings


async def synchronize(entry: Turn, store: Store) -> _Record:
    """Store what the turn gives, and read the rest. This happens once for each turn."""
    task = entry.stored.get(store.location)
    if task is None or (task.done() and task.exception() is not None):
        task = in_background(in_thread(_exchange, entry, store))
        entry.stored[store.location] = task
    record: _Record = task.result() if task.done() else await asyncio.shield(task)
    return record


async def store_unseen_turn(entry: Turn) -> None:
    """For a turn in which no tool was called, so that the next worker still learns of it.

    A scope need not name a store. If the process has only ever had one, that is meant. Otherwise
    it is each one that already has the conversation.
    """
    if entry.store is not None:
        await synchronize(entry, entry.store)
        return
    for store in tool_stores.in_use():
        try:
            key = _conversation(entry, store).name(KEY)
            if tool_stores.has_only_one() or await in_thread(store._objects.exists, key):
                await synchronize(entry, store)
        except SandboxError as error:
            logger.warning("The settings of scope(%r) were not stored: %s", entry.keys[-1], error)


def _add_stored(settings: Settings, entry: Turn, record: _Record) -> None:
    if record.policies != _dumps(entry):
        settings.restrictions += record.policies
    settings.remove(record.removed, given=record.inputs)
    for name, stored in record.inputs.items():
        settings.inputs.pop(name, None)
        settings.stored_inputs[name] = stored.tree
    settings.inputs |= entry.given.inputs
    if record.has_outputs:
        settings.outputs = None if record.outputs is None else Path(record.outputs)
        settings.outputs_are_lost = record.outputs is None


def _exchange(entry: Turn, store: Store) -> _Record:
    conversation = _conversation(entry, store)
    objects = conversation.objects
    objects.open()
    name = conversation.name("scopes", hashed(entry.path))
    data = objects.read(name)
    if data is None:
        objects.check_present()
    record = _parsed(conversation, name, data)
    inputs = _store_inputs(conversation, entry, store, record)
    if _updated(record, entry, inputs) != record:
        conversation.register()

        def change(data: bytes | None) -> bytes:
            return signed(name, _updated(_parsed(conversation, name, data), entry, inputs))

        record = _parsed(conversation, name, objects.update(name, change))
    entry.own.stored_turns.update((store.location, turn) for turn in entry.own.given_in.values())
    return record


def _updated(record: _Record, entry: Turn, inputs: dict[str, _Input]) -> _Record:
    """What this process remembers may be out of date, so it counts only if nothing is stored."""
    removed = entry.given.removed.union(record.removed).difference(entry.given.inputs)
    kept = {name: each for name, each in (record.inputs | inputs).items() if name not in removed}
    changes: dict[str, object] = {"inputs": kept, "removed": sorted(removed)}
    if entry.given_policies or not record.policies:
        changes["policies"] = _dumps(entry)
    outputs = entry.given.outputs or (entry.own.outputs if record.outputs is None else None)
    if outputs is not None:
        changes |= {"has_outputs": True, "outputs": str(outputs)}
    return record.model_copy(update=changes)


def _parsed(conversation: Conversation, name: str, data: bytes | None) -> _Record:
    if data is None:
        return _Record()
    try:
        record, is_trusted = opened(_Record, name, data)
    except Damaged:
        problem = f"{name} is damaged. Delete its conversation, to start that afresh"
        raise conversation.objects.fault(None, problem) from None
    # A folder is a place on the host that the guest can then write to.
    return record if is_trusted else record.model_copy(update={"outputs": None})


def _store_inputs(
    conversation: Conversation, entry: Turn, store: Store, record: _Record
) -> dict[str, _Input]:
    stored = {}
    for name, source in entry.own.inputs.items():
        if (store.location, entry.own.given_in[name]) in entry.own.stored_turns:
            continue
        if isinstance(source, Path) and not os.path.exists(source):
            continue
        earlier = record.inputs.get(name)
        fingerprint = _fingerprint(source)
        if earlier is None or fingerprint is None or fingerprint != earlier.fingerprint:
            tree = _store_input(conversation, source, earlier)
            stored[name] = _Input(tree=tree, fingerprint=fingerprint)
    return stored


def _store_input(conversation: Conversation, source: Path | bytes, earlier: _Input | None) -> str:
    objects = conversation.objects
    conversation.register()
    packs: list[Pack] = []
    if earlier is not None:
        with suppress(Damaged):
            packs += Tree.read(objects, conversation.folder, earlier.tree).pages_by_pack()
    with writing_cache(), tempfile.TemporaryDirectory(dir=section("scratch")) as temporary:
        copy = Path(temporary, "copy")
        scratch = Path(temporary, "scratch")
        scratch.mkdir()
        copy_inputs({_INPUT: source}, copy)
        # Without times, equal content has an equal name.
        found = scan({_INPUT: copy / _INPUT})
        files = {entry._replace(mtime_ns=0): path for entry, path in found.items()}
        tree = Packer(objects, conversation.folder, scratch).pack(files, packs)
    return tree.write(objects, conversation.folder)


def _fingerprint(source: Path | bytes) -> str | None:
    if isinstance(source, bytes):
        return hashlib.sha256(source).hexdigest()
    fingerprint = take_fingerprint(source)
    if fingerprint.metadata is None or fingerprint.recent_files:
        return None
    return hashed(str(source), fingerprint.metadata.hex())


def _dumps(entry: Turn) -> list[dict[str, Any]]:
    return [policy.model_dump(mode="json") for policy in entry.own.policies]


def _conversation(entry: Turn, store: Store) -> Conversation:
    return Conversation.named(store._objects, entry.keys[0])
