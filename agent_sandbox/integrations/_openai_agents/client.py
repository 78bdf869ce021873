"""A client for the OpenAI Agents SDK's own sandbox runtime, `SandboxAgent`."""

import asyncio
import io
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Unpack
from weakref import WeakSet

from agents.sandbox import Manifest
from agents.sandbox import errors as sdk
from agents.sandbox.capabilities import FilesystemToolSet, ShellToolSet
from agents.sandbox.session import (
    BaseSandboxClient,
    SandboxSession,
    SandboxSessionState,
)
from agents.sandbox.session.pty_types import PtyExecUpdate
from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec, resolve_snapshot
from agents.sandbox.types import ExecResult, User

from agent_sandbox._agents import operations
from agent_sandbox._agents.call_context import CallContext
from agent_sandbox._agents.current import Locator
from agent_sandbox._agents.history import History, Mark
from agent_sandbox._agents.options import SlotOptions
from agent_sandbox._agents.runs import Caller, Run
from agent_sandbox._agents.tool_config import ToolConfig
from agent_sandbox._bridge import arun
from agent_sandbox._config.options import lists_options, reject_unknown
from agent_sandbox._errors import InvalidArgumentError, SandboxClosedError
from agent_sandbox._gate import Approved, Ask
from agent_sandbox._policy import Policy
from agent_sandbox._pool.leases import close_group
from agent_sandbox._sandbox import files
from agent_sandbox._sandbox.execution import exec_command
from agent_sandbox._sandbox.session import Session
from agent_sandbox.integrations._openai_agents import (
    _client_compat,
    client_approvals,
    host_tools,
    runs,
    terminals,
)
from agent_sandbox.integrations._progress import Progress, no_marks

_ROOT = "/workspace"
_ARCHIVE = "/tmp/.workspace.tar"
_FILES_LOST = (
    "This is a fresh sandbox. The files of the one before are gone, since no store or snapshot "
    "had them."
)

# Those that have had a session. A blocking tool's thread has no other way to its run's loop.
_loops: WeakSet[asyncio.AbstractEventLoop] = WeakSet()


class _State(SandboxSessionState):
    type: Literal["agent_microvm"] = "agent_microvm"
    progress: dict[str, Any] | None = None


class SandboxClient(BaseSandboxClient[None]):
    """A client for `SandboxRunConfig(client=...)`. Each session of the SDK's is one sandbox."""

    backend_id = "agent_microvm"
    supports_default_options = True

    @lists_options
    def __init__(self, policy: Policy | None = None, **options: Unpack[SlotOptions]) -> None:
        """Check the options. `per` is refused, since the SDK opens the sessions.

        Args:
            policy: What the code may use and reach. A scope can narrow it. By default, `Policy()`.
            **options

        Raises:
            InvalidArgumentError: If an option is invalid.
            FileError: If an input does not exist.
        """
        reject_unknown(options, SlotOptions)
        if options.get("per", "agent") != "agent":
            raise InvalidArgumentError("SandboxClient takes no `per`: the SDK opens the sessions.")
        if options.get("inherit"):
            raise InvalidArgumentError(
                "SandboxClient takes no `inherit`: the SDK fills each session's workspace itself."
            )
        if options.get("sandbox") is not None:
            raise InvalidArgumentError(
                "SandboxClient takes no `sandbox`: the SDK opens and closes the sessions."
            )
        self._config = ToolConfig("session", policy, options)
        self._locator = Locator(self._current_context)
        _client_compat.client_probe.passes()

    def configure_tools(self, tools: ShellToolSet | FilesystemToolSet) -> None:
        """Make the gate's `Ask` pause a run, as in `Shell(configure_tools=client.configure_tools)`.

        Args:
            tools: Those of a `Shell` or a `Filesystem` capability, which are changed in place.
        """
        tool = tools.exec_command if isinstance(tools, ShellToolSet) else tools.apply_patch
        session = _client_compat.unwrapped(tool.session)
        if isinstance(session, _Session):
            client_approvals.ask_through(tools, session.call_context)

    def _current_context(self) -> CallContext:
        for loop in list(_loops):
            runtime = runs.current_runner(loop).sandbox_runtime
            session = _client_compat.unwrapped(getattr(runtime, "current_session", None))
            if isinstance(session, _Session) and session.call_context.tool is self._config:
                return session.running_context()
        raise InvalidArgumentError(
            "This client has no session here. Ask from a tool of a SandboxAgent that runs with it."
        )

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: None = None,
    ) -> SandboxSession:
        """Make a session. Its sandbox starts when the session does.

        Args:
            snapshot: Where the SDK keeps the workspace between sessions.
            manifest: What the workspace starts with.
            options: Always None. Give the options to the client.

        Returns:
            The session, for an `async with` statement.

        Raises:
            InvalidArgumentError: If the manifest names another root, or users or groups.
        """
        manifest = _client_compat.validate_manifest(self, manifest or Manifest())
        saved = resolve_snapshot(snapshot, os.urandom(16).hex())
        return await self.resume(_State(manifest=manifest, snapshot=saved))

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        """Make a session whose sandbox is as the earlier one left it, if a store has that state.

        Otherwise it is a fresh sandbox, which the SDK fills from its workspace snapshot.

        Args:
            state: The state of an earlier session.

        Returns:
            The session, for an `async with` statement.

        Raises:
            InvalidArgumentError: If the manifest names another root, or users or groups.
        """
        if state.manifest.root != _ROOT or state.manifest.users or state.manifest.groups:
            raise InvalidArgumentError(
                f"A guest has one user, who works in {_ROOT}. Leave the manifest's root, users and "
                "groups, and the agent's run_as, unset."
            )
        _loops.add(asyncio.get_running_loop())
        return _client_compat.wrap_session(self, _Session(self._config, state))

    async def delete(self, session: SandboxSession) -> SandboxSession:
        """Close a session's sandbox.

        Args:
            session: A session that this client made.

        Returns:
            The same session.
        """
        await _client_compat.shut_down(session)
        return session

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        """Rebuild a session's state from its serialised form.

        Args:
            payload: What `serialize_session_state` returned.

        Returns:
            A state that `resume` takes.
        """
        return _client_compat.deserialize_state(payload, _State)


class _Session(_client_compat.SessionBase):
    """To routing, a session is one agent's run, which is active while the session is started."""

    def __init__(self, config: ToolConfig, state: SandboxSessionState) -> None:
        self.state = state
        self._run = Run("openai-agents", nested=True)
        self._run.has_ended = True
        self._progress = Progress.from_json(getattr(state, "progress", None)) or Progress()
        history = History(self._progress.marks, no_marks, on_mark=self._add_mark)
        caller = Caller(self._run, ("sandbox",), run_ids=(self._run.id,))
        caller = replace(caller, durable_id=self._progress.id, history=history)
        self.call_context = CallContext(config, caller)
        self._env: dict[str, str] = {}
        self._notice: str | None = None
        self._is_ready = False
        self._terminals = terminals.Terminals()

    def _add_mark(self, mark: Mark) -> None:
        self._progress.add(mark)
        if isinstance(self.state, _State):
            self.state.progress = self._progress.to_json()

    def running_context(self) -> CallContext:
        if self._run.has_ended:
            raise SandboxClosedError("This session is not running. Use it inside `async with`.")
        return self.call_context

    async def _start_sandbox(self) -> bool:
        async def start(session: Session) -> bool:
            await session.guest()
            is_fresh = session.state_loss.pending is not None
            # The SDK's own commands come first, and would use the notice up.
            self._notice = session.state_loss.take_notice()
            return bool(self._progress.marks) and not is_fresh

        self._is_ready = False
        self._env = await self.state.manifest.environment.resolve()
        self._run.has_ended = False
        has_its_files = await arun(self.running_context().perform(start))
        if not self.state.workspace_root_ready:
            return False
        if not has_its_files:
            has_snapshot = await self.state.snapshot.restorable(dependencies=self.dependencies)
            self._notice = None if has_snapshot else _FILES_LOST
        return has_its_files

    async def _workspace_is_ready(self) -> None:
        self._is_ready = True

    async def _close_sandbox(self) -> None:
        self._run.has_ended = True
        await arun(close_group(self._run.group))

    async def running(self) -> bool:
        return not self._run.has_ended

    async def _run_command(self, command: list[str], timeout: float | None) -> ExecResult:
        context = self.running_context()
        approved = client_approvals.covers(context, command)
        with host_tools.called_from(None):
            result = await arun(
                operations.execute(context, command, timeout, env=self._env, approved=approved)
            )
        if result.status == "timeout":
            raise sdk.ExecTimeoutError(command=command, timeout_s=timeout or result.duration)
        if self._is_ready and self._notice is not None:
            result = result.model_copy(update={"notes": [self._notice, *result.notes]})
            self._notice = None
        return ExecResult(
            stdout=result.stdout_bytes,
            stderr=(result.stderr + operations.format_notices(result)).encode(),
            exit_code=1 if result.exit_code is None else result.exit_code,
        )

    def supports_pty(self) -> bool:
        return True

    async def pty_exec_start(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
        tty: bool = False,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        """A command without a terminal runs to its end, within the policy's time limit."""
        argv = self._argv(command, shell, user)
        if tty:
            context = self.running_context()
            approved = client_approvals.covers(context, argv)
            update = await self._terminals.start(
                context, argv, self._env, yield_time_s, approved=approved
            )
        else:
            result = await self._run_command(argv, timeout)
            gap = b"\n" if result.stderr and result.stdout[-1:] not in b"\n" else b""
            update = PtyExecUpdate(
                None, result.stdout + gap + result.stderr, result.exit_code, None
            )
        return terminals.within_budget(update, max_output_tokens)

    async def pty_write_stdin(
        self,
        *,
        session_id: int,
        chars: str,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        update = await self._terminals.write(
            self.running_context(), session_id, chars, yield_time_s
        )
        return terminals.within_budget(update, max_output_tokens)

    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        checked = await self._checked_path(path)
        try:
            content = await arun(operations.read_file(self.running_context(), checked))
        except FileNotFoundError as error:
            raise sdk.WorkspaceReadNotFoundError(path=path, cause=error) from error
        except OSError as error:
            raise sdk.WorkspaceArchiveReadError(path=path, cause=error) from error
        return io.BytesIO(content)

    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        checked = await self._checked_path(path, for_write=True)
        context = self.running_context()
        decision = await context.adecide(operations.write_request(checked, context.path))
        if isinstance(decision, Ask) and client_approvals.covers(context):
            decision = Approved()
        try:
            await arun(operations.write_file(context, checked, _content(data), decision=decision))
        except OSError as error:
            raise sdk.WorkspaceArchiveWriteError(path=path, cause=error) from error

    async def persist_workspace(self) -> io.IOBase:
        skipped = [f"--exclude=./{path}" for path in self._paths_not_to_persist()]

        async def pack(session: Session) -> io.BytesIO:
            # An empty workspace must not replace the last snapshot.
            if session.state_loss.pending:
                raise OSError(f"The sandbox ended because {session.state_loss.pending}.")
            await _tar(session, "--anchored", "--no-wildcards", *skipped, "-c", ".")
            archive = io.BytesIO(await files.read_file(session, _ARCHIVE))
            await files.remove_file(session, _ARCHIVE)
            return archive

        try:
            return await arun(self.running_context().perform(pack))
        except OSError as error:
            raise sdk.WorkspaceArchiveReadError(path=Path(_ROOT), cause=error) from error

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        archive = _content(data)

        async def unpack(session: Session) -> None:
            await files.write_file(session, _ARCHIVE, archive)
            # It is unpacked in the guest, where a hostile archive can harm nothing.
            await _tar(session, "-x")
            await files.remove_file(session, _ARCHIVE)

        try:
            await arun(self.running_context().perform(unpack, "unpack an archive"))
        except OSError as error:
            raise sdk.WorkspaceArchiveWriteError(path=Path(_ROOT), cause=error) from error


def _content(data: Any) -> bytes:
    content = data.read()
    return content.encode() if isinstance(content, str) else bytes(content)


async def _tar(session: Session, *arguments: str) -> None:
    command = ["tar", "-f", _ARCHIVE, *arguments]
    result = await exec_command(session, command, cwd=_ROOT)
    # Exit code 1 means only that a file changed while it was being read.
    if result.exit_code not in (0, 1):
        raise OSError(f"tar failed in the sandbox: {result.text[-500:]}")
