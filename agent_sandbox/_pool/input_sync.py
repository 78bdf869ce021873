"""Keeps a long-lived sandbox's /inputs in step with the host. Runs on the core."""

import asyncio
import os
from collections import deque
from collections.abc import Hashable
from pathlib import Path

from agent_sandbox._bridge import in_thread
from agent_sandbox._config.inputs import NamedInputs
from agent_sandbox._pool.fingerprints import Fingerprint, has_changed, take_fingerprint
from agent_sandbox._sandbox.session import Session

# Callers that share a sandbox alternate, and each has a revision of its own.
_MAX_REVISIONS = 64


class InputSync:
    """The host's files are examined once for each revision, so most calls cost nothing."""

    def __init__(self, session: Session) -> None:
        self.missing: list[str] = []
        """The inputs that were deleted from the host before this sandbox had a copy."""
        self._session = session
        self._sources: NamedInputs = {}
        self._fingerprints: dict[str, Fingerprint] = {}
        self._revisions: deque[Hashable] = deque(maxlen=_MAX_REVISIONS)
        self._lock = asyncio.Lock()

    async def update(self, inputs: NamedInputs, revision: Hashable) -> bool:
        """Copy in what is new or has changed. Returns False if there was no need to look."""
        if self._is_current(inputs, revision):
            return False
        async with self._lock:
            if self._is_current(inputs, revision):
                return False
            await self._copy_changes(inputs)
            self._revisions.append(revision)
            return True

    def _is_current(self, inputs: NamedInputs, revision: Hashable) -> bool:
        return revision in self._revisions and inputs.items() <= self._sources.items()

    async def _copy_changes(self, inputs: NamedInputs) -> None:
        if not inputs:
            return
        if any(self._is_slow_to_compare(name, source) for name, source in inputs.items()):
            changed, fingerprints = await in_thread(self._find_changes, inputs)
        else:
            changed, fingerprints = self._find_changes(inputs)
        if changed:
            await self._session.add_inputs(changed)
        self._sources |= inputs
        self._fingerprints |= fingerprints
        paths = [name for name, source in inputs.items() if isinstance(source, Path)]
        self.missing = [name for name in paths if name not in self._fingerprints]

    def _is_slow_to_compare(self, name: str, source: Path | bytes) -> bool:
        """A path needs the disk, and bytes that were passed again may be large."""
        return isinstance(source, Path) or self._sources.get(name, source) is not source

    def _find_changes(self, inputs: NamedInputs) -> tuple[NamedInputs, dict[str, Fingerprint]]:
        """Fingerprints precede the copy, so an edit during the copy is found the next time."""
        changed: NamedInputs = {}
        fingerprints = {}
        for name, source in inputs.items():
            is_new = source != self._sources.get(name)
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
