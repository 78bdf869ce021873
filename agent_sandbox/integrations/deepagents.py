"""A sandbox backend for deepagents."""

import inspect
import os
import posixpath
from collections.abc import Callable, Coroutine
from functools import partial, wraps
from typing import Any, Self, TypeVar, Unpack, cast

from agent_sandbox._agents import operations
from agent_sandbox._agents.call_context import CallContext
from agent_sandbox._agents.options import SlotOptions
from agent_sandbox._agents.runs import APPLICATION
from agent_sandbox._agents.scope import ScopeEntry, current_entry, scope, scope_group
from agent_sandbox._agents.tool_config import ToolConfig
from agent_sandbox._bridge import arun, run
from agent_sandbox._config.options import lists_options, reject_unknown
from agent_sandbox._policy import Policy
from agent_sandbox._pool.leases import close_group
from agent_sandbox._result import Result
from agent_sandbox.integrations._extras import needs_extra

with needs_extra("deepagents"):
    from deepagents.backends.protocol import (
        ExecuteResponse,
        FileDownloadResponse,
        FileUploadResponse,
    )
    from deepagents.backends.sandbox import BaseSandbox

    from agent_sandbox.integrations._langchain import runs
    from agent_sandbox.integrations._langchain.calls import CallSite, register_tools

__all__ = ["SandboxBackend"]

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")
_Work = Callable[[CallContext], Coroutine[Any, Any, T]]

# deepagents keeps its own files in these folders of the root, which is read-only in a guest.
_ARTIFACT_FOLDERS = ("large_tool_results", "conversation_history", "blobs")
_TOOLS = ("execute", "ls", "read_file", "write_file", "edit_file", "delete", "glob", "grep")
# deepagents gives this tool a few seconds, and catches whatever it raises.
_HURRIED_TOOLS = ("glob",)
_ERROR_CODES = {
    FileNotFoundError: "file_not_found",
    PermissionError: "permission_denied",
    IsADirectoryError: "is_directory",
}


def _relocated(path: str) -> str:
    is_artifact = path.startswith("/") and path.split("/")[1] in _ARTIFACT_FOLDERS
    return f"/tmp/deepagents{path}" if is_artifact else path


def _relocating(method: F) -> F:
    """Wrap one of the base class's file methods, so that its path is relocated first."""
    signature = inspect.signature(method)
    name = "file_path" if "file_path" in signature.parameters else "path"

    @wraps(method)
    def relocating(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        path = call.arguments.get(name)
        if isinstance(path, str):
            call.arguments[name] = _relocated(path)
        return method(*call.args, **call.kwargs)

    return cast(F, relocating)


class SandboxBackend(BaseSandbox):
    """Gives each deep agent, and each sub-agent that `task` starts, a sandbox of its own.

    Calls that the application makes outside any agent or `scope()` reach one more sandbox, which
    no agent sees and `close()` ends.
    """

    @lists_options
    def __init__(self, policy: Policy | None = None, **options: Unpack[SlotOptions]) -> None:
        """Check the options. Nothing starts yet.

        Args:
            policy: What the code may use and reach. A scope can narrow it. By default, `Policy()`.
            **options

        Raises:
            InvalidArgumentError: If an option is invalid.
            FileError: If an input does not exist.
        """
        reject_unknown(options, SlotOptions)
        self._config = ToolConfig("deepagents", policy, options)
        register_tools(_TOOLS, self._config)
        self._application_entry = ScopeEntry(scope(), None)
        self._id = f"agent-sandbox-{os.urandom(8).hex()}"

    @property
    def id(self) -> str:
        """A random name for this backend. It is the same for all of its sandboxes."""
        return self._id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Run a shell command in the caller's sandbox.

        Args:
            command: The command, as bash reads it.
            timeout: The most seconds that it may take. This can only shorten the policy's.

        Returns:
            Its output and exit code. A denial or a full pool is output too, with exit code 1.

        Raises:
            BackendUnavailableError: If no sandbox can start.
        """
        work = partial(operations.execute, command=command, timeout=timeout)
        return _response(self._perform(work))

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        """Write files into the caller's sandbox.

        Args:
            files: The absolute path and the content of each file.

        Returns:
            A response for each file, whose `error` is set if it was not written.

        Raises:
            BackendUnavailableError: If no sandbox can start.
        """
        return self._perform(partial(_upload, files=files))

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        """Read files from the caller's sandbox.

        Args:
            paths: The absolute path of each file.

        Returns:
            A response for each file, with its `content` or an `error`.

        Raises:
            BackendUnavailableError: If no sandbox can start.
        """
        return self._perform(partial(_download, paths=paths))

    def close(self) -> None:
        """End the application's own sandbox. An agent's sandbox ends with its run or scope."""
        run(close_group(scope_group(self._application_entry.path)))

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """The async form of `execute`."""
        work = partial(operations.execute, command=command, timeout=timeout)
        return _response(await self._aperform(work))

    async def aupload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        """The async form of `upload_files`."""
        return await self._aperform(partial(_upload, files=files))

    async def adownload_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        """The async form of `download_files`."""
        return await self._aperform(partial(_download, paths=paths))

    async def aclose(self) -> None:
        """The async form of `close`."""
        await arun(close_group(scope_group(self._application_entry.path)))

    ls = _relocating(BaseSandbox.ls)
    als = _relocating(BaseSandbox.als)
    read = _relocating(BaseSandbox.read)
    aread = _relocating(BaseSandbox.aread)
    write = _relocating(BaseSandbox.write)
    awrite = _relocating(BaseSandbox.awrite)
    edit = _relocating(BaseSandbox.edit)
    aedit = _relocating(BaseSandbox.aedit)
    grep = _relocating(BaseSandbox.grep)
    agrep = _relocating(BaseSandbox.agrep)
    glob = _relocating(BaseSandbox.glob)
    aglob = _relocating(BaseSandbox.aglob)
    delete = _relocating(BaseSandbox.delete)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _perform(self, work: _Work[T]) -> T:
        site = CallSite(self._config, is_async=False, hurried_tools=_HURRIED_TOOLS)
        with site.in_turn():
            site.pause_with_earlier_calls()
            return run(work(self._context(site)))

    async def _aperform(self, work: _Work[T]) -> T:
        site = CallSite(self._config, is_async=True, hurried_tools=_HURRIED_TOOLS)
        async with site.ain_turn():
            site.pause_with_earlier_calls()
            return await arun(work(self._context(site)))

    def _context(self, site: CallSite) -> CallContext:
        caller = site.caller
        entry = site.entry
        is_in_scope = entry is not None or current_entry() is not None
        if caller == APPLICATION and not is_in_scope and not runs.is_inside_a_run():
            entry = self._application_entry
        return CallContext(self._config, caller, entry)


def _response(result: Result) -> ExecuteResponse:
    return ExecuteResponse(
        output=result.text + operations.format_notices(result),
        exit_code=1 if result.exit_code is None else result.exit_code,
        truncated=result.dropped_bytes > 0,
    )


async def _upload(context: CallContext, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
    responses = []
    for path, content in files:
        response = FileUploadResponse(path)
        responses.append(response)
        try:
            await operations.write_file(context, _checked(path), content)
        except OSError as error:
            response.error = _error_code(error)
    return responses


async def _download(context: CallContext, paths: list[str]) -> list[FileDownloadResponse]:
    responses = []
    for path in paths:
        response = FileDownloadResponse(path)
        responses.append(response)
        try:
            response.content = await operations.read_file(context, _checked(path))
        except OSError as error:
            response.error = _error_code(error)
    return responses


def _checked(path: str) -> str:
    if not posixpath.isabs(path) or "\0" in path:
        raise OSError("invalid_path")
    return _relocated(path)


def _error_code(error: OSError) -> str:
    for kind, code in _ERROR_CODES.items():
        if isinstance(error, kind):
            return code
    return str(error)
