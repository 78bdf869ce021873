"""A sandbox's own copy of its inputs, on the host, and the way from there into a running guest."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from agent_sandbox._audit.audit_log import AuditLog
from agent_sandbox._bridge import in_thread, run_to_completion
from agent_sandbox._cache.cache import writing_cache
from agent_sandbox._client import transfers
from agent_sandbox._client.guest import Guest
from agent_sandbox._config import inputs
from agent_sandbox._config.inputs import NamedInputs


class StagedInputs:
    def __init__(self, audit_log: AuditLog, new_folder: Callable[[], Path]) -> None:
        self.folder: Path | None = None
        self.size = 0
        self._audit_log, self._new_folder = audit_log, new_folder

    def own_folder(self) -> Path:
        self.folder = self.folder or self._new_folder()
        return self.folder

    async def add(self, more: NamedInputs) -> Path:
        files = [
            {"path": f"/inputs/{name}", "host_path": None if isinstance(source, bytes) else source}
            for name, source in more.items()
        ]
        async with self._audit_log.operation(
            "transfer", kind="inputs", files=files, count=len(files)
        ):
            self.size = await run_to_completion(in_thread(inputs.stage, more, self.own_folder()))
        return self.own_folder()

    async def share(self, other: "StagedInputs") -> None:
        """By hard links: a staged file is only ever replaced, never changed."""
        if (source := other.folder) is not None:
            self.size, folder = other.size, self.own_folder()
            with writing_cache():
                await run_to_completion(in_thread(_link_tree, source, folder))

    async def send(self, guest: Guest, names: NamedInputs, room: int) -> None:
        """They take the guest's memory. Past `room` it ends; the next has them on its volume."""
        staged = self.own_folder()
        tops = {name.split("/")[0] for name in names}
        paths = [path for top in tops for _, path in inputs.host_tree(staged / top)]
        guest.added_input_bytes += sum(path.stat().st_size for path in paths)
        if guest.added_input_bytes > room:
            await guest.close("its new inputs were too large to add to it")
            return
        for path in paths:
            place = path.relative_to(staged.resolve()).as_posix()
            if path.is_dir():
                await transfers.act(guest, "receive_input", place, folder=True)
                continue
            with path.open("rb") as file:
                runs = inputs.is_executable(path)
                await transfers.push(guest, place, file, executable=runs, op="receive_input")
        await transfers.act(guest, "publish_inputs", "/inputs")

    async def close(self) -> None:
        if self.folder is not None:
            await in_thread(shutil.rmtree, self.folder, True)


def _link_tree(source: Path, target: Path) -> None:
    shutil.copytree(source, target, copy_function=os.link, dirs_exist_ok=True)
