"""A sandbox's own copy of its inputs, on the host, and the way from there into a running guest."""

import errno
import os
import shutil
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager
from pathlib import Path

from agent_sandbox._audit.audit_log import AuditLog
from agent_sandbox._backends import inputs_folder
from agent_sandbox._bridge import in_background, in_thread, run_to_completion
from agent_sandbox._cache.cache import writing_cache
from agent_sandbox._client.guest import Guest
from agent_sandbox._config.inputs import InputChanges, NamedInputs
from agent_sandbox._errors import file_error
from agent_sandbox._files.input_copies import (
    InputUpdate,
    copy_inputs,
    index_of,
    plan_update,
    size_of,
)
from agent_sandbox._files.input_updates import update_guest
from agent_sandbox._supervisor.client import new_private_folder


class StagedInputs:
    def __init__(self, audit_log: AuditLog) -> None:
        self.folder: Path | None = None
        self.size = 0
        self.versions: dict[str, str] = {}
        """The name of each input that it has been given, and its tree if a store has that."""
        self._audit_log = audit_log
        self._pending: NamedInputs = {}

    @property
    def were_deleted(self) -> bool:
        return self.folder is not None and not self.folder.is_dir()

    def own_folder(self) -> Path:
        if self.folder is None:
            self.folder = new_private_folder()
            self.folder.chmod(0o755)
        return self.folder

    def add_pending(self, inputs: NamedInputs) -> None:
        """Note inputs to copy when the first guest starts."""
        self._pending |= inputs
        self.versions |= dict.fromkeys(inputs, "")

    def forget(self, names: Iterable[str]) -> None:
        """For inputs that have been removed, or were never copied."""
        for name in names:
            self._pending.pop(name, None)
            self.versions.pop(name, None)

    def take_pending(self) -> NamedInputs:
        pending = self._pending
        self._pending = {}
        return pending

    async def stage_pending(self) -> None:
        if self.were_deleted:
            raise file_error(
                errno.ENOENT,
                "This sandbox's copy of its inputs was deleted from the host's cache. "
                "Make a new sandbox.",
            )
        if self._pending:
            await self.stage(self._pending)
            self._pending = {}

    async def stage(self, inputs: InputChanges) -> Path:
        """Copy the inputs into the private folder, and return that."""
        self.versions |= dict.fromkeys(inputs.keys() - self._pending.keys(), "")
        async with self._audited(inputs):
            self.size = await run_to_completion(in_thread(copy_inputs, inputs, self.own_folder()))
        return self.own_folder()

    async def share(self, other: "StagedInputs") -> None:
        """Take another sandbox's by hard links: a staged file is replaced, but never changed."""
        if other.folder is not None:
            await self._link_from(other.folder, other.versions)

    async def link_into(self, target: Path) -> None:
        """Keep the inputs as they are now in a new folder. It must have some."""
        assert self.folder is not None
        with writing_cache():
            await run_to_completion(in_thread(_link_tree, self.folder, target))

    async def linked_copy(self, source: Path | None, versions: dict[str, str]) -> "StagedInputs":
        """Stage the files of a folder that goes away, for `replace_with`."""
        copy = StagedInputs(self._audit_log)
        await copy._link_from(source, versions)
        return copy

    def replace_with(self, other: "StagedInputs") -> None:
        """For a sandbox whose next guest has those inputs in place of these."""
        if self.folder is not None:
            in_background(in_thread(shutil.rmtree, self.folder, True))
        self.folder = other.folder
        self.size = other.size
        self.versions = other.versions | dict.fromkeys(self._pending, "")

    async def stage_and_send(self, guest: Guest, inputs: InputChanges) -> None:
        """Add inputs to a running guest. It is sent nothing if it has them all already."""
        async with self._audited(inputs):
            await run_to_completion(self._stage_and_send(guest, inputs))

    async def close(self) -> None:
        if self.folder is not None:
            await in_thread(shutil.rmtree, self.folder, True)

    async def _link_from(self, source: Path | None, versions: dict[str, str]) -> None:
        self.versions = dict(versions)
        if source is not None:
            with writing_cache():
                await run_to_completion(in_thread(_link_tree, source, self.own_folder()))
                self.size = await in_thread(size_of, self.own_folder())

    async def _stage_and_send(self, guest: Guest, inputs: InputChanges) -> None:
        """The folder changes only once the guest has, so it always shows what the guest holds."""
        with writing_cache():
            folder = self.own_folder()
            draft = new_private_folder()
        try:
            size, update = await in_thread(_prepare, inputs, folder, draft)
            if update is not None:
                await update_guest(guest, draft, update)
                with writing_cache():
                    await in_thread(inputs_folder.mirror, draft, folder)
            self.size = size
            self.versions |= dict.fromkeys(inputs, "")
        finally:
            await in_thread(shutil.rmtree, draft, True)

    def _audited(self, inputs: InputChanges) -> AbstractAsyncContextManager[object]:
        files = [
            {"path": f"/inputs/{name}", "host_path": None if isinstance(source, bytes) else source}
            for name, source in inputs.items()
        ]
        kind = "inputs" if any(source is not None for source in inputs.values()) else "remove"
        return self._audit_log.operation("transfer", kind=kind, files=files, count=len(files))


def _prepare(inputs: InputChanges, folder: Path, draft: Path) -> tuple[int, InputUpdate | None]:
    """Fill `draft` with the earlier inputs and the new. Returns its size, and what is new."""
    with writing_cache():
        _link_tree(folder, draft)
    size = copy_inputs(inputs, draft)
    return size, plan_update(index_of(folder, inputs), index_of(draft, inputs))


def _link_tree(source: Path, target: Path) -> None:
    shutil.copytree(source, target, copy_function=os.link, dirs_exist_ok=True)
