"""Starts a sandbox from a save."""

import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from agent_sandbox._backends.base import Resources, SnapshotBackend
from agent_sandbox._bridge import in_thread, run_to_completion
from agent_sandbox._cache.cache import cached, digest, section, writing_cache
from agent_sandbox._cache.pruning import building
from agent_sandbox._checkpoints import archive, compatibility, trees
from agent_sandbox._checkpoints.archive import Save
from agent_sandbox._checkpoints.snapshots import Snapshot
from agent_sandbox._checkpoints.trees import ZeroRunDecoder
from agent_sandbox._client import transfers
from agent_sandbox._client.state_loss import files_only_notice
from agent_sandbox._config import arguments, inputs
from agent_sandbox._config.options import SandboxConfig, SandboxOptions
from agent_sandbox._files.input_updates import InputsDoNotFit
from agent_sandbox._policy import Policy
from agent_sandbox._protocol.messages import UnpackFiles
from agent_sandbox._sandbox.session import Session
from agent_sandbox._templates.failures import BootFailed
from agent_sandbox._templates.template import Template


async def load(
    given_path: object, policy: Policy | None, files_only: bool, options: SandboxOptions
) -> Session:
    path = archive.file_at(arguments.host_path("path", given_path))
    files_only = arguments.of_type("files_only", files_only, bool)
    requested = SandboxConfig.of(policy, **options)
    with closing(await in_thread(Save, path)) as save:
        config = compatibility.config_for(save, requested, options.get("image"))
        lacks_memory = not files_only and archive.MEMORY not in save.manifest.parts
        files_only = files_only or lacks_memory
        backend = None
        if not files_only:
            backend = await in_thread(compatibility.backend_for_memory, save, config)
        # A restored guest already has its volume, so new inputs are added afterwards.
        session = Session(config if files_only else replace(config, inputs={}))
        try:
            await _stage_saved_inputs(session, save)
            if backend is None:
                await _start_with_files(session, save)
            else:
                await _start_from_memory(session, save, backend, config.inputs)
        except BaseException:
            await session.close()
            raise
    if lacks_memory:
        notice = files_only_notice("only its files were saved", has_root=config.policy.allow_root)
        session.state_loss.set_notice(notice)
    return session


async def _stage_saved_inputs(session: Session, save: Save) -> None:
    def unpack(folder: Path) -> int:
        with save.part(archive.INPUTS) as part:
            size = trees.unpack(part, folder, links=False)
        inputs.keep_visible(folder, session.config.policy.visible_inputs)
        return size

    if archive.INPUTS in save.manifest.parts:
        unpacking = in_thread(unpack, session.inputs.own_folder())
        session.inputs.size = await run_to_completion(unpacking)


async def _start_with_files(session: Session, save: Save) -> None:
    """The host never opens this tar: the guest made it, and the guest's own user unpacks it."""
    session.lifecycle.start_as_copy(None, {"loaded_from": save.path, "files_only": True})
    with writing_cache(), tempfile.TemporaryFile(dir=section("run")) as files:
        await run_to_completion(in_thread(save.copy, archive.FILES, files))
        files.seek(0)
        await transfers.push(await session.guest(), UnpackFiles(), files)


async def _start_from_memory(
    session: Session, save: Save, backend: SnapshotBackend, new_inputs: inputs.NamedInputs
) -> None:
    resources = Resources.of(session.config.policy)
    template = await run_to_completion(in_thread(_saved_template, save, backend, resources))
    snapshot = Snapshot(template, save.manifest.memory.added_input_bytes)
    session.lifecycle.start_as_copy(snapshot, {"loaded_from": save.path, "files_only": False})
    await run_to_completion(in_thread(_unpack_sparse, save, archive.MEMORY, snapshot.folder))
    try:
        await session.guest()
    except BootFailed as error:
        raise compatibility.memory_refused(save, str(error)) from None
    try:
        await session.add_inputs(new_inputs)
    except InputsDoNotFit:
        reason = "its open files leave no room for the new inputs"
        raise compatibility.memory_refused(save, reason) from None


def _saved_template(save: Save, backend: SnapshotBackend, resources: Resources) -> Template:
    """Saves of one image hold the same root, which is unpacked into the cache once."""

    def unpack_root(entry: Path) -> None:
        (entry / "root").mkdir()
        _unpack_sparse(save, archive.ROOT, entry / "root")

    with building() as pin:
        key = digest("saved", save.manifest.parts[archive.ROOT])
        entry = cached("images", key, unpack_root, "from a save")
        launcher = backend.reopen(entry / "root")
        return Template(backend, launcher, resources, None, tuple(pin.builds))


def _unpack_sparse(save: Save, name: str, folder: Path) -> None:
    with save.part(name) as part:
        trees.unpack(ZeroRunDecoder(part), folder, links=True)
