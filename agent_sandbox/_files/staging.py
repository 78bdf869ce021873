"""A sandbox's own copy of its inputs, on the host, and the way from there into a running guest."""

import errno
import os
import shutil
from pathlib import Path

from agent_sandbox._audit.audit_log import AuditLog
from agent_sandbox._bridge import in_thread, run_to_completion
from agent_sandbox._cache.cache import writing_cache
from agent_sandbox._client import transfers
from agent_sandbox._client.guest import Guest
from agent_sandbox._config.inputs import NamedInputs, is_executable
from agent_sandbox._errors import file_error
from agent_sandbox._files.input_copies import Index, InputUpdate, copy_inputs, index_of, plan_update
from agent_sandbox._protocol.messages import AddInputFile, AddInputFolder, PublishInputs
from agent_sandbox._supervisor.client import new_private_folder


class StagedInputs:
    def __init__(self, audit_log: AuditLog) -> None:
        self.folder: Path | None = None
        self.size = 0
        self._audit_log = audit_log
        self._pending: NamedInputs = {}
        self._guest_may_differ = False
        """True after an update that was cut short, so that the next one sends every file."""

    @property
    def were_deleted(self) -> bool:
        return self.folder is not None and not self.folder.is_dir()

    def own_folder(self) -> Path:
        if self.folder is None:
            self.folder = new_private_folder()
        return self.folder

    def add_pending(self, inputs: NamedInputs) -> None:
        """Note inputs to copy when the first guest starts."""
        self._pending |= inputs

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

    async def stage(self, inputs: NamedInputs) -> Path:
        """Copy the inputs into the private folder, and return that."""
        files = [
            {"path": f"/inputs/{name}", "host_path": None if isinstance(source, bytes) else source}
            for name, source in inputs.items()
        ]
        audit_log = self._audit_log
        async with audit_log.operation("transfer", kind="inputs", files=files, count=len(files)):
            self.size = await run_to_completion(in_thread(copy_inputs, inputs, self.own_folder()))
        return self.own_folder()

    async def share(self, other: "StagedInputs") -> None:
        """Take another sandbox's by hard links: a staged file is replaced, but never changed."""
        if other.folder is not None:
            self.size = other.size
            with writing_cache():
                await run_to_completion(in_thread(_link_tree, other.folder, self.own_folder()))

    async def stage_and_send(self, guest: Guest, inputs: NamedInputs, max_bytes: int) -> None:
        """Add inputs to a running guest, where they take memory.

        A guest that would have more than `max_bytes` of them is ended. The next one has them on
        its volume.
        """
        folder = self.own_folder()
        in_guest: Index = {}
        if not self._guest_may_differ:
            in_guest = await in_thread(index_of, folder, inputs)
        self._guest_may_differ = True
        await self.stage(inputs)
        staged = await in_thread(index_of, folder, inputs)
        update = await in_thread(plan_update, in_guest, staged)
        guest.added_input_bytes += update.size
        if guest.added_input_bytes > max_bytes:
            await guest.close("its new inputs were too large to add to it")
        else:
            await _send(guest, folder, update)
        self._guest_may_differ = False

    async def close(self) -> None:
        if self.folder is not None:
            await in_thread(shutil.rmtree, self.folder, True)


async def _send(guest: Guest, folder: Path, update: InputUpdate) -> None:
    for relative in update.to_send:
        path = folder / relative
        if path.is_dir():
            await transfers.perform(guest, AddInputFolder(path=relative.as_posix()))
            continue
        request = AddInputFile(path=relative.as_posix(), executable=is_executable(path))
        with path.open("rb") as file:
            await transfers.push(guest, request, file)
    unchanged = [relative.as_posix() for relative in update.to_keep]
    await transfers.perform(guest, PublishInputs(unchanged=unchanged))


def _link_tree(source: Path, target: Path) -> None:
    shutil.copytree(source, target, copy_function=os.link, dirs_exist_ok=True)
