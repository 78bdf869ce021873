"""A sandbox backend for deepagents."""

import inspect
import os
import posixpath
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, Self, TypeVar, Unpack, cast

from agent_sandbox._agents import operations
from agent_sandbox._agents.call_context import CallContext
from agent_sandbox._agents.current import Locator
from agent_sandbox._agents.options import SlotOptions
from agent_sandbox._agents.replies import Reply
from agent_sandbox._agents.runs import APPLICATION
from agent_sandbox._agents.scope import ScopeEntry, current_entry, scope, scope_group
from agent_sandbox._agents.tool_config import ToolConfig
from agent_sandbox._bridge import arun, run
from agent_sandbox._config.options import lists_options, reject_unknown
from agent_sandbox._gate import Decision
from agent_sandbox._policy import Policy
from agent_sandbox._pool.leases import close_group
from agent_sandbox.integrations._extras import needs_extra

with needs_extra("deepagents"):
    from deepagents.backends.protocol import (
        ExecuteResponse,
        FileDownloadResponse,
        FileUploadResponse,
    )
    from deepagents.backends.sandbox import BaseSandbox

    from agent_sandbox.integrations._langchain import runs
    from agent_sandbox.integrations._langchain.backend_calls import (
        Action,
        BackendCall,
        file_operation,
    )
    from agent_sandbox.integrations._langchain.calls import CallSite, register_tools

__all__ = ["SandboxBackend"]

F = TypeVar("F", bound=Callable[..., Any])

# deepagents keeps its own files in these folders of the root, which is read-only in a guest.
_ARTIFACT_FOLDERS = ("large_tool_results", "conversation_history", "blobs")
_TOOLS = ("execute", "ls", "read_file", "write_file", "edit_file", "delete", "glob", "grep")
# deepagents catches whatever these tools raise, and gives `glob` only a few seconds.
_HURRIED_TOOLS = ("glob", "compact_conversation")
_ERROR_CODES = {
    FileNotFoundError: "file_not_found",
    PermissionError: "permission_denied",
    IsADirectoryError: "is_directory",
}


def _relocated(path: str) -> str:
    is_artifact = path.startswith("/") and path.split("/")[1] in _ARTIFACT_FOLDERS
    return f"/tmp/deepagents{path}" if is_artifact else path


def _file_method(method: F, tool_name: str) -> F:
    """Wrap one of the base class's, so that it is one operation and its path is relocated."""
    signature = inspect.signature(method)
    name = "file_path" if "file_path" in signature.parameters else "path"

    @contextmanager
    def operation(*args: Any, **kwargs: Any) -> Iterator[inspect.BoundArguments]:
        call = signature.bind(*args, **kwargs)
        path = call.arguments.get(name)
        if isinstance(path, str):
            call.arguments[name] = _relocated(path)
        shown = {key: value for key, value in call.arguments.items() if key != "self"}
        token = file_operation.set(Action(tool_name, shown))
        try:
            yield call
        finally:
            file_operation.reset(token)

    @wraps(method)
    def blocking(*args: Any, **kwargs: Any) -> Any:
        with operation(*args, **kwargs) as call:
            return method(*call.args, **call.kwargs)

    @wraps(method)
    async def awaiting(*args: Any, **kwargs: Any) -> Any:
        with operation(*args, **kwargs) as call:
            return await method(*call.args, **call.kwargs)

    return cast(F, awaiting if inspect.iscoroutinefunction(method) else blocking)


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
        return _response(self._perform(_command(command, timeout)))

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        """Write files into the caller's sandbox.

        Args:
            files: The absolute path and the content of each file.

        Returns:
            A response for each file, whose `error` is set if it was not written.

        Raises:
            BackendUnavailableError: If no sandbox can start.
        """
        return [_uploaded(path, self._perform(_upload(path, data))) for path, data in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        """Read files from the caller's sandbox.

        Args:
            paths: The absolute path of each file.

        Returns:
            A response for each file, with its `content` or an `error`.

        Raises:
            BackendUnavailableError: If no sandbox can start.
        """
        return [_downloaded(path, self._perform(_download(path))) for path in paths]

    def close(self) -> None:
        """End the application's own sandbox. An agent's sandbox ends with its run or scope."""
        run(close_group(scope_group(self._application_entry.path)))

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """The async form of `execute`."""
        return _response(await self._aperform(_command(command, timeout)))

    async def aupload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        """The async form of `upload_files`."""
        return [_uploaded(path, await self._aperform(_upload(path, data))) for path, data in files]

    async def adownload_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        """The async form of `download_files`."""
        return [_downloaded(path, await self._aperform(_download(path))) for path in paths]

    async def aclose(self) -> None:
        """The async form of `close`."""
        await arun(close_group(scope_group(self._application_entry.path)))

    ls = _file_method(BaseSandbox.ls, "ls")
    als = _file_method(BaseSandbox.als, "ls")
    read = _file_method(BaseSandbox.read, "read_file")
    aread = _file_method(BaseSandbox.aread, "read_file")
    write = _file_method(BaseSandbox.write, "write_file")
    awrite = _file_method(BaseSandbox.awrite, "write_file")
    edit = _file_method(BaseSandbox.edit, "edit_file")
    aedit = _file_method(BaseSandbox.aedit, "edit_file")
    grep = _file_method(BaseSandbox.grep, "grep")
    agrep = _file_method(BaseSandbox.agrep, "grep")
    glob = _file_method(BaseSandbox.glob, "glob")
    aglob = _file_method(BaseSandbox.aglob, "glob")
    delete = _file_method(BaseSandbox.delete, "delete")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _locator(self) -> Locator:
        return Locator(self._locate, self._alocate)

    def _locate(self) -> CallContext:
        site = CallSite(self._config, is_async=False)
        with site.in_turn():
            return self._context(site)

    async def _alocate(self) -> CallContext:
        site = CallSite(self._config, is_async=True)
        async with site.ain_turn():
            return self._context(site)

    def _perform(self, call: BackendCall) -> Any:
        site = CallSite(self._config, is_async=False, hurried_tools=_HURRIED_TOOLS)
        return call.perform(site, self._context(site))

    async def _aperform(self, call: BackendCall) -> Any:
        site = CallSite(self._config, is_async=True, hurried_tools=_HURRIED_TOOLS)
        return await call.aperform(site, self._context(site))

    def _context(self, site: CallSite) -> CallContext:
        caller = site.caller
        entry = site.entry
        is_in_scope = entry is not None or current_entry() is not None
        if caller == APPLICATION and not is_in_scope and not runs.is_inside_a_run():
            entry = self._application_entry
        return CallContext(self._config, caller, entry)


def _command(command: str, timeout: int | None) -> BackendCall:
    async def work(context: CallContext, decision: Decision) -> object:
        return await operations.execute(context, command, timeout, decision=decision)

    request = partial(operations.exec_request, command)
    return BackendCall(Action("execute", {"command": command}), request, work)


def _response(reply: Reply) -> ExecuteResponse:
    result = reply.result
    return ExecuteResponse(
        output=reply.text,
        exit_code=1 if result.exit_code is None else result.exit_code,
        truncated=result.dropped_bytes > 0,
    )


def _upload(path: str, content: bytes) -> BackendCall:
    async def work(context: CallContext, decision: Decision) -> FileUploadResponse:
        try:
            await operations.write_file(context, _checked(path), content, decision=decision)
        except OSError as error:
            return FileUploadResponse(path, error=_error_code(error))
        return FileUploadResponse(path)

    request = partial(operations.write_request, _relocated(path)) if _is_valid(path) else None
    action = Action("upload_files", {"path": _relocated(path), "size": len(content)})
    return BackendCall(action, request, work, content)


def _uploaded(path: str, outcome: FileUploadResponse | Reply) -> FileUploadResponse:
    return FileUploadResponse(path, error=outcome.text) if isinstance(outcome, Reply) else outcome


def _download(path: str) -> BackendCall:
    async def work(context: CallContext, decision: Decision) -> FileDownloadResponse:
        try:
            return FileDownloadResponse(path, await operations.read_file(context, _checked(path)))
        except OSError as error:
            return FileDownloadResponse(path, error=_error_code(error))

    return BackendCall(Action("download_files", {"path": path}), None, work)


def _downloaded(path: str, outcome: FileDownloadResponse | Reply) -> FileDownloadResponse:
    return FileDownloadResponse(path, error=outcome.text) if isinstance(outcome, Reply) else outcome


def _is_valid(path: str) -> bool:
    return posixpath.isabs(path) and "\0" not in path


def _checked(path: str) -> str:
    if not _is_valid(path):
        raise OSError("invalid_path")
    return _relocated(path)


def _error_code(error: OSError) -> str:
    for kind, code in _ERROR_CODES.items():
        if isinstance(error, kind):
            return code
    return str(error)
