"""Writes a running sandbox to a save."""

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
from agent_sandbox._checkpoints.manifest import LIMITS, Manifest, Memory, conditions_of
from agent_sandbox._checkpoints.snapshots import Snapshot
from agent_sandbox._checkpoints.trees import Writable, ZeroRunEncoder
from agent_sandbox._client import transfers
from agent_sandbox._config import arguments
from agent_sandbox._images.manifest import to_manifest
from agent_sandbox._protocol.messages import PackFiles
from agent_sandbox._sandbox.session import Session


async def save(session: Session, given_path: object) -> None:
    path = archive.file_at(arguments.host_path("path", given_path))
    archive.check_replaceable(path)
    with writing_cache(), tempfile.TemporaryFile(dir=section("run")) as files:
        async with session.use(), session.audit_log.operation("save", host_path=path):
            snapshot = await _capture(session, files)
            try:
                await run_to_completion(in_thread(_write, path, session, snapshot, files))
            finally:
                snapshot.release()


async def _capture(session: Session, files: BinaryIO) -> Snapshot:
    """Write the guest's files to `files`, and take a snapshot at the same point."""
    async with session.interpreter_lock:
        guest = await session.guest()
        session.require(Capability.SNAPSHOTS)
        session.state_loss.refuse_to_save()
        was_paused = guest.is_paused
        await transfers.pull(guest, PackFiles(), files, 2 * session.max_transfer_bytes)
        snapshot = await session.lifecycle.snapshot()
        try:
            if was_paused:
                await guest.pause()
        except BaseException:
            snapshot.release()
            raise
        return snapshot


def _write(path: Path, session: Session, snapshot: Snapshot, files: BinaryIO) -> None:
    root = snapshot.template.launcher.root
    assert root is not None
    files.seek(0)
    parts: dict[str, Callable[[Writable], object]] = {}
    parts[archive.FILES] = partial(shutil.copyfileobj, files)
    if session.inputs.folder is not None:
        parts[archive.INPUTS] = partial(_pack_inputs, session, session.inputs.folder)
    parts[archive.MEMORY] = partial(_pack_sparse, snapshot.folder)
    # The memory refers to these very files, which the cache may lose and could not build again.
    parts[archive.ROOT] = partial(_pack_sparse, root)
    archive.write(path, _manifest(session, snapshot), parts)


def _manifest(session: Session, snapshot: Snapshot) -> Manifest:
    backend = snapshot.template.backend
    assert isinstance(backend, SnapshotBackend)
    return Manifest(
        sandbox=session.id,
        limits=session.config.policy.model_dump(mode="json", include=set(LIMITS)),
        image=to_manifest(session.config.image),
        env=session.config.env,
        memory=Memory(
            backend=backend.name,
            conditions=conditions_of(backend),
            added_input_bytes=snapshot.added_input_bytes,
        ),
    )


def _pack_inputs(session: Session, folder: Path, into: Writable) -> None:
    trees.pack(folder, into)
    # A sandbox that has closed meanwhile may have removed some of them.
    session.check_open()


def _pack_sparse(folder: Path, into: Writable) -> None:
    trees.pack(folder, ZeroRunEncoder(into))
