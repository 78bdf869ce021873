"""`Pool`: warm guests, and a bound on how many sandboxes live at once."""

import os
import threading
from dataclasses import dataclass
from functools import partial
from typing import Self, Unpack

from agent_sandbox._bridge import arun, run
from agent_sandbox._config.arguments import seconds
from agent_sandbox._config.options import (
    SandboxConfig,
    SandboxOptions,
    TemplateOptions,
    lists_options,
    reject_unknown,
)
from agent_sandbox._errors import InvalidArgumentError
from agent_sandbox._policy import Policy
from agent_sandbox._pool.leases import WAIT_SECONDS, Leases
from agent_sandbox._sandbox.sandbox import Sandbox
from agent_sandbox._templates.selection import TemplateKey, template_for


@dataclass(frozen=True)
class PoolStats:
    """What a pool holds at one moment.

    Attributes:
        warm: How many unused guests are ready to become sandboxes.
        live: How many sandboxes are in memory.
        suspended: How many sandboxes are on disk.
    """

    warm: int
    live: int
    suspended: int = 0


class Pool:
    """Keeps guests ready ahead of need, and bounds how many sandboxes run at once.

    Making a pool starts nothing. A `with` or `async with` statement closes it on exit.

    Args:
        warm: How many unused guests to keep ready for each image, backend and size in use.
        max_live: The most sandboxes in memory at once. With None, a sandbox starts whenever the
            host has its `memory_mb` available.
        suspend_after: Seconds of idleness after which a sandbox goes to disk until its next call.
            None keeps it in memory.
        idle_timeout: Seconds of idleness after which a tool's sandbox is closed.

    Raises:
        InvalidArgumentError: If an argument has the wrong type or is out of range.

    A size is a policy's `cpus`, `memory_mb`, `disk_mb` and `allow_root`. A tool's first use, or
    `prewarm`, starts the warming. Warm guests do not count as live. A forked child process starts
    with an empty pool.

    **When the pool is full**, callers wait in order of arrival. The pool evicts the idle sandbox
    that was used least recently, and those with a background job last. It spares the sandboxes of
    running agents for the first 5 seconds only, so a parent that waits for its children cannot
    block them. An evicted sandbox is suspended if it can be, and otherwise closed. After 60 seconds
    of waiting, a tool tells the model to try again.

    **A suspended sandbox** is a checkpoint in the cache, and ends with this process. Its next call
    waits for capacity, and brings back its variables, files and processes. If the host lacks the
    resources for that, the call fails and the checkpoint is kept. A sandbox stays in memory:

    - while it has an open `Process`, a forward or a connection out;
    - on a backend without snapshots;
    - if its `memory_mb` does not fit in what is left of `AGENT_SANDBOX_SUSPEND_GB`;
    - until `idle_timeout` if it has a background job, unless the pool is full. The next result then
      says that the job stood still.

    A job is a process that the code left running, or a Python thread. Native libraries' thread
    pools are not jobs, nor are threads that wait with no time-out, or timers inside Node or R.
    """

    def __init__(
        self,
        *,
        warm: int = 1,
        max_live: int | None = None,
        suspend_after: float | None = 120,
        idle_timeout: float = 3600,
    ) -> None:
        _check_count("warm", warm, minimum=0)
        if max_live is not None:
            _check_count("max_live", max_live, minimum=1)
        if suspend_after is not None:
            suspend_after = seconds(suspend_after, 120, "suspend_after")
        idle_timeout = seconds(idle_timeout, 3600, "idle_timeout")
        self._new_leases = partial(Leases, warm, max_live, suspend_after, idle_timeout)
        self._leases_by_pid: dict[int, Leases] = {}

    @lists_options
    def acquire(
        self,
        policy: Policy | None = None,
        *,
        timeout: float = WAIT_SECONDS,
        **options: Unpack[SandboxOptions],
    ) -> Sandbox:
        """Start a sandbox that nobody has used. It is yours to close, and is never evicted.

        It may be suspended, but still counts towards `max_live`. It never expires, and takes
        nothing from a scope.

        Args:
            policy: What the sandbox may use and reach. By default, `Policy()`.
            timeout: How many seconds to wait if the pool is full.
            **options

        Returns:
            The started sandbox.

        Raises:
            SandboxTimeoutError: If the pool is still full after `timeout`.
            SandboxClosedError: If the pool is closed.
            BackendUnavailableError: If no backend here can enforce the policy.
            ImageError: If the image cannot be built.
            InvalidArgumentError: If an argument is invalid.
        """
        return run(self._acquire(SandboxConfig.of(policy, **options), timeout))

    @lists_options
    def prewarm(self, policy: Policy | None = None, **options: Unpack[TemplateOptions]) -> None:
        """Build what such a sandbox needs, and return once `warm` guests are ready for it.

        Args:
            policy: The policy that the sandboxes will have. By default, `Policy()`.
            **options

        Raises:
            SandboxClosedError: If the pool is closed.
            BackendUnavailableError: If no backend here can enforce the policy.
            ImageError: If the image cannot be built.
            InvalidArgumentError: If an argument is invalid.
        """
        reject_unknown(options, TemplateOptions)
        run(self._prewarm(SandboxConfig.of(policy, **options)))

    def stats(self) -> PoolStats:
        """Count what the pool holds.

        Returns:
            The numbers of warm guests, live sandboxes and suspended sandboxes.
        """
        return run(self._stats())

    def close(self) -> None:
        """End every sandbox of the pool, and its warm guests. Closing again does nothing."""
        run(self._leases.close())

    @lists_options
    async def aacquire(
        self,
        policy: Policy | None = None,
        *,
        timeout: float = WAIT_SECONDS,
        **options: Unpack[SandboxOptions],
    ) -> Sandbox:
        """The async form of `acquire`."""
        return await arun(self._acquire(SandboxConfig.of(policy, **options), timeout))

    @lists_options
    async def aprewarm(
        self, policy: Policy | None = None, **options: Unpack[TemplateOptions]
    ) -> None:
        """The async form of `prewarm`."""
        reject_unknown(options, TemplateOptions)
        await arun(self._prewarm(SandboxConfig.of(policy, **options)))

    async def astats(self) -> PoolStats:
        """The async form of `stats`."""
        return await arun(self._stats())

    async def aclose(self) -> None:
        """The async form of `close`."""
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
        """A forked child gets its own, and leaves its parent's untouched."""
        pid = os.getpid()
        leases = self._leases_by_pid.get(pid)
        if leases is None:
            leases = self._leases_by_pid.setdefault(pid, self._new_leases())
        return leases

    async def _acquire(self, config: SandboxConfig, timeout: float) -> Sandbox:
        session = await self._leases.acquire(config, seconds(timeout, WAIT_SECONDS))
        return Sandbox._of(session)

    async def _prewarm(self, config: SandboxConfig) -> None:
        self._leases.check_open()
        template_key = TemplateKey.of(config.backend, config.image, config.policy)
        await template_for(template_key)
        await self._leases.warm_pool.fill(template_key)

    async def _stats(self) -> PoolStats:
        leases = self._leases
        return PoolStats(
            warm=len(leases.warm_pool),
            live=leases.count(suspended=False),
            suspended=leases.count(suspended=True),
        )


def _check_count(name: str, value: object, *, minimum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise InvalidArgumentError(f"{name} must be an int of at least {minimum}, not {value!r}.")


_default = Pool()
_default_lock = threading.Lock()


def default_pool() -> Pool:
    """Get the pool of every tool that is given none.

    Returns:
        The same pool each time. Once that is closed, a new one takes its place.
    """
    global _default
    if _default._leases.is_closed:
        with _default_lock:
            if _default._leases.is_closed:
                _default = Pool()
    return _default
