"""The private names of the SDK's sandbox clients and sessions that `SandboxClient` depends on."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from agents.sandbox import Manifest
from agents.sandbox.session import (
    BaseSandboxClient,
    BaseSandboxSession,
    SandboxSession,
    SandboxSessionState,
)
from agents.sandbox.types import ExecResult, User

from agent_sandbox.integrations._openai_agents._compat import has_names
from agent_sandbox.integrations._probe import Probe


def _has_method(kind: type, name: str) -> Callable[[], bool]:
    return lambda: hasattr(kind, name)


command_probe = Probe(
    "openai-agents",
    "a gate's Ask about a SandboxAgent's command is a denial",
    {
        "shell_tool": has_names(
            "agents.sandbox.capabilities.tools.shell_tool",
            "_resolve_shell",
            "_resolve_workdir_command",
        ),
        "_prepare_exec_command": _has_method(BaseSandboxSession, "_prepare_exec_command"),
    },
)
_CLIENT_METHODS = (
    "_validate_manifest_for_create",
    "_wrap_session",
    "_deserialize_session_state_payload",
)
_SESSION_METHODS = (
    "_ensure_backend_started",
    "_shutdown_backend",
    "_after_start_failed",
    "_exec_internal",
    "_validate_path_access",
    "_persist_workspace_skip_relpaths",
    "_set_start_state_preserved",
    "_can_reuse_restorable_snapshot_workspace",
    "_after_start",
)
client_probe = Probe(
    "openai-agents",
    "SandboxClient's sessions may fail, or stay open until they expire",
    {
        **{name: _has_method(BaseSandboxClient, name) for name in _CLIENT_METHODS},
        **{name: _has_method(BaseSandboxSession, name) for name in _SESSION_METHODS},
        "SandboxSession._inner": lambda: "_inner" in SandboxSession.__annotations__,
    },
)


def command_of(tool: Any, arguments: Any) -> list[str]:
    """What an ExecCommandTool will have its session run."""
    module = import_module("agents.sandbox.capabilities.tools.shell_tool")
    line = module._resolve_workdir_command(
        session=tool.session,
        workspace_scope=tool.workspace_scope,
        command=arguments.cmd,
        workdir=arguments.workdir,
    )
    shell = module._resolve_shell(arguments.shell, arguments.login)
    return list(tool.session._prepare_exec_command(line, shell=shell, user=tool.user))


def unwrapped(session: object) -> object:
    return getattr(session, "_inner", session)


class SessionBase(BaseSandboxSession):
    """The SDK's session, with names of our own for its private hooks and helpers."""

    @abstractmethod
    async def _start_sandbox(self) -> bool:
        """Returns whether the sandbox has the files that this session left."""

    @abstractmethod
    async def _workspace_is_ready(self) -> None: ...

    @abstractmethod
    async def _close_sandbox(self) -> None: ...

    @abstractmethod
    async def _run_command(self, command: list[str], timeout: float | None) -> ExecResult: ...

    async def _checked_path(self, path: Path, *, for_write: bool = False) -> str:
        return str(await self._validate_path_access(path, for_write=for_write))

    def _argv(
        self, command: Sequence[str | Path], shell: bool | list[str], user: str | User | None
    ) -> list[str]:
        return self._prepare_exec_command(*command, shell=shell, user=user)

    def _paths_not_to_persist(self) -> set[Path]:
        return self._persist_workspace_skip_relpaths()

    async def _ensure_backend_started(self) -> None:
        self._has_its_files = await self._start_sandbox()
        if self._has_its_files:
            self._set_start_state_preserved(True)

    async def _can_reuse_restorable_snapshot_workspace(self) -> bool:
        # Another branch of the session may have written the SDK's snapshot since.
        return self._has_its_files

    async def _after_start(self) -> None:
        await self._workspace_is_ready()

    async def _shutdown_backend(self) -> None:
        await self._close_sandbox()

    async def _after_start_failed(self) -> None:
        await self._close_sandbox()

    async def _exec_internal(
        self, *command: str | Path, timeout: float | None = None
    ) -> ExecResult:
        return await self._run_command([str(word) for word in command], timeout)


def validate_manifest(client: BaseSandboxClient[None], manifest: Manifest) -> Manifest:
    return client._validate_manifest_for_create(manifest)


def wrap_session(client: BaseSandboxClient[None], session: SessionBase) -> SandboxSession:
    return client._wrap_session(session)


async def shut_down(session: SandboxSession) -> None:
    await session._inner._shutdown_backend()


def deserialize_state(
    payload: Mapping[str, object], kind: type[SandboxSessionState]
) -> SandboxSessionState:
    return BaseSandboxClient._deserialize_session_state_payload(payload, kind)
