"""`sandbox.files`: the public class, and the operations on one file."""

import io
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import IO, Any

from agent_sandbox._bridge import arun, run
from agent_sandbox._client import transfers
from agent_sandbox._client.listings import FileEntry
from agent_sandbox._config import arguments
from agent_sandbox._config.arguments import StrPath, guest_path
from agent_sandbox._errors import host_files
from agent_sandbox._gate import GateRequest
from agent_sandbox._protocol.frames import MAX_PAYLOAD
from agent_sandbox._protocol.messages import Move, ReadFile, Remove, WriteFile
from agent_sandbox._sandbox.copying import download, upload
from agent_sandbox._sandbox.handle import Handle
from agent_sandbox._sandbox.session import Session

# Inside the class, `list` is a method.
_Entries = list[FileEntry]


class Files:
    """The guest's files, with the permissions that its code has.

    A relative path starts at /workspace. Besides the errors that it lists, each method raises
    `SandboxClosedError` on a closed sandbox, and `SandboxLostError` if the guest dies meanwhile.
    """

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    def read(self, path: StrPath) -> bytes:
        """Read a whole file.

        Args:
            path: The file in the guest.

        Returns:
            Its content.

        Raises:
            FileError: It is missing, is not a regular file, or may not be read.
        """
        return run(read_file(self._handle.session, path))

    def write(self, path: StrPath, data: bytes | str | IO[Any]) -> None:
        """Create or replace a file in one step, and make its parent folders. Its mode is kept.

        Args:
            path: The file in the guest.
            data: Bytes, a string to write as UTF-8, or an open file to stream.

        Raises:
            DeniedError: The gate refused.
            FileError: The file or its place is read-only, or the guest's disk is full.
        """
        run(self._change(write_file, path, data))

    def list(self, path: StrPath = ".") -> _Entries:
        """List a folder.

        Args:
            path: The folder in the guest.

        Returns:
            The names in it, sorted. Each is a `FileEntry`.

        Raises:
            FileError: It is missing, is not a folder, or has too many entries.
        """
        return run(_list_folder(self._handle.session, path))

    def stat(self, path: StrPath) -> FileEntry:
        """Describe a file, a folder or a link. A link is not followed.

        Args:
            path: Its path in the guest.

        Returns:
            Its name, with its size, kind, mode and time.

        Raises:
            FileError: It is missing, or lies in a folder that may not be entered.
        """
        return run(_status_of(self._handle.session, path))

    def exists(self, path: StrPath) -> bool:
        """Find out whether anything has this path. A link counts, wherever it leads.

        Args:
            path: The path in the guest.

        Returns:
            Whether `stat` would find it.

        Raises:
            FileError: It lies in a folder that may not be entered.
        """
        return run(_exists(self._handle.session, path))

    def move(self, source: StrPath, target: StrPath) -> None:
        """Rename a file or a folder, and make the new parent folders.

        Args:
            source: Its path in the guest.
            target: The path that it gets. A file that is there is replaced.

        Raises:
            DeniedError: The gate refused to remove the source, or to write the target.
            FileError: The source is missing, or cannot take the target's place.
        """
        run(self._change(_move, source, target))

    def remove(self, path: StrPath) -> None:
        """Remove a file, or a folder with all that it holds.

        Args:
            path: The file or folder in the guest.

        Raises:
            DeniedError: The gate refused.
            FileError: It is missing, or may not be removed.
        """
        run(self._change(remove_file, path))

    def upload(self, host_path: StrPath, path: StrPath) -> None:
        """Copy a file or a folder into the guest, with its modes, times and inner links.

        What is left out, such as a link to elsewhere on the host, is named in a logged warning.

        Args:
            host_path: The file or folder on the host.
            path: Its path in the guest.

        Raises:
            DeniedError: The gate refused one of the files.
            FileError: One could not be read on the host, or written in the guest.
        """
        run(self._change(upload, host_path, path))

    def download(self, path: StrPath, host_path: StrPath) -> None:
        """Copy a file or a folder to the host.

        The download of a folder skips links, files that the host already has with the same content,
        and a `.git` that the host already has. A logged warning names what was left out or renamed.
        Its files are never executable, and never go through a link.

        Args:
            path: The file or folder in the guest.
            host_path: For a file, the path to create or replace. For a folder, the folder that
                receives its content. There, a name that another content has taken gets a suffix.

        Raises:
            FileError: A file could not be read in the guest, or written on the host.
        """
        run(download(self._handle.session, path, host_path))

    async def aread(self, path: StrPath) -> bytes:
        """The async form of `read`."""
        return await arun(read_file(self._handle.session, path))

    async def awrite(self, path: StrPath, data: bytes | str | IO[Any]) -> None:
        """The async form of `write`."""
        await arun(self._change(write_file, path, data))

    async def alist(self, path: StrPath = ".") -> _Entries:
        """The async form of `list`."""
        return await arun(_list_folder(self._handle.session, path))

    async def astat(self, path: StrPath) -> FileEntry:
        """The async form of `stat`."""
        return await arun(_status_of(self._handle.session, path))

    async def aexists(self, path: StrPath) -> bool:
        """The async form of `exists`."""
        return await arun(_exists(self._handle.session, path))

    async def amove(self, source: StrPath, target: StrPath) -> None:
        """The async form of `move`."""
        await arun(self._change(_move, source, target))

    async def aremove(self, path: StrPath) -> None:
        """The async form of `remove`."""
        await arun(self._change(remove_file, path))

    async def aupload(self, host_path: StrPath, path: StrPath) -> None:
        """The async form of `upload`."""
        await arun(self._change(upload, host_path, path))

    async def adownload(self, path: StrPath, host_path: StrPath) -> None:
        """The async form of `download`."""
        await arun(download(self._handle.session, path, host_path))

    async def _change(self, operation: Callable[..., Awaitable[None]], *arguments: object) -> None:
        work = partial(operation, self._handle.session, *arguments)
        await self._handle.change("the application's change to a file", work)


async def read_file(session: Session, given_path: StrPath) -> bytes:
    path = guest_path(given_path)
    content = io.BytesIO()
    async with (
        session.use() as guest,
        session.audit_log.operation("transfer", kind="read", path=path) as recorded,
    ):
        request = ReadFile(path=path)
        recorded["bytes"] = await transfers.pull(guest, request, content, session.max_read_bytes)
    return content.getvalue()


async def write_file(session: Session, given_path: StrPath, data: bytes | str | IO[Any]) -> None:
    path = guest_path(given_path)
    content = data if hasattr(data, "read") else arguments.content("data", data)
    await session.gatekeeper.require(GateRequest("write", path=path, scope=session.scope))
    async with (
        session.use() as guest,
        session.audit_log.operation("transfer", kind="write", path=path) as recorded,
    ):
        request = WriteFile(path=path)
        if isinstance(content, bytes):
            await transfers.push(guest, request, io.BytesIO(content))
            recorded["bytes"] = len(content)
        else:
            recorded["bytes"] = await transfers.push_pieces(guest, request, _pieces_of(content))


def _pieces_of(file: Any) -> Iterator[bytes]:
    with host_files("read the given file", "Open it for reading."):
        while piece := arguments.content("What `data` reads", file.read(MAX_PAYLOAD)):
            yield piece


async def _move(session: Session, given_source: StrPath, given_target: StrPath) -> None:
    source = guest_path(given_source)
    target = guest_path(given_target)
    await session.gatekeeper.require(GateRequest("remove", path=source, scope=session.scope))
    await session.gatekeeper.require(GateRequest("write", path=target, scope=session.scope))
    async with (
        session.use() as guest,
        session.audit_log.operation("transfer", kind="move", path=source, target=target),
    ):
        await transfers.perform(guest, Move(path=source, target=target))


async def _status_of(session: Session, given_path: StrPath) -> FileEntry:
    path = guest_path(given_path)
    async with (
        session.use() as guest,
        session.audit_log.operation("transfer", kind="stat", path=path),
    ):
        return await transfers.status_of(guest, path)


async def _exists(session: Session, given_path: StrPath) -> bool:
    path = guest_path(given_path)
    # A start may fail for a missing file too, and that is no answer.
    await session.guest()
    try:
        await _status_of(session, path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


async def remove_file(session: Session, given_path: StrPath) -> None:
    path = guest_path(given_path)
    await session.gatekeeper.require(GateRequest("remove", path=path, scope=session.scope))
    async with (
        session.use() as guest,
        session.audit_log.operation("transfer", kind="remove", path=path),
    ):
        await transfers.perform(guest, Remove(path=path))


async def _list_folder(session: Session, given_path: StrPath) -> _Entries:
    path = guest_path(given_path)
    async with (
        session.use() as guest,
        session.audit_log.operation("transfer", kind="list", path=path),
    ):
        return await transfers.list_folder(guest, path, recursive=False)
