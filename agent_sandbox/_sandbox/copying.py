"""`upload` and `download`: whole files and folders between the host's disk and the guest."""

import errno
import logging
import os
import posixpath
import re
import time
from collections.abc import Callable
from pathlib import Path
from stat import S_ISREG

from agent_sandbox._atomic import atomic_write
from agent_sandbox._bridge import in_thread
from agent_sandbox._client import transfers
from agent_sandbox._client.guest import Guest
from agent_sandbox._client.listings import FileEntry
from agent_sandbox._config.arguments import StrPath, guest_path, host_path
from agent_sandbox._errors import file_error, host_files, some_of
from agent_sandbox._files import packing
from agent_sandbox._gate import GateRequest
from agent_sandbox._protocol.messages import ReadFile, UnpackTree
from agent_sandbox._sandbox.session import Session

logger = logging.getLogger("agent_sandbox")

# Each file has a deadline of its own, and a guest could take nearly that long over each.
_MAX_FOLDER_SECONDS = 3600
_GIT_FOLDER = re.compile(r"([^/]*/)*?\.git(?=/|\Z)", re.IGNORECASE)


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
    folder, name = posixpath.split(path)
    members, left_out = await in_thread(packing.members_to_upload, source, name or ".")
    for member in members:
        destination = guest_path(posixpath.join(folder, member.path))
        gate_request = GateRequest("write", path=destination, scope=session.scope)
        await session.gatekeeper.require(gate_request)
    guest = await session.guest()
    pieces = packing.in_pieces(members, packing.packed)
    await transfers.push_pieces(guest, UnpackTree(path=folder), pieces)
    if left_out:
        logger.warning(
            "The upload of %s left out what is not a file, a folder or a link within it: %s.",
            source,
            some_of(left_out),
        )
    return sum(member.status.st_size for member in members if S_ISREG(member.status.st_mode))


async def _copy_out(session: Session, guest: Guest, path: str, target: Path) -> int:
    try:
        entries = await transfers.list_folder(guest, path, recursive=True)
    except NotADirectoryError:
        return await _download_file(guest, path, target, session.max_transfer_bytes)
    target.mkdir(parents=True, exist_ok=True)
    await in_thread(_check_implied_folders, entries)
    is_in_repository = await in_thread(_repository_test, target, entries)
    give_up_at = time.monotonic() + _MAX_FOLDER_SECONDS
    size = 0
    renamed = []
    skipped = []
    for entry in entries:
        if time.monotonic() > give_up_at:
            raise file_error(
                errno.ETIMEDOUT,
                f"Downloading {path!r} took more than {_MAX_FOLDER_SECONDS} s. "
                "Pack it with tar first.",
            )
        if is_in_repository(entry) or not (entry.is_dir or entry._is_file):
            skipped.append(entry)
        elif entry.is_dir:
            await session.exporter.make_folder(target, entry)
        else:
            request = ReadFile(path=f"{path}/{entry}")
            bytes_left = session.max_transfer_bytes - size
            async with session.exporter.file(target, entry, unless_equal=True) as export:
                size += await transfers.pull(guest, request, export.file, bytes_left)
            if export.path != target / entry:
                renamed.append(entry)
    _report(target, renamed, skipped)
    return size


def _repository_test(target: Path, entries: list[FileEntry]) -> Callable[[str], bool]:
    """Tells whether a path lies in a `.git` that the host already has."""

    def git_folder(path: str) -> str | None:
        found = _GIT_FOLDER.match(path)
        return found and found[0]

    named = set(map(git_folder, entries))
    existing = {folder for folder in named if folder and os.path.lexists(target / folder)}
    return lambda path: git_folder(path) in existing


def _report(target: Path, renamed: list[FileEntry], skipped: list[FileEntry]) -> None:
    sentences = []
    if renamed:
        sentences.append(f"These differ from the host's, and got a suffix: {some_of(renamed)}.")
    if skipped:
        sentences.append(
            "Links, special files and what lies in the host's own `.git` were skipped: "
            f"{some_of(skipped)}."
        )
    if sentences:
        sentences.append("To bring edits back into a folder, use `workspace=` and `changes()`.")
        logger.warning("The download to %s is no exact copy. %s", target, " ".join(sentences))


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
