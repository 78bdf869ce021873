"""The class that applications use. Each method is a bridge to the core."""

from collections.abc import Awaitable, Mapping
from typing import Self, Unpack

from agent_sandbox._audit.sinks import Audit
from agent_sandbox._backends.base import Backend
from agent_sandbox._bridge import arun, run
from agent_sandbox._client.capture import OnOutput
from agent_sandbox._config.arguments import Command, SandboxConfig, StrPath
from agent_sandbox._config.inputs import Inputs
from agent_sandbox._gate import Gate
from agent_sandbox._images.image import Image
from agent_sandbox._policy import Isolation, Policy
from agent_sandbox._result import Result
from agent_sandbox._sandbox import cloning, saves
from agent_sandbox._sandbox.execution import exec_command, run_code
from agent_sandbox._sandbox.files import Files
from agent_sandbox._sandbox.forwards import Forwards
from agent_sandbox._sandbox.handle import Handle
from agent_sandbox._sandbox.process import Process, aspawn, spawn
from agent_sandbox._sandbox.session import Session


class Sandbox:
    """An isolated guest that runs code. It starts on `with`, `async with` or first use.

    It works from any thread or event loop. Each blocking method has an async twin, whose name
    starts with `a`.
    """

    def __init__(
        self,
        policy: Policy | None = None,
        *,
        image: Image | None = None,
        backend: str = "auto",
        inputs: Inputs | None = None,
        outputs: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        gate: Gate | None = None,
        audit: Audit | None = None,
    ) -> None:
        settings = SandboxConfig.of(
            policy,
            image=image,
            backend=backend,
            inputs=inputs,
            outputs=outputs,
            env=env,
            gate=gate,
            audit=audit,
        )
        self._adopt(Session(settings))

    @classmethod
    def _of(cls, session: Session) -> Self:
        sandbox = cls.__new__(cls)
        sandbox._adopt(session)
        return sandbox

    @classmethod
    async def _holding(cls, session: Awaitable[Session]) -> Self:
        """On the core, so that one which a cancelled caller never receives is closed too."""
        return cls._of(await session)

    def _adopt(self, session: Session) -> None:
        self._session, self._handle = session, Handle(session)
        self._forwards = Forwards(session)
        self.files = Files(self._handle)

    @property
    def id(self) -> str:
        return self._session.id

    @property
    def backend(self) -> str:
        """The backend that it really has. Asking starts the sandbox."""
        return self._started_backend().name

    @property
    def isolation(self) -> Isolation:
        """What really stands between the code and the host. Asking starts the sandbox."""
        while self._session.isolation is None:
            run(self._session.guest())
        return self._session.isolation

    def run_code(
        self,
        code: str,
        *,
        language: str = "python",
        timeout: float | None = None,
        on_output: OnOutput | None = None,
    ) -> Result:
        """Run code in that language's lasting interpreter. Calls take turns."""
        return run(run_code(self._session, code, language, timeout, on_output))

    def exec(
        self,
        command: Command,
        *,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        stdin: str | bytes | None = None,
        timeout: float | None = None,
        on_output: OnOutput | None = None,
    ) -> Result:
        """Run a string in a fresh bash, or a list as a program and its arguments. Calls overlap."""
        return run(exec_command(self._session, command, cwd, env, stdin, timeout, on_output))

    def spawn(
        self, command: Command, *, cwd: StrPath | None = None, env: Mapping[str, str] | None = None
    ) -> Process:
        """Start a command in the background."""
        return run(spawn(self._handle, command, cwd, env))

    def forward(self, port: int) -> int:
        """A port on the host's 127.0.0.1 that reaches this port of the guest."""
        return run(self._forwards.open(port))

    def pause(self) -> None:
        """Stop all of its processes, once the running calls have ended. Any call resumes it."""
        run(cloning.pause(self._session))

    def resume(self) -> None:
        run(cloning.resume(self._session))

    def fork(self) -> Self:
        """A live copy, with its variables, files and processes. It is yours to close."""
        return run(self._holding(cloning.fork(self._session)))

    def save(self, path: StrPath) -> None:
        """Write it to one file, from which any later process can `load` it. It goes on running."""
        run(saves.save(self._session, path))

    @classmethod
    def load(
        cls,
        path: StrPath,
        policy: Policy | None = None,
        *,
        files_only: bool = False,
        **options: Unpack[saves.LoadOptions],
    ) -> Self:
        """A started sandbox, as it was saved. With `files_only`, a fresh one with its files.

        It reaches only what `policy` allows. The other keywords are those of `Sandbox`.
        """
        return run(cls._holding(saves.load(path, policy, files_only, options)))

    def close(self) -> None:
        """End the guest and remove what it held. Closing again does nothing."""
        run(self._session.close())

    async def arun_code(
        self,
        code: str,
        *,
        language: str = "python",
        timeout: float | None = None,
        on_output: OnOutput | None = None,
    ) -> Result:
        return await arun(run_code(self._session, code, language, timeout, on_output))

    async def aexec(
        self,
        command: Command,
        *,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        stdin: str | bytes | None = None,
        timeout: float | None = None,
        on_output: OnOutput | None = None,
    ) -> Result:
        return await arun(exec_command(self._session, command, cwd, env, stdin, timeout, on_output))

    async def aspawn(
        self, command: Command, *, cwd: StrPath | None = None, env: Mapping[str, str] | None = None
    ) -> Process:
        return await aspawn(self._handle, command, cwd, env)

    async def aforward(self, port: int) -> int:
        return await arun(self._forwards.open(port))

    async def apause(self) -> None:
        await arun(cloning.pause(self._session))

    async def aresume(self) -> None:
        await arun(cloning.resume(self._session))

    async def afork(self) -> Self:
        return await arun(self._holding(cloning.fork(self._session)))

    async def asave(self, path: StrPath) -> None:
        await arun(saves.save(self._session, path))

    @classmethod
    async def aload(
        cls,
        path: StrPath,
        policy: Policy | None = None,
        *,
        files_only: bool = False,
        **options: Unpack[saves.LoadOptions],
    ) -> Self:
        return await arun(cls._holding(saves.load(path, policy, files_only, options)))

    async def aclose(self) -> None:
        await arun(self._session.close())

    def __enter__(self) -> Self:
        try:
            run(self._session.guest())
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        try:
            await arun(self._session.guest())
        except BaseException:
            await self.aclose()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        backend = self._session.backend
        state = "closed" if self._session.closed else backend.name if backend else "not started"
        return f"<Sandbox {self.id} ({state})>"

    def _started_backend(self) -> Backend:
        while self._session.backend is None:
            run(self._session.guest())
        return self._session.backend
