"""Writes a running sandbox to a save.

A save is an uncompressed zip file. This release writes and reads version 1, and refuses a later
one. Within a version, fields may be added and none changes its meaning.

- `manifest.json`: `format`, `version`, the limits, the image's description, `env`, what the memory
  depends on, and each part's SHA-256.
- `files.tar`: the writable folders. Only the guest unpacks it.
- `inputs.tar`: `/inputs`, if there are any.
- `memory.runs`, `root.runs`: the backend's snapshot and the image's root, without their empty
  blocks. A `files_only` save has neither.
- `manifest.hmac`: the manifest's HMAC-SHA-256 under the user's key.

The first three work on any backend and host, and in any later release.
"""

import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import BinaryIO

from agent_sandbox._backends.base import SnapshotBackend
from agent_sandbox._backends.capabilities import Capability
from agent_sandbox._bridge import in_thread, run_to_completion
from agent_sandbox._cache.cache import section, writing_cache
from agent_sandbox._checkpoints import archive, trees
from agent_sandbox._checkpoints.manifest import Manifest, Memory, conditions_of, limits_of
from agent_sandbox._checkpoints.snapshots import Snapshot
from agent_sandbox._checkpoints.trees import Writable, ZeroRunEncoder
from agent_sandbox._client import transfers
from agent_sandbox._config import arguments
from agent_sandbox._images.manifest import to_manifest
from agent_sandbox._sandbox.session import Session


async def save(session: Session, given_path: object, files_only: object) -> None:
    files_only = arguments.of_type("files_only", files_only, bool)
    path = archive.file_at(arguments.host_path("path", given_path))
    archive.check_replaceable(path)
    with writing_cache(), tempfile.TemporaryFile(dir=section("run")) as files:
        async with session.use(), session.audit_log.operation("save", host_path=path):
            snapshot = await _capture(session, files, files_only)
            try:
                if snapshot is not None:
                    await snapshot.complete()
                await run_to_completion(in_thread(_write, path, session, snapshot, files))
            finally:
                if snapshot is not None:
                    snapshot.release()


async def _capture(session: Session, files: BinaryIO, files_only: bool) -> Snapshot | None:
    """Write the guest's files to `files`, and take a snapshot at the same point."""
    async with session.interpreter_lock:
        guest = await session.guest()
        if not files_only:
            session.require(Capability.SNAPSHOTS)
        session.state_loss.refuse_to_save()
        was_paused = guest.is_paused
        await transfers.pull_files(guest, files, 2 * session.max_transfer_bytes)
        snapshot = None if files_only else await session.lifecycle.snapshot()
        try:
            if was_paused:
                await guest.pause()
        except BaseException:
            if snapshot is not None:
                snapshot.release()
            raise
        return snapshot


def _write(path: Path, session: Session, snapshot: Snapshot | None, files: BinaryIO) -> None:
    files.seek(0)
    parts: dict[str, Callable[[Writable], object]] = {}
    parts[archive.FILES] = partial(shutil.copyfileobj, files)
    if session.inputs.folder is not None:
        parts[archive.INPUTS] = partial(_pack_inputs, session, session.inputs.folder)
    if snapshot is not None:
        root = snapshot.template.launcher.root
        assert root is not None
        parts[archive.MEMORY] = partial(_pack_sparse, snapshot.folder)
        # The memory refers to these very files, which the cache may lose and could not build again.
        parts[archive.ROOT] = partial(_pack_sparse, root)
    archive.write(path, _manifest(session, snapshot), parts)


def _manifest(session: Session, snapshot: Snapshot | None) -> Manifest:
    backend = session.lifecycle.template.backend
    memory = Memory(backend=backend.name, conditions={}, added_input_bytes=0)
    if snapshot is not None:
        assert isinstance(backend, SnapshotBackend)
        memory.conditions = conditions_of(backend)
        memory.added_input_bytes = snapshot.added_input_bytes
        memory.has_root = snapshot.template.resources.has_root
    return Manifest(
        sandbox=session.id,
        limits=limits_of(session.config.policy),
        image=to_manifest(session.config.image),
        env=session.config.env,
        memory=memory,
    )


def _pack_inputs(session: Session, folder: Path, into: Writable) -> None:
    trees.pack(folder, into)
    # A sandbox that has closed meanwhile may have removed some of them.
    session.check_open()


def _pack_sparse(folder: Path, into: Writable) -> None:
    trees.pack(folder, ZeroRunEncoder(into))
