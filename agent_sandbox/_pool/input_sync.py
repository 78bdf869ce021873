"""Keeps a long-lived sandbox's /inputs in step with the host. Runs on the core."""

import asyncio
import logging
import os
from collections import deque
from collections.abc import Collection, Hashable, Mapping
from pathlib import Path

from agent_sandbox._bridge import in_thread
from agent_sandbox._config.inputs import NamedInputs
from agent_sandbox._files.input_updates import InputsDoNotFit
from agent_sandbox._pool.fingerprints import Fingerprint, has_changed, take_fingerprint
from agent_sandbox._sandbox.session import Session

logger = logging.getLogger("agent_sandbox")

# Callers that share a sandbox alternate, and each has a revision of its own.
_MAX_REVISIONS = 64


class InputSync:
    """The host's files are examined once for each revision, so most calls cost nothing."""

    def __init__(self, session: Session) -> None:
        self.missing: list[str] = []
        """The inputs that were deleted from the host before this sandbox had a copy."""
        self.outdated: list[str] = []
        """The inputs whose replacements were deleted from the host before they were copied."""
        self._session = session
        self._examined: NamedInputs = {}
        self._copied: NamedInputs = {}
        self._given_in: dict[str, str] = {}
        self._fingerprints: dict[str, Fingerprint] = {}
        self._revisions: deque[Hashable] = deque(maxlen=_MAX_REVISIONS)
        self._lock = asyncio.Lock()

    def is_current(self, inputs: NamedInputs, revision: Hashable) -> bool:
        return revision in self._revisions and inputs.items() <= self._examined.items()

    def has_copied(self, name: str, source: Path | bytes) -> bool:
        """Whether the sandbox holds what `source` held when it was last examined."""
        is_known = isinstance(source, bytes) or name in self._fingerprints
        return is_known and self._copied.get(name) == source

    async def update(
        self,
        inputs: NamedInputs,
        revision: Hashable,
        given_in: Mapping[str, str],
        current_turns: Collection[str],
    ) -> None:
        """Copy in what is new or has changed.

        `given_in` names the turn that passed each input. What a past turn passed is copied once
        and not read again, since the application may have reused its path for another user.
        """
        async with self._lock:
            if self.is_current(inputs, revision):
                return
            due = {
                name: source
                for name, source in inputs.items()
                if not self._is_final(name, given_in.get(name), current_turns)
            }
            deleted = await self._copy_changes(due)
            if deleted is None:
                return
            self._examined |= inputs
            self._revisions.append(revision)
            for name in due.keys() - deleted:
                self._given_in[name] = given_in.get(name, "")
            self.missing = [name for name in deleted if name not in self._copied]
            self.outdated = [
                name for name in deleted if self._copied.get(name, due[name]) != due[name]
            ]

    async def add_fetched(self, inputs: NamedInputs) -> bool:
        """Copy in inputs from a store, in place of the host's. False if they do not fit."""
        async with self._lock:
            for name in inputs:
                self._copied.pop(name, None)
            return await self._add(inputs)

    async def remove(self, names: Collection[str]) -> None:
        """Take out those of these inputs that the sandbox has. It may raise `InputsDoNotFit`."""
        held = [name for name in names if name in self._session.inputs.versions]
        if not held:
            return
        async with self._lock:
            await self._session.remove_inputs(held)
            for table in (self._examined, self._copied, self._given_in, self._fingerprints):
                for name in held:
                    table.pop(name, None)
        self._session.notices.append(f"These inputs have been removed: {', '.join(held)}.")

    async def _add(self, inputs: NamedInputs) -> bool:
        try:
            await self._session.add_inputs(inputs)
        except InputsDoNotFit as error:
            # The call goes ahead, since it may be what makes room. The next one tries again.
            logger.warning("%s", error)
            self._session.notices.append(f"{error} /inputs is as it was before.")
            return False
        return True

    def _is_final(self, name: str, turn: str | None, current_turns: Collection[str]) -> bool:
        is_from_past_turn = turn is not None and turn not in current_turns
        return is_from_past_turn and self._given_in.get(name) == turn

    async def _copy_changes(self, inputs: NamedInputs) -> list[str] | None:
        """Returns the names of those that are no longer on the host, or None if they do not fit."""
        if any(self._is_slow_to_compare(name, source) for name, source in inputs.items()):
            changed, fingerprints = await in_thread(self._find_changes, inputs)
        else:
            changed, fingerprints = self._find_changes(inputs)
        for name in changed:
            self._fingerprints.pop(name, None)
        if changed and not await self._add(changed):
            return None
        self._fingerprints |= fingerprints
        deleted = []
        for name, source in inputs.items():
            if isinstance(source, Path) and name not in fingerprints:
                deleted.append(name)
            else:
                self._copied[name] = source
        return deleted

    def _is_slow_to_compare(self, name: str, source: Path | bytes) -> bool:
        """A path needs the disk, and bytes that were passed again may be large."""
        return isinstance(source, Path) or self._copied.get(name, source) is not source

    def _find_changes(self, inputs: NamedInputs) -> tuple[NamedInputs, dict[str, Fingerprint]]:
        """Fingerprints precede the copy, so an edit during the copy is found the next time."""
        changed: NamedInputs = {}
        fingerprints = {}
        for name, source in inputs.items():
            is_new = source != self._copied.get(name)
            if isinstance(source, Path):
                # Applications delete an upload after its turn. The sandbox keeps its copy.
                if not os.path.exists(source):
                    continue
                fingerprints[name] = take_fingerprint(source)
                earlier = self._fingerprints.get(name)
                is_new = is_new or earlier is None or has_changed(earlier, fingerprints[name])
            if is_new:
                changed[name] = source
        return changed, fingerprints
