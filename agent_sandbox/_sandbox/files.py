"""`sandbox.files`."""

import asyncio
import errno
import io
import posixpath
import time
from pathlib import Path

from agent_sandbox._bridge import arun, run
from agent_sandbox._client import transfers
from agent_sandbox._client.guest import Guest
from agent_sandbox._client.listings import FileEntry
from agent_sandbox._config import arguments
from agent_sandbox._config.arguments import StrPath
from agent_sandbox._config.inputs import host_tree, is_executable
from agent_sandbox._errors import file_error, host_files
from agent_sandbox._files.atomic import replacing
from agent_sandbox._gate import GateRequest
from agent_sandbox._sandbox.handle import Handle
from agent_sandbox._sandbox.session import Session

_Entries = list[FileEntry]
# Each file has a deadline of its own, and a guest could take nearly that long over each.
_SECONDS_FOR_A_FOLDER = 3600


class Files:
    """The guest's files, with the permissions that its code has. Paths start at /workspace."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    def read(self, path: StrPath) -> bytes:
        return run(_read(self._handle.session, path))

    def write(self, path: StrPath, data: bytes | str) -> None:
        """Create or replace a file, and its parent folders. A string is written as UTF-8."""
        run(_write(self._handle.session, path, data))

    def list(self, path: StrPath = ".") -> _Entries:
        """The names in a folder, sorted. Each also has `.size` and `.is_dir`."""
        return run(_list(self._handle.session, path))

    def remove(self, path: StrPath) -> None:
        """Remove a file, or a folder with all that it holds."""
        run(_remove(self._handle.session, path))

    def upload(self, host_path: StrPath, path: StrPath) -> None:
        """Copy a file or a folder of the host's to `path`."""
        run(_upload(self._handle.session, host_path, path))

    def download(self, path: StrPath, host_path: StrPath) -> None:
        """Copy a file to `host_path`, or a folder's content into it without replacing anything."""
        run(_download(self._handle.session, path, host_path))

    async def aread(self, path: StrPath) -> bytes:
        return await arun(_read(self._handle.session, path))

    async def awrite(self, path: StrPath, data: bytes | str) -> None:
        await arun(_write(self._handle.session, path, data))

    async def alist(self, path: StrPath = ".") -> _Entries:
        return await arun(_list(self._handle.session, path))

    async def aremove(self, path: StrPath) -> None:
        await arun(_remove(self._handle.session, path))

    async def aupload(self, host_path: StrPath, path: StrPath) -> None:
        await arun(_upload(self._handle.session, host_path, path))

    async def adownload(self, path: StrPath, host_path: StrPath) -> None:
        await arun(_download(self._handle.session, path, host_path))


def _guest_path(given: object) -> str:
    """Absolute and without `..`, so that the gate is shown the path that is used."""
    path = posixpath.normpath(posixpath.join("/workspace", arguments.path_text("path", given)))
    return f"/{path.lstrip('/')}"


async def _permitted(session: Session, kind: str, path: str) -> Guest:
    await session.require_permission(GateRequest(kind, path=path, scope=session.scope))
    return await session.guest()


async def read_file(session: Session, path: str) -> bytes:
    guest, content = await session.guest(), io.BytesIO()
    async with session.audit_log.operation("transfer", kind="read", path=path) as recorded:
        recorded["bytes"] = await transfers.pull(guest, path, content, session.largest_transfer)
    return content.getvalue()


async def write_file(session: Session, path: str, content: bytes) -> None:
    guest = await _permitted(session, "write", path)
    async with session.audit_log.operation("transfer", kind="write", path=path) as recorded:
        await transfers.push(guest, path, io.BytesIO(content))
        recorded["bytes"] = len(content)


async def _read(session: Session, given: object) -> bytes:
    return await read_file(session, _guest_path(given))


async def _write(session: Session, given: object, data: object) -> None:
    await write_file(session, _guest_path(given), arguments.content("data", data))


async def _list(session: Session, given: object) -> _Entries:
    path, guest = _guest_path(given), await session.guest()
    async with session.audit_log.operation("transfer", kind="list", path=path):
        return await transfers.list_folder(guest, path, recursive=False)


async def _remove(session: Session, given: object) -> None:
    guest = await _permitted(session, "remove", path := _guest_path(given))
    async with session.audit_log.operation("transfer", kind="remove", path=path):
        await transfers.act(guest, "remove", path)


async def _upload(session: Session, given_source: object, given: object) -> None:
    source, path = arguments.host_path("host_path", given_source), _guest_path(given)
    session.check_open()
    uploading = session.audit_log.operation("transfer", kind="upload", path=path, host_path=source)
    async with uploading as recorded:
        with host_files(f"upload {source}"):
            recorded["bytes"] = await _copy_in(session, source, path)


async def _copy_in(session: Session, source: Path, path: str) -> int:
    if source.exists() and not (source.is_file() or source.is_dir()):
        raise OSError(errno.EINVAL, "it is neither a regular file nor a folder")
    size = 0
    for relative, member in host_tree(source):
        place = _guest_path(f"{path}/{relative.as_posix()}")
        guest = await _permitted(session, "write", place)
        if member.is_dir():
            await transfers.act(guest, "make_folder", place)
            continue
        with member.open("rb") as file:
            await transfers.push(guest, place, file, executable=is_executable(member))
            size += file.tell()
    return size


async def _download(session: Session, given: object, given_target: object) -> None:
    path, target = _guest_path(given), arguments.host_path("host_path", given_target)
    guest = await session.guest()
    downloading = session.audit_log.operation(
        "transfer", kind="download", path=path, host_path=target
    )
    async with downloading as recorded:
        with host_files(f"download to {target}"):
            recorded["bytes"] = await _copy_out(session, guest, path, target)


async def _copy_out(session: Session, guest: Guest, path: str, target: Path) -> int:
    most, size = session.largest_transfer, 0
    try:
        entries = await transfers.list_folder(guest, path, recursive=True)
    except NotADirectoryError:
        return await _download_file(guest, path, target, most)
    target.mkdir(parents=True, exist_ok=True)
    _check_count(entries)
    give_up_at = time.monotonic() + _SECONDS_FOR_A_FOLDER
    for entry in entries:
        if time.monotonic() > give_up_at:
            raise file_error(
                errno.ETIMEDOUT,
                f"Downloading {path!r} took more than {_SECONDS_FOR_A_FOLDER} s. "
                "Pack it with tar first.",
            )
        await asyncio.sleep(0)  # making folders lets nothing else run
        if entry.is_dir:
            with session.exporter.folder(target, entry):
                continue
        with session.exporter.file(target, entry) as export:
            size += await transfers.pull(guest, f"{path}/{entry}", export.file, most - size)
    return size


def _check_count(entries: _Entries) -> None:
    """A hostile listing may imply far more folders than it names."""
    paths: set[int] = set()
    for entry in entries:
        path = str(entry)
        while path and hash(path) not in paths:
            paths.add(hash(path))
            path = path.rpartition("/")[0]
        if len(paths) > transfers.MAX_ENTRIES:
            raise OSError(errno.E2BIG, "it has too many files and folders")


async def _download_file(guest: Guest, path: str, target: Path, most: int) -> int:
    """The application chose this name itself, so it is replaced, in one step."""
    if target.is_dir():
        raise file_error(errno.EISDIR, f"{target} is a folder. Give the path that the file gets.")
    with replacing(target) as file:
        return await transfers.pull(guest, path, file, most)
