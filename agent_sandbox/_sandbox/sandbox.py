"""The class that applications use. Each method is a bridge to the core."""

from collections.abc import Awaitable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Self, Unpack

from agent_sandbox._bridge import arun, run
from agent_sandbox._client.capture import OnOutput
from agent_sandbox._config.arguments import Command, StrPath
from agent_sandbox._config.options import SandboxConfig, SandboxOptions, lists_options
from agent_sandbox._policy import Isolation, Policy
from agent_sandbox._result import Result
from agent_sandbox._sandbox import forking, pausing
from agent_sandbox._sandbox.execution import exec_command, run_code, start_and_set_up
from agent_sandbox._sandbox.files import Files
from agent_sandbox._sandbox.forwards import Forwards
from agent_sandbox._sandbox.handle import Handle, OwningHandle
from agent_sandbox._sandbox.lifecycle import Lifecycle
from agent_sandbox._sandbox.process import Process, aspawn, running_processes, spawn
from agent_sandbox._sandbox.session import Session

if TYPE_CHECKING:
    from agent_sandbox._sandbox.changes import Changes


class Sandbox:
    """An isolated guest that runs code. It starts on `with`, `async with` or first use.

    It works from any thread or event loop. Each blocking method has an async twin, whose name
    starts with `a`.

    Besides the errors that it lists, any method may raise `InvalidArgumentError` for a wrong
    argument, and `SandboxClosedError` after `close`. The one that starts the sandbox may raise
    `BackendUnavailableError` or `ImageError`.

    Cancelling a call, or Ctrl-C, stops the guest's code. A guest that ends is replaced at the next
    call, on the same backend and with the same inputs. A forked child process cannot use its
    parent's sandboxes, and does them no harm.

    Attributes:
        files: Reads and writes the guest's files.
    """

    @lists_options
    def __init__(self, policy: Policy | None = None, **options: Unpack[SandboxOptions]) -> None:
        """Check the arguments. Nothing starts yet.

        Args:
            policy: The limits, and what the code may reach. By default, `Policy()`.
            **options

        Raises:
            InvalidArgumentError: An argument cannot work.
            FileError: An input does not exist.

        `inputs` are copied at the start: regular files and folders only, following no link out.

        A copy in `outputs` is never executable, never goes through a link, and never replaces a
        file that this sandbox did not write: a name that is taken gets a suffix. If a cancellation
        or a full disk interrupts the copying, the next call delivers the files.

        `env` refuses what looks like a credential: a name that ends like `_TOKEN`, `_SECRET`,
        `API_KEY` or `PASSWORD`, a well-known form of key, a URL with a password, or a secret's
        value. If the code must really hold a credential, pass it as a file in `inputs`.

        `setup` does not pass the gate. If it fails, the call raises `InvalidArgumentError` with its
        traceback, and the next call tries it again.

        `gate` and `on_output` may be async, and run on the caller's thread or loop. A gate that
        raises denies. An `on_output` that raises stops the code, and one that falls
        `max_output_bytes` behind misses output.
        """
        self._attach(OwningHandle(Session(SandboxConfig.of(policy, **options))))

    @property
    def id(self) -> str:
        """A random name, which its results and audit events carry."""
        return self._session.id

    @property
    def backend(self) -> str:
        """The backend that it really has. Asking starts the sandbox."""
        return self._started().template.backend.name

    @property
    def isolation(self) -> Isolation:
        """What really stands between the code and the host. Asking starts the sandbox."""
        return self._started().isolation

    def run_code(
        self,
        code: str,
        *,
        language: str = "python",
        timeout: float | None = None,
        on_output: OnOutput | None = None,
    ) -> Result:
        """Run code in an interpreter that keeps its variables. Calls run one at a time.

        Args:
            code: The source code. A Markdown fence around it is removed.
            language: One of the image's `languages`.
            timeout: Seconds after which the code is stopped. By default, the policy's.
            on_output: A function that gets each `OutputChunk` while the code runs.

        Returns:
            What the code did. An exception, a time-out, a denial and a lost guest are all results.
        """
        return run(self._run_code(code, language, timeout, on_output))

    def exec(
        self,
        command: Command,
        *,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        stdin: str | bytes | None = None,
        timeout: float | None = None,
        on_output: OnOutput | None = None,
        user: str | None = None,
    ) -> Result:
        """Run a command, and wait for it to end. Calls may overlap.

        Args:
            command: A string for a fresh bash, or a list of a program and its arguments.
            cwd: The folder to run it in. By default, /workspace.
            env: Environment variables to add to the sandbox's.
            stdin: Its standard input. By default that is empty.
            timeout: Seconds after which it is killed. By default, the policy's.
            on_output: A function that gets each `OutputChunk` while it runs.
            user: "root", if the policy has `allow_root`. By default it is the sandbox's own user.

        Returns:
            What the command did. A failure, a time-out, a denial and a lost guest are all results.

        Raises:
            DeniedError: `user` is "root", and the policy does not allow that.
        """
        return run(self._exec(command, cwd, env, stdin, timeout, on_output, user))

    def spawn(
        self,
        command: Command,
        *,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        pty: tuple[int, int] | None = None,
        user: str | None = None,
    ) -> Process:
        """Start a command in the background, with no time limit.

        Args:
            command: A string for a fresh bash, or a list of a program and its arguments.
            cwd: The folder to run it in. By default, /workspace.
            env: Environment variables to add to the sandbox's.
            pty: The columns and rows of a terminal to run it in. By default it gets pipes.
            user: "root", if the policy has `allow_root`. By default it is the sandbox's own user.

        Returns:
            The process, with pipes to and from it.

        Raises:
            DeniedError: The gate refused, or the policy does not allow that `user`.
            SandboxLostError: The guest died before the command started.
        """
        return run(spawn(self._handle, command, cwd, env, pty, user))

    def processes(self) -> list[Process]:
        """List the spawned processes that still run, also after a fork, a restore or a load.

        Returns:
            A `Process` for each. One that came with a copy of the guest has its output from the
            first listing on.

        Raises:
            SandboxLostError: The guest died meanwhile.
        """
        return run(running_processes(self._handle))

    def changes(self) -> "Changes":
        """Collect what has changed in the workspace since it was copied in, or last applied.

        Returns:
            The changes, to look at and to apply. The host's folder is as it was.

        Raises:
            FileError: They are too many or too large, or a file cannot be read.
            SandboxLostError: The guest was lost, and its changes with it.
        """
        return run(self._changes())

    def forward(self, port: int) -> int:
        """Make a server in the guest reachable from the host, until the sandbox closes.

        Args:
            port: The port that the server listens on in the guest.

        Returns:
            A port on the host's 127.0.0.1. Any local program can connect to it.
        """
        return run(self._forwards.open(port))

    def pause(self) -> None:
        """Stop all of its processes, once the running calls have ended. Any call resumes it.

        It then uses no CPU, and keeps its memory.

        Raises:
            BackendUnavailableError: Its backend cannot pause.
            SandboxLostError: The guest died meanwhile.
        """
        run(pausing.pause(self._session))

    def resume(self) -> None:
        """Let a paused sandbox's processes go on. If it is not paused, this does nothing.

        Raises:
            SandboxLostError: The guest died meanwhile.
        """
        run(pausing.resume(self._session))

    def fork(self) -> Self:
        """Make a live copy, with its variables, files and processes.

        The copy has its own `id`, and belongs to no pool. Forwards and open connections stay with
        the original. Python's and numpy's global random generators are reseeded, unless the code
        had seeded them. A generator object that the code made is copied as it is.

        Forks in a row reuse one snapshot, until the original is called or one of its processes
        prints or exits. So they can miss a background process's changes. The snapshot needs
        `memory_mb` free in the cache.

        Returns:
            A started sandbox with the same policy. It is yours to close.

        Raises:
            BackendUnavailableError: Its backend has no snapshots.
            FileError: The cache's disk is too full for a snapshot.
            SandboxLostError: The guest died meanwhile.
        """
        return run(self._fork())

    def checkpoint(self) -> str:
        """Keep the sandbox's variables, files and processes as they are now. It goes on.

        In a store, the sandbox's `id` is its key. Whoever has the store and a checkpoint's id can
        restore that checkpoint.

        Returns:
            An unguessable id for `restore`, once the checkpoint is stored. Without a `store`, the
            checkpoint lasts as long as this sandbox.

        Raises:
            FileError: The store is full, or cannot be reached. The sandbox is unharmed.
            SandboxLostError: Its state was lost, so there is nothing to keep.
        """
        return run(_checkpoint(self._session))

    def restore(self, checkpoint: str) -> None:
        """Go to the state of a checkpoint. The sandbox keeps its id, policy and forwards.

        Where the checkpoint's memory cannot be used, its files come back, and the next result has
        `state_lost`.

        The pipes of its `Process` objects end, and `processes()` gives new ones.

        Args:
            checkpoint: An id from this sandbox, or from any sandbox or tool with the same `store`.

        Raises:
            InvalidArgumentError: There is no such checkpoint, or the policy hides its inputs.
            FileError: The store cannot be reached, or the checkpoint is damaged.
        """
        run(_restore(self._handle, checkpoint))

    def save(self, path: StrPath, *, files_only: bool = False) -> None:
        """Write the sandbox to one file, from which any later process can `load` it. It goes on.

        The file has mode 0600, and appears whole or not at all. It holds no secret, but it is not
        encrypted: it has the guest's memory, files, inputs and `env`. It also has the whole image,
        so that it does not depend on the cache.

        Args:
            path: The file to write, or a folder to write it in. Only an earlier save is replaced.
            files_only: Leave out the memory and the image. Such a save is small, and works on every
                backend.

        Raises:
            BackendUnavailableError: Its backend has no snapshots, and `files_only` is not set.
            FileError: The file cannot be written.
            SandboxLostError: Its state was lost, so there is nothing to save.
        """
        run(_save(self._session, path, files_only))

    @classmethod
    @lists_options
    def load(
        cls,
        path: StrPath,
        policy: Policy | None = None,
        *,
        files_only: bool = False,
        **options: Unpack[SandboxOptions],
    ) -> Self:
        """Start a sandbox from a save.

        `env` and `inputs` add to the saved ones. Random generators are reseeded as in `fork`. The
        sandbox has a new certificate authority, so the code must make its HTTPS clients anew.

        A save that this user's key did not sign loads only with `files_only=True`. Its limits can
        only tighten the defaults. Of its image's `packages`, only those are used that the default
        image has or that `allow_install` allows, and a warning names the rest. Pass `image` to
        choose for yourself.

        Args:
            path: The save, or the folder that it was written in.
            policy: What the code may reach, since a save grants nothing. A limit that this leaves
                unset is as it was saved, and so are `image` and `env`.
            files_only: Start a fresh sandbox with the save's files, and not its memory.
            **options

        Returns:
            A started sandbox. It is yours to close.

        Raises:
            InvalidArgumentError: The file is not a save, or its memory cannot be restored here.
            FileError: The file cannot be read.
        """
        return run(cls._wrap(_load(path, policy, files_only, options)))

    def close(self) -> None:
        """End the guest and remove what it held. Closing again does nothing."""
        run(self._handle.close())

    async def arun_code(
        self,
        code: str,
        *,
        language: str = "python",
        timeout: float | None = None,
        on_output: OnOutput | None = None,
    ) -> Result:
        """The async form of `run_code`. Cancelling it stops the code."""
        return await arun(self._run_code(code, language, timeout, on_output))

    async def aexec(
        self,
        command: Command,
        *,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        stdin: str | bytes | None = None,
        timeout: float | None = None,
        on_output: OnOutput | None = None,
        user: str | None = None,
    ) -> Result:
        """The async form of `exec`. Cancelling it kills the command."""
        return await arun(self._exec(command, cwd, env, stdin, timeout, on_output, user))

    async def aspawn(
        self,
        command: Command,
        *,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        pty: tuple[int, int] | None = None,
        user: str | None = None,
    ) -> Process:
        """The async form of `spawn`."""
        return await aspawn(self._handle, command, cwd, env, pty, user)

    async def aprocesses(self) -> list[Process]:
        """The async form of `processes`."""
        return await arun(running_processes(self._handle))

    async def achanges(self) -> "Changes":
        """The async form of `changes`."""
        return await arun(self._changes())

    async def aforward(self, port: int) -> int:
        """The async form of `forward`."""
        return await arun(self._forwards.open(port))

    async def apause(self) -> None:
        """The async form of `pause`."""
        await arun(pausing.pause(self._session))

    async def aresume(self) -> None:
        """The async form of `resume`."""
        await arun(pausing.resume(self._session))

    async def afork(self) -> Self:
        """The async form of `fork`."""
        return await arun(self._fork())

    async def acheckpoint(self) -> str:
        """The async form of `checkpoint`."""
        return await arun(_checkpoint(self._session))

    async def arestore(self, checkpoint: str) -> None:
        """The async form of `restore`."""
        await arun(_restore(self._handle, checkpoint))

    async def asave(self, path: StrPath, *, files_only: bool = False) -> None:
        """The async form of `save`."""
        await arun(_save(self._session, path, files_only))

    @classmethod
    @lists_options
    async def aload(
        cls,
        path: StrPath,
        policy: Policy | None = None,
        *,
        files_only: bool = False,
        **options: Unpack[SandboxOptions],
    ) -> Self:
        """The async form of `load`."""
        return await arun(cls._wrap(_load(path, policy, files_only, options)))

    async def aclose(self) -> None:
        """The async form of `close`."""
        await arun(self._handle.close())

    def __enter__(self) -> Self:
        try:
            run(start_and_set_up(self._session, self._handle.provisions))
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        try:
            await arun(start_and_set_up(self._session, self._handle.provisions))
        except BaseException:
            await self.aclose()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        if self._session.is_closed:
            description = "closed"
        elif self._session.has_started:
            description = self.backend
        else:
            description = "not started"
        return f"<Sandbox {self.id} ({description})>"

    @classmethod
    def _of(cls, session: Session) -> Self:
        return cls._with(OwningHandle(session))

    @classmethod
    def _with(cls, handle: Handle) -> Self:
        sandbox = cls.__new__(cls)
        sandbox._attach(handle)
        return sandbox

    @classmethod
    async def _wrap(cls, session: Awaitable[Session]) -> Self:
        """On the core, so that a sandbox which a cancelled caller never receives is closed too."""
        return cls._of(await session)

    def _attach(self, handle: Handle) -> None:
        self._session = handle.session
        self._handle = handle
        self._forwards = Forwards(handle.session)
        self.files = Files(handle)

    async def _run_code(
        self, code: str, language: str, timeout: float | None, on_output: OnOutput | None
    ) -> Result:
        work = partial(run_code, self._session, code, language, timeout=timeout)
        work = partial(work, on_output=on_output, provisions=self._handle.provisions)
        return await self._handle.change("the application's code", work)

    async def _exec(
        self,
        command: Command,
        cwd: StrPath | None,
        env: Mapping[str, str] | None,
        stdin: str | bytes | None,
        timeout: float | None,
        on_output: OnOutput | None,
        user: str | None,
    ) -> Result:
        work = partial(exec_command, self._session, command, cwd=cwd, env=env, stdin=stdin)
        work = partial(work, timeout=timeout, on_output=on_output, user=user)
        work = partial(work, provisions=self._handle.provisions)
        return await self._handle.change("the application's command", work)

    async def _changes(self) -> "Changes":
        # A program without a workspace does not pay for this import.
        from agent_sandbox._sandbox.changes import collect

        return await collect(self._handle)

    async def _fork(self) -> Self:
        child = await forking.fork(self._session)
        return self._with(OwningHandle(child, self._handle.provisions))

    def _started(self) -> Lifecycle:
        if not self._session.has_started:
            run(self._session.guest())
        return self._session.lifecycle


async def _checkpoint(session: Session) -> str:
    # Most programs never keep a sandbox's state, so they do not pay for these imports.
    from agent_sandbox._sandbox import checkpointing

    return await checkpointing.checkpoint(session)


async def _restore(handle: Handle, checkpoint: str) -> None:
    from agent_sandbox._sandbox import restoring

    handle.check_can_restore()
    await restoring.restore(handle.session, checkpoint)


async def _save(session: Session, path: StrPath, files_only: bool) -> None:
    from agent_sandbox._sandbox import saving

    await saving.save(session, path, files_only)


async def _load(
    path: StrPath, policy: Policy | None, files_only: bool, options: SandboxOptions
) -> Session:
    from agent_sandbox._sandbox import loading

    return await loading.load(path, policy, files_only, options)
