"""One pool's sandboxes: who holds each, when it ends, and which gives way. Runs on the core."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import Context
from dataclasses import dataclass, field, replace
from pathlib import Path

from agent_sandbox._audit.events import Actor
from agent_sandbox._bridge import after_fork, in_background
from agent_sandbox._config.inputs import NamedInputs
from agent_sandbox._errors import SandboxClosedError, SandboxTimeoutError
from agent_sandbox._files.outputs import Outputs
from agent_sandbox._pool import memory
from agent_sandbox._pool.claim import Claim, Key, ScopeId
from agent_sandbox._pool.recent import Recent
from agent_sandbox._pool.suspension import Suspender, idle_seconds
from agent_sandbox._sandbox.session import Session
from agent_sandbox._templates.warm_pool import WarmPool

WAIT_SECONDS = 60.0
# An agent in mid-run gives way only after this, since one that is about to finish frees room too.
PATIENCE_SECONDS = 5.0
_LOOK_AGAIN_SECONDS = 0.25


@dataclass(eq=False)
class Lease:
    session: Session
    claim: Claim
    """The latest."""
    calls: int = 0
    last_used: float = 0.0
    versions: dict[str, object] = field(default_factory=dict)
    updating: asyncio.Lock = field(default_factory=asyncio.Lock)
    timer: asyncio.TimerHandle | None = None
    is_handed_over: bool = False
    """The application holds it: it keeps its room, and ends only when it is closed."""
    has_room: bool = True
    """False from its suspension until a call has waited for room again."""
    suspending: asyncio.Task[None] | None = None
    suspension_failed_at: float = 0.0


_everywhere: dict[Lease, "Leases"] = {}
_losses: Recent[tuple[object, Key], str] = Recent(100_000)
"""By pool and key, why a sandbox is gone, until its holder comes back and is told."""
after_fork(_everywhere.clear)


async def end_run(run_id: str) -> None:
    await _end_where(lambda lease: lease.claim.run_id == run_id, None)


async def end_scope(scope: ScopeId, reason: str | None) -> None:
    """Close all beneath a scope. Without a reason, nobody who comes back is told of a loss."""
    if reason is None:
        _losses.forget(lambda loss: loss[1].scope[: len(scope)] == scope)
    await _end_where(lambda lease: lease.claim.key.scope[: len(scope)] == scope, reason)


async def _end_where(chosen: Callable[[Lease], bool], reason: str | None) -> None:
    ending = [pool.end(lease, reason) for lease, pool in _everywhere.items() if chosen(lease)]
    await asyncio.gather(*ending)


class Leases:
    def __init__(
        self, warm: int, max_live: int | None, suspend_after: float | None, idle_timeout: float
    ) -> None:
        self.spares = WarmPool(warm, self._is_busy)
        self._suspender, self._suspend_after = Suspender(), suspend_after
        self.closed = False
        self._id = object()
        self._max_live, self._idle_timeout = max_live, idle_timeout
        self._by_key: dict[Key, Lease] = {}
        self._live: set[Lease] = set()
        """Also those that are suspended, closing, or replaced but still in a call."""
        self._waiting: list[object] = []
        self._changed = asyncio.Event()

    def count(self, *, suspended: bool) -> int:
        sessions = (lease.session for lease in self._live)
        return sum(s.is_suspended == suspended and not s.closed for s in sessions)

    @asynccontextmanager
    async def use(self, claim: Claim, actor: Actor) -> AsyncIterator[Session]:
        lease = await self.take(claim, WAIT_SECONDS)
        try:
            with lease.session.audit_log.used_by(actor, claim.settings.audit):
                await self._update(lease, claim)
                yield lease.session
        finally:
            lease.calls -= 1
            lease.last_used = time.monotonic()
            self._changed.set()
            if not lease.calls:
                if claim.is_over() or self._by_key.get(claim.key) is not lease:
                    await self.end(lease, None)
                elif lease.session.backend is None:  # it never started
                    await self.end(lease, lease.session.loss_untold)
                else:
                    self._watch(lease)

    async def take(self, claim: Claim, seconds: float) -> Lease:
        """The claim's lease, counted as in a call. Those who need room get it in turn."""
        self.check_open()
        if (lease := self._find(claim)) is None or not lease.has_room:
            lease = await self._wait_for_room(claim, seconds)
        lease.calls += 1
        lease.claim = claim
        return lease

    def hand_over(self, lease: Lease) -> None:
        lease.is_handed_over, lease.calls, lease.last_used = True, 0, time.monotonic()
        self._watch(lease)

    def end(self, lease: Lease, reason: str | None) -> asyncio.Future[None]:
        self._withdraw(lease, reason)
        return asyncio.shield(lease.session.start_closing(reason))

    async def close(self) -> None:
        self.closed = True
        self._changed.set()
        ending = [self.end(lease, None) for lease in self._live]
        await asyncio.gather(self.spares.close(), *ending)

    def check_open(self) -> None:
        if self.closed:
            raise SandboxClosedError("This pool is closed. Make a new one.")

    def _find(self, claim: Claim) -> Lease | None:
        lease = self._by_key.get(claim.key)
        if lease is None or lease.claim.limits == claim.limits:
            return lease
        self._withdraw(lease, "its policy was changed")
        if not lease.calls:
            self.end(lease, "its policy was changed")
        return None

    async def _wait_for_room(self, claim: Claim, seconds: float) -> Lease:
        began = time.monotonic()
        self._waiting.append(ticket := object())
        try:
            while (lease := self._find(claim)) is None or not lease.has_room:
                waited = time.monotonic() - began
                if self._waiting[0] is ticket:
                    if self._has_room(claim):
                        lease = lease or self._open(claim)
                        lease.has_room = True
                        break
                    self._make_room(patient=waited < PATIENCE_SECONDS)
                if waited >= seconds:
                    raise SandboxTimeoutError(
                        f"No sandbox came free in {seconds:g} s: all of the pool's are "
                        "in use. Try again later, or give the Pool a higher max_live."
                    )
                self._changed.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(_LOOK_AGAIN_SECONDS, seconds - waited)):
                        await self._changed.wait()
                self.check_open()
            return lease
        finally:
            self._waiting.remove(ticket)
            self._changed.set()

    def _with_room(self) -> list[Lease]:
        return [lease for lease in self._live if lease.has_room]

    def _is_busy(self, seconds: float) -> bool:
        return any(
            lease.calls
            or (not lease.session.has_forwards and idle_seconds(lease.session, 0.0) < seconds)
            for lease in self._with_room()
        )

    def _has_room(self, claim: Claim) -> bool:
        taken = self._with_room()
        if self._max_live is not None:
            return len(taken) < self._max_live
        starting = sum(lease.session.backend is None for lease in taken)
        return not taken or memory.has_room(claim.settings.policy.memory_mb, starting)

    def _make_room(self, *, patient: bool) -> None:
        """A parent that waits for its children is in no call, so it gives way like any other."""
        taken = [
            lease for lease in self._with_room() if lease.session.closed or not lease.is_handed_over
        ]
        if any(lease.session.closed or lease.suspending for lease in taken):
            return
        idle = [lease for lease in taken if not lease.calls]
        candidates = [lease for lease in idle if not lease.claim.is_working()]
        if candidates := candidates or ([] if patient else idle):
            oldest = min(candidates, key=lambda lease: lease.last_used)
            if oldest.suspension_failed_at > oldest.last_used or not self._suspend(oldest):
                self.end(oldest, "it was idle and its room was needed")

    def _suspend(self, lease: Lease) -> bool:
        """Whether it is on its way to the disk."""
        if self._suspend_after is None or not self._suspender.can_suspend(lease.session):
            return False
        lease.suspending = lease.suspending or in_background(self._move_to_disk(lease))
        return True

    async def _move_to_disk(self, lease: Lease) -> None:
        began = time.monotonic()
        try:
            await self._suspender.suspend(lease.session)
        finally:
            if not lease.session.is_suspended:
                lease.suspension_failed_at = began
            elif not lease.calls and not lease.is_handed_over and lease.last_used < began:
                lease.has_room = False
            lease.suspending = None
            self._changed.set()

    def _open(self, claim: Claim) -> Lease:
        # An earlier turn's upload may have been deleted since; that must not end the conversation.
        inputs = {n: source for n, source in claim.settings.inputs.items() if _is_there(source)}
        session = Session(replace(claim.settings, inputs=inputs), source=self.spares.take)
        session.loss_untold = (
            _losses.pop((self._id, claim.key.across_scopes))
            or self._superseded(claim)
            or claim.loss
        )
        lease = Lease(session, claim, versions=dict(claim.versions))
        session.resources.callback(self._release, lease)
        self._by_key[claim.key] = lease
        self._live.add(lease)
        _everywhere[lease] = self
        return lease

    def _superseded(self, claim: Claim) -> str | None:
        """To a model, a tool of the same name in a later turn is the same tool."""
        for key, lease in self._by_key.items():
            earlier = lease.claim.tool == claim.tool and lease.claim.turn != claim.turn
            if earlier and key.holder == claim.key.holder and key.scope == claim.key.scope:
                return "the tool's policy, image or inputs were changed"
        return None

    async def _update(self, lease: Lease, claim: Claim) -> None:
        """Bring the sandbox what a later turn has added."""
        session, settings = lease.session, claim.settings
        if settings.outputs != session.outputs.folder:
            limit = settings.policy.max_outputs_mb
            session.outputs = Outputs(settings.outputs, limit, session.exporter)
        async with lease.updating:
            added: NamedInputs = {
                name: source
                for name, source in settings.inputs.items()
                if claim.versions.get(name) != lease.versions.get(name) and _is_there(source)
            }
            if added:
                await session.add_inputs(added)
                lease.versions |= claim.versions

    def _watch(self, lease: Lease) -> None:
        """One timer that sets itself again costs a call less than a new timer each time."""
        if lease.timer is None:
            self._check_idleness(lease)

    def _check_idleness(self, lease: Lease) -> None:
        lease.timer = None
        if lease.calls or lease.session.closed:
            return
        idle = idle_seconds(lease.session, lease.last_used)
        waits = [] if lease.is_handed_over else [self._idle_timeout - idle]
        if waits and waits[0] <= 0:
            self.end(lease, f"it was idle for {self._idle_timeout:g} s")
            return
        if (after := self._suspend_after) is not None:
            if idle >= after:
                self._suspend(lease)
            waits.append(after if idle >= after else after - idle)
        if waits:
            loop = asyncio.get_running_loop()
            lease.timer = loop.call_later(
                min(waits), self._check_idleness, lease, context=Context()
            )

    def _withdraw(self, lease: Lease, reason: str | None) -> None:
        if self._by_key.get(key := lease.claim.key) is lease:
            del self._by_key[key]
            if reason and lease.claim.can_come_back():
                _losses.put((self._id, key.across_scopes), reason)

    def _release(self, lease: Lease) -> None:
        self._withdraw(lease, None)
        if lease.timer is not None:
            lease.timer.cancel()
        self._live.remove(lease)
        del _everywhere[lease]
        self._changed.set()


def _is_there(source: Path | bytes) -> bool:
    return isinstance(source, bytes) or source.exists()
