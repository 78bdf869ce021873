"""Starts a sandbox from a save."""

import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from agent_sandbox._backends.base import Backend, Resources
from agent_sandbox._bridge import in_thread, run_to_completion
from agent_sandbox._cache.cache import cached, digest, section, writing_cache
from agent_sandbox._cache.pruning import building
from agent_sandbox._checkpoints import archive, compatibility, trees
from agent_sandbox._checkpoints.archive import Save
from agent_sandbox._checkpoints.snapshots import Snapshot
from agent_sandbox._checkpoints.trees import ZerosPutBack
from agent_sandbox._client import transfers
from agent_sandbox._config import arguments, inputs
from agent_sandbox._config.arguments import SandboxConfig
from agent_sandbox._policy import Policy
from agent_sandbox._sandbox.saves import LoadOptions
from agent_sandbox._sandbox.session import Session
from agent_sandbox._templates.template import BootFailed, Template


async def load(
    given: object, policy: Policy | None, files_only: bool, options: LoadOptions
) -> Session:
    path = archive.file_at(arguments.host_path("path", given))
    files_only = arguments.of_type("files_only", files_only, bool)
    asked = SandboxConfig.of(policy, **options)
    with closing(await in_thread(Save, path)) as save:
        settings = compatibility.settings_for(save, asked, options.get("image"))
        backend = (
            None
            if files_only
            else await in_thread(compatibility.backend_for_memory, save, settings)
        )
        session = Session(settings if files_only else replace(settings, inputs={}))
        session.provenance = {"loaded_from": path, "files_only": files_only}
        try:
            if archive.INPUTS in save.manifest.parts:
                staging = in_thread(_unpack_inputs, save, session.inputs.own_folder(), settings)
                session.inputs.size = await run_to_completion(staging)
            if backend is None:
                await _start_with_files(session, save)
            else:
                await _start_from_memory(session, save, backend)
                await session.add_inputs(settings.inputs)
                if session.running_guest is None:
                    raise compatibility.refusal(
                        save, "the new inputs do not fit a quarter of its memory"
                    )
        except BaseException:
            await session.close()
            raise
    return session


def _unpack_inputs(save: Save, folder: Path, settings: SandboxConfig) -> int:
    with save.part(archive.INPUTS) as part:
        size = trees.unpack(part, folder, links=False)
    inputs.keep_visible(folder, settings.policy.visible_inputs)
    return size


async def _start_with_files(session: Session, save: Save) -> None:
    """The host never opens this tar: the guest made it, and the guest's own user unpacks it."""
    with writing_cache(), tempfile.TemporaryFile(dir=section("run")) as files:
        await run_to_completion(in_thread(save.copy, archive.FILES, files))
        files.seek(0)
        await transfers.push(await session.guest(), "/", files, op="unpack")


async def _start_from_memory(session: Session, save: Save, backend: Backend) -> None:
    policy = session.config.policy
    resources = Resources(policy.cpus, policy.memory_mb)
    template = await run_to_completion(in_thread(_template, save, backend, resources))
    session.origin = Snapshot(template, save.manifest.memory.added_input_bytes)
    await run_to_completion(in_thread(_unpack, save, archive.MEMORY, session.origin.folder))
    try:
        await session.guest()
    except BootFailed as error:
        raise compatibility.refusal(save, str(error)) from None


def _template(save: Save, backend: Backend, resources: Resources) -> Template:
    """Saves of one image hold the same root, which is unpacked into the cache once."""

    def unpack_root(entry: Path) -> None:
        (entry / "root").mkdir()
        _unpack(save, archive.ROOT, entry / "root")

    with building() as hold:
        key = digest("saved", save.manifest.parts[archive.ROOT])
        launcher = backend.reopen(cached("images", key, unpack_root, "from a save") / "root")
        return Template(backend, launcher, resources, None, tuple(hold.builds))


def _unpack(save: Save, name: str, folder: Path) -> None:
    with save.part(name) as part:
        trees.unpack(ZerosPutBack(part), folder, links=True)
