"""`upload` and `download`: whole files and folders between the host's disk and the guest."""

import errno
import time
from pathlib import Path

from agent_sandbox._atomic import atomic_write
from agent_sandbox._bridge import in_thread
from agent_sandbox._client import transfers
from agent_sandbox._client.guest import Guest
from agent_sandbox._client.listings import FileEntry
from agent_sandbox._config.arguments import StrPath, guest_path, host_path
from agent_sandbox._config.inputs import host_tree, is_executable
from agent_sandbox._errors import file_error, host_files
from agent_sandbox._gate import GateRequest
from agent_sandbox._protocol.messages import MakeFolder, ReadFile, WriteFile
from agent_sandbox._sandbox.session import Session

# Each file has a deadline of its own, and a guest could take nearly that long over each.
_MAX_FOLDER_SECONDS = 3600


async def upload(session: Session, given_source: StrPath, given_path: StrPath) -> None:
    source = host_path("host_path", given_source)
    path = guest_path(given_path)
    session.check_open()
    operation = session.audit_log.operation("transfer", kind="upload", path=path, host_path=source)
    with session.activity:
        async with operation as recorded:
            with host_files(f"upload {source}"):
                recorded["bytes"] = await _copy_in(session, source, path)


async def download(session: Session, given_path: StrPath, given_target: StrPath) -> None:
    path = guest_path(given_path)
    target = host_path("host_path", given_target)
    audit_log = session.audit_log
    async with (
        session.use() as guest,
        audit_log.operation("transfer", kind="download", path=path, host_path=target) as recorded,
    ):
        with host_files(f"download to {target}"):
            recorded["bytes"] = await _copy_out(session, guest, path, target)


async def _copy_in(session: Session, source: Path, path: str) -> int:
    size = 0
    for relative, member in await in_thread(_list_source, source):
        destination = guest_path(f"{path}/{relative.as_posix()}")
        gate_request = GateRequest("write", path=destination, scope=session.scope)
        await session.gatekeeper.require(gate_request)
        guest = await session.guest()
        if member.is_dir():
            await transfers.perform(guest, MakeFolder(path=destination))
            continue
        request = WriteFile(path=destination, executable=is_executable(member))
        with member.open("rb") as file:
            await transfers.push(guest, request, file)
            size += file.tell()
    return size


def _list_source(source: Path) -> list[tuple[Path, Path]]:
    if source.exists() and not (source.is_file() or source.is_dir()):
        raise OSError(errno.EINVAL, "it is neither a regular file nor a folder")
    return list(host_tree(source))


async def _copy_out(session: Session, guest: Guest, path: str, target: Path) -> int:
    try:
        entries = await transfers.list_folder(guest, path, recursive=True)
    except NotADirectoryError:
        return await _download_file(guest, path, target, session.max_transfer_bytes)
    target.mkdir(parents=True, exist_ok=True)
    await in_thread(_check_implied_folders, entries)
    give_up_at = time.monotonic() + _MAX_FOLDER_SECONDS
    size = 0
    for entry in entries:
        if time.monotonic() > give_up_at:
            raise file_error(
                errno.ETIMEDOUT,
                f"Downloading {path!r} took more than {_MAX_FOLDER_SECONDS} s. "
                "Pack it with tar first.",
            )
        if entry.is_dir:
            await session.exporter.make_folder(target, entry)
            continue
        request = ReadFile(path=f"{path}/{entry}")
        bytes_left = session.max_transfer_bytes - size
        async with session.exporter.file(target, entry) as export:
            size += await transfers.pull(guest, request, export.file, bytes_left)
    return size


def _check_implied_folders(entries: list[FileEntry]) -> None:
    """A hostile listing may imply far more folders than it names."""
    path_hashes: set[int] = set()
    for entry in entries:
        path = str(entry)
        while path and hash(path) not in path_hashes:
            path_hashes.add(hash(path))
            path = path.rpartition("/")[0]
        if len(path_hashes) > transfers.MAX_ENTRIES:
            raise OSError(errno.E2BIG, "it has too many files and folders")


async def _download_file(guest: Guest, path: str, target: Path, max_bytes: int) -> int:
    """The application chose this name itself, so it is replaced, in one step."""
    if target.is_dir():
        raise file_error(errno.EISDIR, f"{target} is a folder. Give the path that the file gets.")
    with atomic_write(target) as file:
        return await transfers.pull(guest, ReadFile(path=path), file, max_bytes)
