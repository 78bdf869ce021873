"""Copies what a call left under /outputs to the host, within the policy's total.

The guest reports each change once. So a file stays owed until a Result has listed its copy, and
the next call delivers whatever a cancellation or a fault of the host's disk left undone.
"""

import asyncio
import errno
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from agent_sandbox._audit.audit_log import AuditLog
from agent_sandbox._audit.events import Event
from agent_sandbox._client.guest import Guest, GuestRefused
from agent_sandbox._client.listings import FileEntry
from agent_sandbox._client.transfers import pull
from agent_sandbox._errors import FileError, SandboxLostError, host_file_error
from agent_sandbox._files.exports import Exporter
from agent_sandbox._policy import MIB
from agent_sandbox._protocol.messages import MAX_OUTPUT_FILES, ReadFile, ReportOutputsAgain
from agent_sandbox._rendering.cleaning import without_surrogates
from agent_sandbox._result import OutputFile

# An empty file costs the host an inode and a folder entry, so each counts for at least this.
_MIN_CHARGE_BYTES = 4096
_MAX_NOTES = 5
# Each file has a deadline of its own, and a guest could take nearly that long over each.
_MAX_DELIVERY_SECONDS = 600
# The host will never take a file of that name, so it is not tried again.
_BAD_NAME = (errno.ENAMETOOLONG, errno.EILSEQ, errno.EINVAL)
# A full disk is waited out. Any other fault of the host's may be for good, so it gets a few tries.
_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT)
_MAX_ATTEMPTS = 3


Charges = dict[str, dict[str, int]]
"""For a folder of the host, the bytes that each of the guest's files counts for."""


class _Item:
    def __init__(self, entry: FileEntry) -> None:
        self.entry = entry
        self.is_new = True
        """False for a file that an earlier call changed."""
        self.copy: OutputFile | None = None
        self.failed_attempts = 0

    def is_worth_retrying(self, error: OSError) -> bool:
        if error.errno in _DISK_IS_FULL:
            return True
        return error.errno not in _BAD_NAME and self.failed_attempts < _MAX_ATTEMPTS


class _Report:
    def __init__(self) -> None:
        self.files: list[OutputFile] = []
        self.problems: list[str] = []
        self.still_owed: list[_Item] = []
        self.hit_limit = False

    def add_failure(self, item: _Item, reason: str, *, retry: bool) -> None:
        file = _output_file(item.entry, item.entry.size)
        self.files.append(file)
        self.problems.append(f"{file.path} was not copied to the host: {reason}")
        if retry:
            self.still_owed.append(item)

    def notes(self) -> list[str]:
        notes = self.problems[:_MAX_NOTES]
        if len(self.problems) > _MAX_NOTES:
            notes.append(f"{len(self.problems) - _MAX_NOTES} more files were not copied.")
        return notes


class Outputs:
    def __init__(self, folder: Path | None, limit_mb: int, exporter: Exporter) -> None:
        self._folder = folder
        self._limit_mb = limit_mb
        self._exporter = exporter
        self._charges: dict[str, int] = {}
        self._charged_bytes = 0
        self._owed: dict[str, _Item] = {}
        self._forgotten_count = 0
        self._unread_reports: set[int] = set()
        self._lock = asyncio.Lock()

    @property
    def has_folder(self) -> bool:
        return self._folder is not None

    def set_folder(self, folder: Path | None) -> None:
        """A new folder has the whole of the policy's total, and receives what is owed."""
        if folder != self._folder:
            self._folder = folder
            self._charges = {}
            self._charged_bytes = 0
            for item in self._owed.values():
                item.copy = None

    def charges(self) -> Charges:
        """What has been counted against the policy's total, for another worker to `adopt`."""
        return {str(self._folder): dict(self._charges)}

    def adopt(self, charges: Charges) -> None:
        for name, amount in charges.get(str(self._folder), {}).items():
            self._charge(name, amount)

    def owed(self) -> dict[str, int]:
        """The sizes of the files that the next call is to deliver, for a checkpoint to keep."""
        return {item.entry.name: item.entry.size for item in self._owed.values()}

    def adopt_owed(self, sizes: dict[str, int]) -> None:
        """The names are not checked again, so they must be known to come from `owed`."""
        self._owe([_Item(FileEntry._of(name, size)) for name, size in sizes.items()])

    def forget_guest(self) -> None:
        """The next guest has other files, and numbers its streams anew."""
        self._owed = {}
        self._unread_reports.clear()

    def note_unread_report(self, stream_id: int | None) -> None:
        """For a cancelled call, whose list of changed files may have been on its way."""
        if stream_id is not None:
            self._unread_reports.add(stream_id)

    async def recover_unread_reports(self, guest: Guest) -> None:
        """Call this before each call, so that its report includes those files."""
        if self._unread_reports:
            streams = list(self._unread_reports)
            # The call that follows finds out if the guest is lost.
            with suppress(SandboxLostError, GuestRefused):
                await guest.ask(ReportOutputsAgain(streams=streams))
            self._unread_reports.difference_update(streams)

    async def deliver(
        self, guest: Guest, changed: list[FileEntry], audit_log: AuditLog
    ) -> tuple[list[OutputFile], list[str]]:
        """The files for a Result, and notes on those that could not be copied."""
        folder = self._folder
        if folder is None or not (changed or self._owed):
            return [_output_file(entry, entry.size) for entry in changed], []
        items = self._take_owed(changed)
        try:
            report = await self._copy_and_audit(guest, folder, items, audit_log)
        except BaseException:
            self._owe(items)
            raise
        notes = report.notes()
        if self._forgotten_count:
            notes.append(f"{self._forgotten_count} earlier files were never copied to the host.")
            self._forgotten_count = 0
        self._owe(report.still_owed)
        return report.files, notes

    def _take_owed(self, changed: list[FileEntry]) -> list[_Item]:
        """Calls overlap, so each takes what is owed for itself."""
        items = self._owed
        self._owed = {}
        for entry in changed:
            items[entry] = _Item(entry)
        return list(items.values())

    def _owe(self, items: list[_Item]) -> None:
        for item in items:
            item.is_new = False
            if len(self._owed) < MAX_OUTPUT_FILES:
                self._owed.setdefault(item.entry, item)
            elif item.copy is None:
                self._forgotten_count += 1

    async def _copy_and_audit(
        self, guest: Guest, folder: Path, items: list[_Item], audit_log: AuditLog
    ) -> _Report:
        report = _Report()
        async with AsyncExitStack() as stack:
            operation = audit_log.operation("transfer", kind="outputs", host_path=folder)
            try:
                recorded = await stack.enter_async_context(operation)
            except FileError:
                report.files = [i.copy or _output_file(i.entry, i.entry.size) for i in items]
                problem = "No file was copied to the host: the audit log cannot be written."
                report.problems = [problem]
                report.still_owed = items
                return report
            give_up_at = asyncio.get_running_loop().time() + _MAX_DELIVERY_SECONDS
            for item in items:
                await self._deliver_one(guest, folder, item, give_up_at, report)
            if report.hit_limit:
                audit_log.emit_limit("max_outputs_mb", self._limit_mb)
            recorded |= _audit_fields(report)
            return report

    async def _deliver_one(
        self, guest: Guest, folder: Path, item: _Item, give_up_at: float, report: _Report
    ) -> None:
        try:
            if item.copy is None:
                async with asyncio.timeout_at(give_up_at):
                    # A copy that fails at once lets nothing else run, not even the deadline.
                    await asyncio.sleep(0)
                    async with self._lock:
                        item.copy = await self._copy(guest, folder, item.entry)
            report.files.append(item.copy)
        except TimeoutError:
            report.add_failure(item, "copying took too long.", retry=True)
        except (FileError, SandboxLostError) as error:
            if error.errno == errno.EFBIG:
                report.hit_limit = True
                limit = f"{self._limit_mb} MiB (max_outputs_mb)"
                reason = f"the outputs would exceed their limit of {limit}."
                report.add_failure(item, reason, retry=False)
            elif item.is_new or error.errno != errno.ENOENT:
                report.add_failure(item, _reason(error), retry=False)
        except OSError as error:
            reason = _reason(host_file_error(error, f"write to {folder}"))
            item.failed_attempts += 1
            report.add_failure(item, reason, retry=item.is_worth_retrying(error))

    async def _copy(self, guest: Guest, folder: Path, entry: FileEntry) -> OutputFile:
        """Raises FileError for a fault in the guest, and a plain OSError for one on the host."""
        earlier_charge = self._charges.get(entry, 0)
        bytes_left = self._limit_mb * MIB - self._charged_bytes + earlier_charge
        folders_charge = entry.count("/") * _MIN_CHARGE_BYTES
        if max(entry.size, _MIN_CHARGE_BYTES) + folders_charge > bytes_left:
            raise FileError(errno.EFBIG, "")
        # Its folders are charged first, since they stay even if the copy fails.
        self._charge(entry, max(earlier_charge, _MIN_CHARGE_BYTES + folders_charge))
        request = ReadFile(path=f"/outputs/{entry}")
        async with self._exporter.file(folder, entry, save_as=without_surrogates(entry)) as export:
            size = await pull(guest, request, export.file, bytes_left - folders_charge)
            # The size that arrived counts, and not the one that the guest listed.
            self._charge(entry, max(size, _MIN_CHARGE_BYTES) + folders_charge)
        return _output_file(entry, size, export.path)

    def _charge(self, entry: str, amount: int) -> None:
        self._charged_bytes += amount - self._charges.get(entry, 0)
        self._charges[entry] = amount


def _output_file(name: str, size: int, copy: Path | None = None) -> OutputFile:
    return OutputFile(path=without_surrogates(f"/outputs/{name}"), size=size, host_path=copy)


def _reason(error: OSError) -> str:
    return without_surrogates(error.strerror or str(error))


def _audit_fields(report: _Report) -> Event:
    copied = [file for file in report.files if file.host_path]
    fields: Event = {
        "files": [{"path": file.path, "host_path": file.host_path} for file in copied],
        "count": len(copied),
        "bytes": sum(file.size for file in copied),
    }
    if report.problems:
        fields |= {"status": "failed", "problem": " ".join(report.notes())}
    return fields
