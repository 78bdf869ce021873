"""A sandbox backend for deepagents."""

import inspect
import os
import posixpath
from collections.abc import Callable
from functools import wraps
from typing import Any, Self, TypeVar, Unpack, cast

from agent_sandbox._agents import operations
from agent_sandbox._agents.binding import Binding, SandboxOptions, Visit
from agent_sandbox._agents.runs import APPLICATION
from agent_sandbox._agents.scope import Turn, scope
from agent_sandbox._bridge import arun, run
from agent_sandbox._policy import Policy
from agent_sandbox._pool.leases import end_scope
from agent_sandbox._result import Result
from agent_sandbox.integrations._extras import needs_extra

with needs_extra("deepagents"):
    from deepagents.backends.protocol import (
        ExecuteResponse,
        FileDownloadResponse,
        FileUploadResponse,
    )
    from deepagents.backends.sandbox import BaseSandbox

    from agent_sandbox.integrations import _langchain_runs as runs

__all__ = ["SandboxBackend"]

F = TypeVar("F", bound=Callable[..., Any])

# deepagents keeps its own files in these folders of the root, which is read-only in a guest.
_ARTIFACTS = ("large_tool_results", "conversation_history", "blobs")
_ERRORS = {
    FileNotFoundError: "file_not_found",
    PermissionError: "permission_denied",
    IsADirectoryError: "is_directory",
}


def _relocated(path: str) -> str:
    is_artifact = path.startswith("/") and path.split("/")[1] in _ARTIFACTS
    return f"/tmp/deepagents{path}" if is_artifact else path


def _relocating(method: F) -> F:
    signature = inspect.signature(method)
    name = "file_path" if "file_path" in signature.parameters else "path"

    @wraps(method)
    def relocating(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        if isinstance(path := call.arguments.get(name), str):
            call.arguments[name] = _relocated(path)
        return method(*call.args, **call.kwargs)

    return cast(F, relocating)


class SandboxBackend(BaseSandbox):
    """Gives each deep agent, and each sub-agent that `task` starts, a sandbox of its own.

    Calls that the application makes outside any agent or `scope()` reach one more sandbox, which
    no agent sees and `close()` ends. docs/tools.md describes the options.
    """

    def __init__(self, policy: Policy | None = None, **options: Unpack[SandboxOptions]) -> None:
        self._binding = Binding(policy, "deepagents", **options)
        self._own = Turn(scope(), None)
        self._id = f"agent-sandbox-{os.urandom(8).hex()}"

    @property
    def id(self) -> str:
        return self._id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        return _response(run(operations.execute(self._visit(), command, timeout)))

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return run(_upload(self._visit(), files))

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return run(_download(self._visit(), paths))

    def close(self) -> None:
        run(end_scope(self._own.id, None))

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        return _response(await arun(operations.execute(self._visit(), command, timeout)))

    async def aupload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return await arun(_upload(self._visit(), files))

    async def adownload_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return await arun(_download(self._visit(), paths))

    async def aclose(self) -> None:
        await arun(end_scope(self._own.id, None))

    ls, als = _relocating(BaseSandbox.ls), _relocating(BaseSandbox.als)
    read, aread = _relocating(BaseSandbox.read), _relocating(BaseSandbox.aread)
    write, awrite = _relocating(BaseSandbox.write), _relocating(BaseSandbox.awrite)
    edit, aedit = _relocating(BaseSandbox.edit), _relocating(BaseSandbox.aedit)
    grep, agrep = _relocating(BaseSandbox.grep), _relocating(BaseSandbox.agrep)
    glob, aglob = _relocating(BaseSandbox.glob), _relocating(BaseSandbox.aglob)
    delete = _relocating(BaseSandbox.delete)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _visit(self) -> Visit:
        visit = runs.visit(self._binding)
        if visit.caller == APPLICATION and visit.turn is None and not runs.is_inside_a_run():
            return self._binding.visit(APPLICATION, self._own)
        return visit


def _response(result: Result) -> ExecuteResponse:
    return ExecuteResponse(
        output=result.text + operations.remarks(result),
        exit_code=1 if result.exit_code is None else result.exit_code,
        truncated=result.dropped_bytes > 0,
    )


async def _upload(visit: Visit, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
    responses = []
    for path, content in files:
        responses.append(response := FileUploadResponse(path))
        try:
            await operations.write_file(visit, _checked(path), content)
        except OSError as error:
            response.error = _error_code(error)
    return responses


async def _download(visit: Visit, paths: list[str]) -> list[FileDownloadResponse]:
    responses = []
    for path in paths:
        responses.append(response := FileDownloadResponse(path))
        try:
            response.content = await operations.read_file(visit, _checked(path))
        except OSError as error:
            response.error = _error_code(error)
    return responses


def _checked(path: str) -> str:
    if not posixpath.isabs(path) or "\0" in path:
        raise OSError("invalid_path")
    return _relocated(path)


def _error_code(error: OSError) -> str:
    return next((code for kind, code in _ERRORS.items() if isinstance(error, kind)), str(error))
