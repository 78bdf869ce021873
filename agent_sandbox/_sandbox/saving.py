"""Writes a running sandbox to a save."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import BinaryIO

from agent_sandbox._backends import features
from agent_sandbox._bridge import in_thread, run_to_completion
from agent_sandbox._cache.cache import section, writing_cache
from agent_sandbox._checkpoints import archive, trees
from agent_sandbox._checkpoints.manifest import LIMITS, Manifest, Memory, conditions_of
from agent_sandbox._checkpoints.snapshots import Snapshot
from agent_sandbox._checkpoints.trees import Sink, ZerosLeftOut
from agent_sandbox._client import transfers
from agent_sandbox._config import arguments
from agent_sandbox._errors import SandboxLostError
from agent_sandbox._images.manifest import to_manifest
from agent_sandbox._sandbox.session import Session


async def save(session: Session, given: object) -> None:
    path = archive.file_at(arguments.host_path("path", given))
    archive.check_replaceable(path)
    with writing_cache(), tempfile.TemporaryFile(dir=section("run")) as files:
        await session.guest()
        async with session.audit_log.operation("save", host_path=path):
            snapshot = await _capture(session, files)
            try:
                await run_to_completion(in_thread(_write, path, session, snapshot, files))
            finally:
                snapshot.release()


async def _capture(session: Session, files: BinaryIO) -> Snapshot:
    async with session.code_turn:
        guest, backend = await session.guest(), session.template.backend
        features.require(["snapshots"], backend.lacks, backend.title)
        if reason := session.loss_untold:  # or an empty sandbox would replace a good save
            session.loss_untold = None
            raise SandboxLostError(
                f"Nothing was saved: the sandbox was lost because {reason}. It is now a fresh one."
            )
        was_paused = guest.is_paused
        await transfers.pull(guest, "/", files, 2 * session.largest_transfer, op="pack")
        snapshot = await session.snapshot()
        try:
            if was_paused:
                await guest.pause()
        except BaseException:
            snapshot.release()
            raise
        return snapshot


def _write(path: Path, session: Session, snapshot: Snapshot, files: BinaryIO) -> None:
    settings, template = session.config, snapshot.template
    manifest = Manifest(
        sandbox=session.id,
        limits=settings.policy.model_dump(mode="json", include=set(LIMITS)),
        image=to_manifest(settings.image),
        env=settings.env,
        memory=Memory(
            backend=template.backend.name,
            conditions=conditions_of(template.backend),
            added_input_bytes=snapshot.added_input_bytes,
        ),
    )

    def copy_files(into: Sink) -> None:
        files.seek(0)
        while data := files.read(1 << 20):
            into.write(data)

    def pack_inputs(folder: Path, into: Sink) -> None:
        trees.pack(folder, into)
        session.check_open()  # or some of them may have been removed meanwhile

    parts: dict[str, Callable[[Sink], object]] = {archive.FILES: copy_files}
    if session.inputs.folder is not None:
        parts[archive.INPUTS] = partial(pack_inputs, session.inputs.folder)
    parts[archive.MEMORY] = lambda into: trees.pack(snapshot.folder, ZerosLeftOut(into))
    # The memory refers to these very files, which the cache may lose and could not build again.
    parts[archive.ROOT] = lambda into: trees.pack(template.launcher.root, ZerosLeftOut(into))
    archive.write(path, manifest, parts)
