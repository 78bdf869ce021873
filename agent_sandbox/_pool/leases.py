"""One pool's sandboxes: how many run, when each expires, and which is evicted.

All of this runs on the core loop.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from contextvars import Context
from dataclasses import replace
from functools import partial

from agent_sandbox._bridge import after_fork, in_background
from agent_sandbox._config.options import SandboxConfig
from agent_sandbox._errors import SandboxClosedError, SandboxTimeoutError
from agent_sandbox._pool import memory
from agent_sandbox._pool.index import GroupIndex
from agent_sandbox._pool.key_table import KeyTable, forget_losses
from agent_sandbox._pool.lease import Lease
from agent_sandbox._pool.request import Group, LeaseRequest
from agent_sandbox._pool.suspension import Suspender
from agent_sandbox._sandbox.session import Session
from agent_sandbox._sandbox.states import State
from agent_sandbox._templates.warm_pool import WarmPool

WAIT_SECONDS = 60.0
# An active holder may be about to finish and free its sandbox, so it is evicted only after this.
EVICTION_GRACE_SECONDS = 5.0
# Nothing signals that the host has more memory, or that a holder is no longer active.
_POLL_SECONDS = 0.25

_groups: GroupIndex[Lease] = GroupIndex()
after_fork(_groups.clear)


async def close_group(group: Group, reason: str | None = None) -> None:
    """Close a group's sandboxes in every pool. Without a reason, no loss is reported later."""
    if reason is None:
        forget_losses(group)
    closing = []
    for lease in _groups.members(group):
        if not lease.request.outlives_groups:
            lease.unregister(None)
        closing.append(lease.close(reason))
    await asyncio.gather(*closing)


def _eviction_order(lease: Lease) -> tuple[bool, float]:
    """Those without a job go first, and among them the one that was used least recently."""
    return lease.jobs.has_jobs, lease.session.activity.last_used


class Leases:
    def __init__(
        self, warm: int, max_live: int | None, suspend_after: float | None, idle_timeout: float
    ) -> None:
        self.warm_pool = WarmPool(warm, self._is_busy)
        self.is_closed = False
        self._max_live = max_live
        self._suspend_after = suspend_after
        self.idle_timeout = idle_timeout
        self._suspender = Suspender()
        self._keys = KeyTable()
        self._all: set[Lease] = set()
        """Includes those that are suspended, closing, or replaced but still in a call."""
        self._using_capacity: set[Lease] = set()
        """A suspended sandbox leaves this set until a call has waited for capacity again."""
        self._queue: list[object] = []
        self._changed = asyncio.Event()

    def count(self, *, suspended: bool) -> int:
        sessions = [lease.session for lease in self._all if not lease.session.is_closed]
        return sum((session.state is State.SUSPENDED) == suspended for session in sessions)

    @asynccontextmanager
    async def borrow(self, request: LeaseRequest) -> AsyncIterator[Lease]:
        """Lend the key's sandbox for one call. It gets its inputs through `Lease.inputs`."""
        async with self.hold(await self._take(request, WAIT_SECONDS)) as lease:
            yield lease

    @asynccontextmanager
    async def hold(self, lease: Lease) -> AsyncIterator[Lease]:
        """Borrow a sandbox that has been found already."""
        lease.borrowers += 1
        try:
            with lease.session.activity:
                yield lease
        finally:
            lease.borrowers -= 1
            self._changed.set()
            if not lease.borrowers and not lease.is_detached:
                await self._after_last_borrower(lease)

    async def acquire(self, config: SandboxConfig, timeout: float) -> Session:
        """Start a sandbox that the application owns from then on."""
        lease = await self._take(LeaseRequest(object(), config), timeout)
        lease.is_detached = True
        try:
            with lease.session.activity:
                await lease.session.add_inputs(config.inputs)
                await lease.session.guest()
        except BaseException:
            await lease.session.close()
            raise
        self._check_idleness(lease)
        return lease.session

    async def close(self) -> None:
        self.is_closed = True
        self._changed.set()
        closing = [lease.close(None) for lease in self._all]
        await asyncio.gather(self.warm_pool.close(), *closing)

    def check_open(self) -> None:
        if self.is_closed:
            raise SandboxClosedError("This pool is closed. Make a new one.")

    async def _take(self, request: LeaseRequest, timeout: float) -> Lease:
        self.check_open()
        lease = self._keys.find(request)
        if lease is None or lease not in self._using_capacity:
            lease = await self._wait_for_capacity(request, timeout)
        self._keys.note_use(lease, request)
        lease.session.set_secret_values(request.config.policy)
        return lease

    async def _after_last_borrower(self, lease: Lease) -> None:
        is_replaced = lease not in self._keys
        if lease.close_after_use or is_replaced:
            await lease.close(None)
        elif not lease.session.has_started:
            # No result has reported the earlier loss, so the next sandbox must.
            await lease.close(lease.session.state_loss.pending)
        elif lease.timer is None:
            self._check_idleness(lease)

    async def _wait_for_capacity(self, request: LeaseRequest, timeout: float) -> Lease:
        """Callers are served in the order of their arrival."""
        began = time.monotonic()
        waiter = object()
        self._queue.append(waiter)
        try:
            while True:
                lease = self._keys.find(request)
                if lease is not None and lease in self._using_capacity:
                    return lease
                waited = time.monotonic() - began
                if self._queue[0] is waiter:
                    if self._has_capacity(request.config):
                        lease = lease or self._open(request)
                        self._using_capacity.add(lease)
                        return lease
                    if self._evict_one(spare_active=waited < EVICTION_GRACE_SECONDS):
                        continue
                if waited >= timeout:
                    raise SandboxTimeoutError(
                        f"No sandbox came free in {timeout:g} s: all of the pool's are "
                        "in use. Try again later, or give the Pool a higher max_live."
                    )
                await self._wait_for_change(min(_POLL_SECONDS, timeout - waited))
                self.check_open()
        finally:
            self._queue.remove(waiter)
            self._changed.set()

    async def _wait_for_change(self, timeout: float) -> None:
        self._changed.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._changed.wait()

    def _is_busy(self, seconds: float) -> bool:
        activities = (lease.session.activity for lease in self._using_capacity)
        return any(activity.was_working_within(seconds) for activity in activities)

    def _has_capacity(self, config: SandboxConfig) -> bool:
        if self._max_live is not None:
            return len(self._using_capacity) < self._max_live
        if not self._using_capacity:
            return True
        starting = sum(not lease.session.has_started for lease in self._using_capacity)
        return memory.is_available(config.policy.memory_mb, starting)

    def _evict_one(self, *, spare_active: bool) -> bool:
        """Begin to free one sandbox's capacity. Returns True if it is free already."""
        lease = self._choose_eviction(spare_active=spare_active)
        if lease is None:
            return False
        if lease.session.state is State.SUSPENDED:
            # A call reserved capacity for it, and then ended without resuming it.
            self._using_capacity.remove(lease)
            return True
        has_failed = lease.failed_eviction == lease.session.activity.use_count
        if has_failed or not self._start_suspending(lease, is_eviction=True):
            lease.close("it was idle and the pool was full")
        return False

    def _choose_eviction(self, *, spare_active: bool) -> Lease | None:
        """The first idle sandbox in the order of eviction, unless capacity is about to come free.

        Active holders are evicted too in the end, or a parent could block the children that it
        is waiting for.
        """
        idle = []
        for lease in self._using_capacity:
            session = lease.session
            if session.is_closed:
                return None
            if lease.is_detached:
                continue
            if lease.suspension is not None:
                return None
            # One that is resuming for a cancelled call can be suspended once it has resumed.
            if session.activity.is_idle and session.state is not State.STARTING:
                idle.append(lease)
        candidates = [lease for lease in idle if not lease.has_active_holder]
        if not candidates and not spare_active:
            candidates = idle
        return min(candidates, key=_eviction_order, default=None)

    def _start_suspending(self, lease: Lease, *, is_eviction: bool) -> bool:
        """Returns False if the sandbox cannot be suspended."""
        if self._suspend_after is None or not self._suspender.can_suspend(lease.session):
            return False
        if lease.suspension is None:
            use_count = lease.session.activity.use_count
            lease.suspension = in_background(self._suspend(lease, use_count, is_eviction))
        return True

    async def _suspend(self, lease: Lease, use_count: int, is_eviction: bool) -> None:
        session = lease.session
        has_failed = True
        try:
            if await lease.jobs.delays_suspension(
                is_eviction=is_eviction, idle_timeout=self.idle_timeout
            ):
                has_failed = False
                return
            has_failed = not await self._suspender.suspend(session, use_count)
            lease.jobs.note_if_stopped(is_eviction=is_eviction)
        finally:
            if has_failed and is_eviction:
                lease.failed_eviction = use_count
            is_on_disk = session.state is State.SUSPENDED and session.activity.is_idle
            if is_on_disk and not lease.is_detached:
                self._using_capacity.discard(lease)
            lease.suspension = None
            self._changed.set()

    def _open(self, request: LeaseRequest) -> Lease:
        session = Session(replace(request.config, inputs={}), source=self.warm_pool.take)
        lease = Lease(session, request, self._keys.remove)
        session.on_close(partial(self._release, lease))
        self._keys.add(lease)
        self._all.add(lease)
        _groups.add(lease, request.groups)
        return lease

    def _check_idleness(self, lease: Lease) -> None:
        """Expire or suspend a sandbox if that is due, and set a timer for the next check.

        One timer that sets itself again is cheaper than a new timer for each call.
        """
        lease.timer = None
        if lease.borrowers or lease.session.is_closed:
            return
        idle = lease.session.activity.idle_seconds
        delays = []
        if not lease.is_detached:
            if idle >= self.idle_timeout:
                lease.close(f"it was idle for {self.idle_timeout:g} s")
                return
            delays.append(self.idle_timeout - idle)
        if self._suspend_after is not None:
            if idle >= self._suspend_after:
                self._start_suspending(lease, is_eviction=False)
                delays.append(self._suspend_after)
            else:
                delays.append(self._suspend_after - idle)
        if delays:
            lease.timer = asyncio.get_running_loop().call_later(
                min(delays), self._check_idleness, lease, context=Context()
            )

    def _release(self, lease: Lease) -> None:
        lease.unregister(None)
        if lease.timer is not None:
            lease.timer.cancel()
        self._suspender.release(lease.session)
        self._all.remove(lease)
        self._using_capacity.discard(lease)
        _groups.remove(lease, lease.request.groups)
        self._changed.set()
