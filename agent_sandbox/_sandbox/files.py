"""`sandbox.files`: the public class, and the operations on one file."""

import io
from collections.abc import Awaitable, Callable
from functools import partial

from agent_sandbox._bridge import arun, run
from agent_sandbox._client import transfers
from agent_sandbox._client.listings import FileEntry
from agent_sandbox._config import arguments
from agent_sandbox._config.arguments import StrPath, guest_path
from agent_sandbox._gate import GateRequest
from agent_sandbox._protocol.messages import ReadFile, Remove, WriteFile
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

    def write(self, path: StrPath, data: bytes | str) -> None:
        """Create or replace a file in one step, and make its parent folders.

        Args:
            path: The file in the guest.
            data: Bytes, or a string to write as UTF-8.

        Raises:
            DeniedError: The gate refused.
            FileError: The place is read-only, or the guest's disk is full.
        """
        run(self._change(write_file, path, data))

    def list(self, path: StrPath = ".") -> _Entries:
        """List a folder.

        Args:
            path: The folder in the guest.

        Returns:
            The names in it, sorted. Each also has `.size` and `.is_dir`.

        Raises:
            FileError: It is missing, is not a folder, or has too many entries.
        """
        return run(_list_folder(self._handle.session, path))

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
        """Copy a file or a folder into the guest.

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

        Args:
            path: The file or folder in the guest.
            host_path: For a file, the path to create or replace. For a folder, the folder that
                receives its content. There, a name that is taken gets a suffix.

        Raises:
            FileError: A file could not be read in the guest, or written on the host.
        """
        run(download(self._handle.session, path, host_path))

    async def aread(self, path: StrPath) -> bytes:
        """The async form of `read`."""
        return await arun(read_file(self._handle.session, path))

    async def awrite(self, path: StrPath, data: bytes | str) -> None:
        """The async form of `write`."""
        await arun(self._change(write_file, path, data))

    async def alist(self, path: StrPath = ".") -> _Entries:
        """The async form of `list`."""
        return await arun(_list_folder(self._handle.session, path))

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
        recorded["bytes"] = await transfers.pull(
            guest, request, content, session.max_transfer_bytes
        )
    return content.getvalue()


async def write_file(session: Session, given_path: StrPath, data: bytes | str) -> None:
    path = guest_path(given_path)
    content = arguments.content("data", data)
    await session.gatekeeper.require(GateRequest("write", path=path, scope=session.scope))
    async with (
        session.use() as guest,
        session.audit_log.operation("transfer", kind="write", path=path) as recorded,
    ):
        await transfers.push(guest, WriteFile(path=path), io.BytesIO(content))
        recorded["bytes"] = len(content)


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
