"""A client for the OpenAI Agents SDK's own sandbox runtime, `SandboxAgent`."""

import io
import os
from pathlib import Path
from typing import Any, Literal, Unpack

from agents.sandbox import Manifest
from agents.sandbox import errors as sdk
from agents.sandbox.session import (
    BaseSandboxClient,
    BaseSandboxSession,
    SandboxSession,
    SandboxSessionState,
)
from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec, resolve_snapshot
from agents.sandbox.types import ExecResult, User

from agent_sandbox._agents import operations
from agent_sandbox._agents.binding import Binding, SandboxOptions, Visit
from agent_sandbox._agents.runs import Caller, Run
from agent_sandbox._bridge import arun
from agent_sandbox._client import transfers
from agent_sandbox._errors import InvalidArgumentError, SandboxClosedError
from agent_sandbox._policy import Policy
from agent_sandbox._pool.leases import end_run
from agent_sandbox._sandbox import files
from agent_sandbox._sandbox.execution import exec_command
from agent_sandbox._sandbox.session import Session

_ROOT = "/workspace"
_ARCHIVE = "/tmp/.workspace.tar"


class _State(SandboxSessionState):
    type: Literal["agent_microvm"] = "agent_microvm"


class SandboxClient(BaseSandboxClient[None]):
    """For `SandboxRunConfig(client=...)`. Each session that the SDK opens is one sandbox."""

    backend_id = "agent_microvm"
    supports_default_options = True

    def __init__(self, policy: Policy | None = None, **options: Unpack[SandboxOptions]) -> None:
        if options.get("per", "agent") != "agent":
            raise InvalidArgumentError("SandboxClient takes no `per`: the SDK opens the sessions.")
        self._binding = Binding(policy, "session", **options)

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: None = None,
    ) -> SandboxSession:
        manifest = self._validate_manifest_for_create(manifest or Manifest())
        saved = resolve_snapshot(snapshot, os.urandom(16).hex())
        return await self.resume(_State(manifest=manifest, snapshot=saved))

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        """Always a fresh sandbox, which the SDK then fills from its snapshot of the workspace."""
        if state.manifest.root != _ROOT or state.manifest.users or state.manifest.groups:
            raise InvalidArgumentError(
                f"A guest has one user, who works in {_ROOT}. Leave the manifest's root, users and "
                "groups, and the agent's run_as, unset."
            )
        return self._wrap_session(_Session(self._binding, state))

    async def delete(self, session: SandboxSession) -> SandboxSession:
        await session._inner._shutdown_backend()
        return session

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(payload, _State)


class _Session(BaseSandboxSession):
    def __init__(self, binding: Binding, state: SandboxSessionState) -> None:
        self.state = state
        self._run = Run("openai-agents", nested=True)
        self._run.ended = True
        self._opened = binding.visit(Caller(self._run, ("sandbox",), run_ids=(self._run.id,)))
        self._env: dict[str, str] = {}

    @property
    def _visit(self) -> Visit:
        if self._run.ended:
            raise SandboxClosedError("This session is not running. Use it inside `async with`.")
        return self._opened

    async def _ensure_backend_started(self) -> None:
        self._env = await self.state.manifest.environment.resolve()
        self._run.ended = False
        await arun(self._visit.perform(Session.guest))

    async def _shutdown_backend(self) -> None:
        self._run.ended = True
        await arun(end_run(self._run.id))

    _after_start_failed = _shutdown_backend

    async def running(self) -> bool:
        return not self._run.ended

    async def _exec_internal(
        self, *command: str | Path, timeout: float | None = None
    ) -> ExecResult:
        words = list(map(str, command))
        result = await arun(operations.execute(self._visit, words, timeout, env=self._env))
        if result.status == "timeout":
            raise sdk.ExecTimeoutError(command=command, timeout_s=timeout or result.duration)
        return ExecResult(
            stdout=result.stdout.encode(),
            stderr=(result.stderr + operations.remarks(result)).encode(),
            exit_code=1 if result.exit_code is None else result.exit_code,
        )

    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        place = await self._validate_path_access(path)
        try:
            return io.BytesIO(await arun(operations.read_file(self._visit, str(place))))
        except FileNotFoundError as error:
            raise sdk.WorkspaceReadNotFoundError(path=path, cause=error) from error
        except OSError as error:
            raise sdk.WorkspaceArchiveReadError(path=path, cause=error) from error

    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        place = await self._validate_path_access(path, for_write=True)
        try:
            await arun(operations.write_file(self._visit, str(place), _content(data)))
        except OSError as error:
            raise sdk.WorkspaceArchiveWriteError(path=path, cause=error) from error

    async def persist_workspace(self) -> io.IOBase:
        skipped = [f"--exclude=./{path}" for path in self._persist_workspace_skip_relpaths()]

        async def pack(session: Session) -> io.BytesIO:
            if session.loss_untold:  # an empty workspace must not replace the last snapshot
                raise OSError(f"The sandbox ended because {session.loss_untold}.")
            await _tar(session, "--anchored", "--no-wildcards", *skipped, "-c", ".")
            archive = io.BytesIO(await files.read_file(session, _ARCHIVE))
            await transfers.act(await session.guest(), "remove", _ARCHIVE)
            return archive

        try:
            return await arun(self._visit.perform(pack))
        except OSError as error:
            raise sdk.WorkspaceArchiveReadError(path=Path(_ROOT), cause=error) from error

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        archive = _content(data)

        async def unpack(session: Session) -> None:
            await files.write_file(session, _ARCHIVE, archive)
            await _tar(session, "-x")  # in the guest, where a hostile archive can harm nothing
            await transfers.act(await session.guest(), "remove", _ARCHIVE)

        try:
            await arun(self._visit.perform(unpack))
        except OSError as error:
            raise sdk.WorkspaceArchiveWriteError(path=Path(_ROOT), cause=error) from error


def _content(data: Any) -> bytes:
    content = data.read()
    return content.encode() if isinstance(content, str) else bytes(content)


async def _tar(session: Session, *arguments: str) -> None:
    command = ["tar", "-f", _ARCHIVE, *arguments]
    result = await exec_command(session, command, _ROOT, None, None, None, None)
    if result.exit_code not in (0, 1):  # 1: a file changed while it was being read
        raise OSError(f"tar failed in the sandbox: {result.text[-500:]}")
