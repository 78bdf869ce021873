"""`Pool`: warm guests, and a bound on how many sandboxes live at once."""

import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from agent_sandbox._audit.sinks import Audit
from agent_sandbox._bridge import arun, run
from agent_sandbox._config.arguments import SandboxConfig, StrPath, seconds
from agent_sandbox._config.inputs import Inputs
from agent_sandbox._errors import InvalidArgumentError
from agent_sandbox._gate import Gate
from agent_sandbox._images.image import Image
from agent_sandbox._policy import Policy
from agent_sandbox._pool.claim import Claim, Key
from agent_sandbox._pool.leases import WAIT_SECONDS, Leases
from agent_sandbox._pool.narrowing import narrowed
from agent_sandbox._sandbox.sandbox import Sandbox
from agent_sandbox._templates.selection import TemplateKey, template_for


@dataclass(frozen=True)
class PoolStats:
    """`warm` guests wait to be claimed, `live` sandboxes run, and `suspended` ones are on disk."""

    warm: int
    live: int
    suspended: int = 0


class Pool:
    """Keeps `warm` unused guests ready for each shape in use, and at most `max_live` sandboxes.

    Without `max_live`, a sandbox starts while the host has its `memory_mb` available. A sandbox
    that is idle for `suspend_after` seconds goes to disk until its next call, and a tool's that is
    idle for `idle_timeout` is closed. Making a pool starts nothing.
    """

    def __init__(
        self,
        *,
        warm: int = 1,
        max_live: int | None = None,
        suspend_after: float | None = 120,
        idle_timeout: float = 3600,
    ) -> None:
        self._arguments = (
            _count("warm", warm, 0),
            None if max_live is None else _count("max_live", max_live, 1),
            None if suspend_after is None else seconds(suspend_after, 120, "suspend_after"),
            seconds(idle_timeout, 3600, "idle_timeout"),
        )
        self._by_process: dict[int, Leases] = {}

    def acquire(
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
        timeout: float = WAIT_SECONDS,
    ) -> Sandbox:
        """A started sandbox that nobody has used. It is yours to close, and never gives way.

        `timeout` bounds the wait for room, after which this raises SandboxTimeoutError.
        """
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
        return run(self._acquire(settings, timeout))

    def prewarm(
        self, policy: Policy | None = None, *, image: Image | None = None, backend: str = "auto"
    ) -> None:
        """Build what such a sandbox needs, and return once `warm` of them are ready."""
        run(self._prewarm(SandboxConfig.of(policy, image=image, backend=backend)))

    def stats(self) -> PoolStats:
        return run(self._stats())

    def close(self) -> None:
        """End every sandbox of the pool, and its warm guests. Closing again does nothing."""
        run(self._leases.close())

    async def aacquire(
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
        timeout: float = WAIT_SECONDS,
    ) -> Sandbox:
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
        return await arun(self._acquire(settings, timeout))

    async def aprewarm(
        self, policy: Policy | None = None, *, image: Image | None = None, backend: str = "auto"
    ) -> None:
        await arun(self._prewarm(SandboxConfig.of(policy, image=image, backend=backend)))

    async def astats(self) -> PoolStats:
        return await arun(self._stats())

    async def aclose(self) -> None:
        await arun(self._leases.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    @property
    def _leases(self) -> Leases:
        """A forked child gets its own, and keeps its parent's untouched."""
        if (leases := self._by_process.get(pid := os.getpid())) is None:
            leases = self._by_process.setdefault(pid, Leases(*self._arguments))
        return leases

    async def _acquire(self, settings: SandboxConfig, timeout: float) -> Sandbox:
        claim = Claim(Key((), object(), None), narrowed(None, settings.policy), settings)
        lease = await self._leases.take(claim, seconds(timeout, WAIT_SECONDS))
        try:
            await lease.session.guest()
        except BaseException:
            await lease.session.close()
            raise
        self._leases.hand_over(lease)
        return Sandbox._of(lease.session)

    async def _prewarm(self, settings: SandboxConfig) -> None:
        self._leases.check_open()
        await template_for(
            shape := TemplateKey.of(settings.backend, settings.image, settings.policy)
        )
        await self._leases.spares.fill(shape)

    async def _stats(self) -> PoolStats:
        leases = self._leases
        return PoolStats(
            len(leases.spares), leases.count(suspended=False), leases.count(suspended=True)
        )


def _count(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise InvalidArgumentError(f"{name} must be an int of at least {least}, not {value!r}.")
    return value


_default = Pool()
_replacing = threading.Lock()


def default_pool() -> Pool:
    """The pool of every tool that is given none. Once it is closed, a new one takes its place."""
    global _default
    if _default._leases.closed:
        with _replacing:
            _default = Pool() if _default._leases.closed else _default
    return _default
