"""Copies what a call left under /outputs to the host, within the policy's total."""

import asyncio
import errno
from contextlib import AsyncExitStack
from pathlib import Path

from agent_sandbox._audit.audit_log import AuditLog
from agent_sandbox._client.guest import Guest
from agent_sandbox._client.listings import FileEntry
from agent_sandbox._client.transfers import pull
from agent_sandbox._errors import FileError, SandboxLostError, host_files
from agent_sandbox._files.exports import Exporter
from agent_sandbox._policy import MIB
from agent_sandbox._rendering.cleaning import without_surrogates
from agent_sandbox._result import OutputFile

# An empty file costs the host an inode and a folder entry, so each counts for at least this.
_LEAST_CHARGE = 4096
_MAX_NOTES = 5
# Each file has a deadline of its own, and a guest could take nearly that long over each.
_SECONDS_FOR_ALL = 600


class Outputs:
    def __init__(self, folder: Path | None, limit_mb: int, exporter: Exporter) -> None:
        self.folder, self._limit_mb, self._exporter = folder, limit_mb, exporter
        self._charges: dict[str, int] = {}
        self._charged = 0
        self._turn = asyncio.Lock()

    async def collect(
        self, guest: Guest, entries: list[FileEntry], audit_log: AuditLog
    ) -> tuple[list[OutputFile], list[str]]:
        """The files, and a note for each that could not be copied."""
        if self.folder is None or not entries:
            return await self._collect(guest, entries, audit_log)
        async with AsyncExitStack() as stack:
            copying = audit_log.operation("transfer", kind="outputs", host_path=self.folder)
            try:
                recorded = await stack.enter_async_context(copying)
            except FileError:
                unrecorded = "No file was copied to the host: the audit log cannot be written."
                return [_listed(entry) for entry in entries], [unrecorded]
            files, notes = await self._collect(guest, entries, audit_log)
            copied = [file for file in files if file.host_path]
            recorded |= {
                "files": [{"path": f.path, "host_path": f.host_path} for f in copied],
                "count": len(copied),
                "bytes": sum(file.size for file in copied),
            }
            if notes:
                recorded |= {"status": "failed", "problem": " ".join(notes)}
            return files, notes

    async def _collect(
        self, guest: Guest, entries: list[FileEntry], audit_log: AuditLog
    ) -> tuple[list[OutputFile], list[str]]:
        files, notes, is_full = [], [], False
        give_up_at = asyncio.get_running_loop().time() + _SECONDS_FOR_ALL
        for entry in entries:
            file = _listed(entry)
            if self.folder is not None:
                try:
                    async with asyncio.timeout_at(give_up_at):
                        # A copy that fails at once lets nothing else run, not even the deadline.
                        await asyncio.sleep(0)
                        async with self._turn:
                            file = await self._copy(guest, self.folder, entry)
                except TimeoutError:
                    notes.append(f"{file.path} was not copied to the host: copying took too long.")
                except (FileError, SandboxLostError) as error:
                    notes.append(f"{file.path} was not copied to the host: {self._reason(error)}")
                    is_full |= error.errno == errno.EFBIG
            files.append(file)
        if is_full:
            audit_log.emit_limit("max_outputs_mb", self._limit_mb)
        if len(notes) > _MAX_NOTES:
            notes[_MAX_NOTES:] = [f"{len(notes) - _MAX_NOTES} more files were not copied."]
        return files, notes

    async def _copy(self, guest: Guest, folder: Path, entry: FileEntry) -> OutputFile:
        earlier = self._charges.get(entry, 0)
        room = self._limit_mb * MIB - self._charged + earlier
        for_folders = entry.count("/") * _LEAST_CHARGE
        if max(entry.size, _LEAST_CHARGE) + for_folders > room:
            raise FileError(errno.EFBIG, "")
        # Charged first, since folders stay even if the copy fails.
        self._charge(entry, max(earlier, _LEAST_CHARGE + for_folders))
        with (
            host_files(f"write to {folder}"),
            self._exporter.file(folder, entry, called=without_surrogates(entry)) as export,
        ):
            size = await pull(guest, f"/outputs/{entry}", export.file, room - for_folders)
        self._charge(entry, max(size, _LEAST_CHARGE) + for_folders)
        return _listed(FileEntry._of(entry, size, False), export.path)  # not the size it claimed

    def _charge(self, entry: str, amount: int) -> None:
        self._charged += amount - self._charges.get(entry, 0)
        self._charges[entry] = amount

    def _reason(self, error: OSError) -> str:
        if error.errno == errno.EFBIG:
            return f"the outputs would exceed their limit of {self._limit_mb} MiB (max_outputs_mb)."
        return without_surrogates(error.strerror or str(error))


def _listed(entry: FileEntry, copy: Path | None = None) -> OutputFile:
    return OutputFile(path=without_surrogates(f"/outputs/{entry}"), size=entry.size, host_path=copy)
