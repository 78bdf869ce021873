"""The life of one sandbox: started at first use, suspended, replaced if lost, and closed once.

This is the only module that changes a sandbox's state. states.py has the table.
"""

import asyncio
import errno
import logging
import math
import os
import time
from collections.abc import Coroutine, Mapping
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any, TypeVar

from agent_sandbox._audit.audit_log import AuditLog
from agent_sandbox._audit.events import policy_fields
from agent_sandbox._backends.capabilities import Capability
from agent_sandbox._bridge import in_background, in_thread
from agent_sandbox._checkpoints.snapshots import LatestSnapshot, Snapshot
from agent_sandbox._client.activity import Activity
from agent_sandbox._client.guest import Guest
from agent_sandbox._client.reclaim import reclaim_when_idle
from agent_sandbox._client.state_loss import StateLoss
from agent_sandbox._config.options import SandboxConfig
from agent_sandbox._errors import SandboxClosedError, SandboxError, file_error
from agent_sandbox._policy import Isolation
from agent_sandbox._sandbox.guest_factory import GuestFactory
from agent_sandbox._sandbox.states import TRANSITIONS, State
from agent_sandbox._templates.template import Template

if TYPE_CHECKING:
    from agent_sandbox._checkpoints.private import PackedSnapshot

logger = logging.getLogger("agent_sandbox")

T = TypeVar("T")

_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.ENOSPC, errno.EDQUOT)


class Lifecycle:
    def __init__(self, config: SandboxConfig, audit_log: AuditLog, factory: GuestFactory) -> None:
        self.activity = Activity()
        self.state_loss = StateLoss()
        self.resources = AsyncExitStack()
        """Whatever must be released when the sandbox closes."""
        self.start_count = 0
        """How many guests it has had. One that comes back from suspension is not another."""
        self.started_at = 0.0
        """When its lifetime began, in seconds since 1970."""
        self._next_started_at: float | None = None
        self._before_closing: set[asyncio.Task[Any]] = set()
        self._config = config
        self._audit_log = audit_log
        self._factory = factory
        self._host_pid = os.getpid()
        self._state = State.NEW
        self._guest: Guest | None = None
        self._template: Template | None = None
        self._isolation: Isolation | None = None
        self._restore_from: Snapshot | PackedSnapshot | None = None
        self._latest_snapshot = LatestSnapshot()
        self._provenance: Mapping[str, object] = {}
        self._awaits_files = False
        self._expires_at = math.inf
        self._starting: asyncio.Task[Guest] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._close_reason: str | None = None

    @property
    def state(self) -> State:
        """A forked child has the object but not the guest, so to it the sandbox is closed."""
        return self._state if self._host_pid == os.getpid() else State.CLOSED

    @property
    def running_guest(self) -> Guest | None:
        return self._guest if self._state in (State.RUNNING, State.PAUSED) else None

    @property
    def has_started(self) -> bool:
        return self._template is not None

    @property
    def template(self) -> Template:
        """That of its latest guest. It must have started."""
        assert self._template is not None
        return self._template

    @property
    def isolation(self) -> Isolation:
        """That of its latest guest. It must have started."""
        assert self._isolation is not None
        return self._isolation

    @property
    def can_suspend(self) -> bool:
        guest = self.running_guest
        if guest is None or not guest.can_be_stopped:
            return False
        return Capability.SNAPSHOTS in self.template.backend.capabilities

    def check_open(self) -> None:
        if self._host_pid != os.getpid():
            raise SandboxClosedError(
                "This sandbox belongs to the process that this one was forked from. Make a new one."
            )
        if self._state is State.CLOSED:
            raise SandboxClosedError("This sandbox is closed. Make a new one.")

    def start_as_copy(self, snapshot: Snapshot | None, provenance: Mapping[str, object]) -> None:
        """Have the first guest come from `snapshot`, which this now owns, and audit its origin."""
        assert self._state is State.NEW
        self._restore_from = snapshot
        self._provenance = provenance
        self._awaits_files = bool(provenance.get("files_only"))

    async def wait_until_settled(self) -> None:
        """Return once no guest is starting."""
        while self._state is State.STARTING and self._starting is not None:
            await asyncio.wait([self._starting])

    def start_over(
        self,
        reason: str,
        snapshot: Snapshot | None,
        provenance: Mapping[str, object],
        started_at: float | None,
    ) -> None:
        """Give up the guest, which is no loss, and have the next come from `snapshot` or be fresh.

        This now owns the snapshot. `started_at` is for a lifetime that has already begun.
        """
        assert self._state is not State.STARTING
        self.drop_snapshot()
        self._restore_from = snapshot
        self._provenance = provenance
        self._awaits_files = bool(provenance.get("files_only"))
        self._next_started_at = started_at
        self._latest_snapshot.discard()
        guest = self._guest
        if guest is not None and guest.lost:
            self._emit_end(guest)
        self._audit_log.emit_end(reason, lost=False)
        self._guest = None
        if self._state is not State.NEW:
            self._set_state(State.LOST)
        if guest is not None:
            guest.channel.abort(reason)
            self.before_closing(guest.close())

    def before_closing(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start work that the guest must outlast, if the sandbox is closed meanwhile."""
        task = in_background(work)
        self._before_closing.add(task)
        task.add_done_callback(self._before_closing.discard)
        return task

    async def guest(self) -> Guest:
        """The running guest, which is started, restored or replaced first if need be."""
        self.check_open()
        with self.activity:
            if guest := self.running_guest:
                self.template.end_if_deleted(guest)
            if guest := self.running_guest:
                return guest
            if self._state is not State.STARTING:
                self._audit_log.note_caller()
                self._starting = in_background(self._start(self._state))
                self._set_state(State.STARTING)
            starting = self._starting
            assert starting is not None
            # Awaiting the task itself would let one caller who gives up cancel it for the others.
            await asyncio.wait([starting])
        self.check_open()
        return starting.result()

    async def snapshot(self) -> Snapshot:
        """The caller releases it. While no message passes, callers get the same one."""
        guest = await self.guest()
        async with guest.exclusive():
            snapshot = await self._latest_snapshot.update(guest, self.template)
            self.check_open()
            return snapshot.share()

    async def unshared_snapshot(self, guest: Guest) -> Snapshot:
        """The caller releases it, and no copy is kept. This works while the sandbox is closing."""
        async with guest.exclusive():
            self._latest_snapshot.discard()
            snapshot = (await self._latest_snapshot.update(guest, self.template)).share()
            self._latest_snapshot.discard()
            return snapshot

    async def suspend(self) -> int | None:
        """Move the guest to disk and return its bytes there; None if it was needed meanwhile."""
        guest = self.running_guest
        if guest is None:
            return None
        use_count = self.activity.use_count
        async with guest.exclusive():
            # Background processes have gone on since any earlier snapshot.
            self._latest_snapshot.discard()
            snapshot = await self._latest_snapshot.update(guest, self.template)
            if self.activity.use_count != use_count or guest is not self.running_guest:
                return None
            self._restore_from = snapshot.share()
            self._latest_snapshot.discard()
            self._guest = None
            self._set_state(State.SUSPENDED)
            self._audit_log.emit("suspend")
            await guest.close()
        return await self._pack(snapshot)

    async def close(self) -> None:
        if self._host_pid == os.getpid():
            await asyncio.shield(self.start_closing())

    def start_closing(self, reason: str | None = None) -> asyncio.Task[None]:
        if self._closing is None:
            self._audit_log.note_caller(only_if_traced=True)
            if self._guest is None or not self._guest.lost:
                self._close_reason = reason or "it was closed"
            self._set_state(State.CLOSED)
            self._closing = in_background(self._close())
        return self._closing

    def drop_snapshot(self) -> None:
        """Let go of what the next guest was to come from."""
        if self._restore_from is not None:
            self._restore_from.release()
            self._restore_from = None

    async def _pack(self, snapshot: Snapshot) -> int | None:
        """Swap a suspended guest's snapshot for a checkpoint, which holds only what it changed."""
        from agent_sandbox._checkpoints.private import PackedSnapshot

        if self._restore_from is not snapshot:
            return None
        snapshot.share()
        try:
            packed = await PackedSnapshot.of(snapshot)
        except (SandboxError, OSError) as error:
            logger.debug("A suspended sandbox keeps its whole snapshot: %s", error)
            return await in_thread(snapshot.disk_bytes)
        finally:
            snapshot.release()
        if self._restore_from is not snapshot or self._state is not State.SUSPENDED:
            # A call has restored it meanwhile.
            packed.release()
            return None
        self.drop_snapshot()
        self._restore_from = packed
        return packed.size

    def _set_state(self, state: State) -> None:
        """Work that was under way at the close still ends, but changes nothing."""
        if self._state not in (state, State.CLOSED):
            assert state in TRANSITIONS[self._state], f"{self._state} cannot become {state}"
            self._state = state

    def _follow_guest(self, guest: Guest) -> None:
        if guest is not self.running_guest:
            return
        if guest.lost:
            self._set_state(State.LOST)
        else:
            self._set_state(State.PAUSED if guest.is_paused else State.RUNNING)

    async def _start(self, earlier_state: State) -> Guest:
        try:
            if earlier_state is State.SUSPENDED:
                if guest := await self._restore_suspended():
                    return guest
                earlier_state = State.LOST
            return await self._start_new_guest()
        except BaseException:
            self._set_state(earlier_state)
            raise

    async def _start_new_guest(self) -> Guest:
        if (lost := self._guest) is not None:
            await lost.close()
            self._emit_end(lost)
            self.state_loss.record(lost.loss_reason, lost)
        if self._restore_from is not None:
            template, guest = await self._restore()
        else:
            template, guest = await self._start_fresh()
        await self._record_start(template, guest)
        self._isolation = template.isolation_of(guest)
        self._provenance = {}
        self.start_count += 1
        self.started_at = self._next_started_at or time.time()
        self._next_started_at = None
        age = max(time.time() - self.started_at, 0)
        self._expires_at = time.monotonic() + (self._config.policy.max_lifetime or math.inf) - age
        return self._adopt(template, guest)

    async def _start_fresh(self) -> tuple[Template, Guest]:
        # The files of a save or a checkpoint take the workspace's place, in one guest only.
        awaits_files = self._awaits_files
        self._awaits_files = False
        if self._template is None:
            key = self._factory.first_key()
        else:
            key = self._factory.replacement_key(self._template, self._isolation)
        template, guest = await self._factory.start_fresh(key)
        if not awaits_files:
            await self._factory.copy_workspace(guest)
        return template, guest

    async def _restore_suspended(self) -> Guest | None:
        """None if its state is lost, so that it needs a fresh guest."""
        if time.monotonic() >= self._expires_at:
            self._give_up_snapshot(self._lifetime_exceeded())
            return None
        try:
            template, guest = await self._restore()
        except (SandboxError, OSError) as error:
            if isinstance(error, OSError) and error.errno in _SHORTAGES:
                shortage = (error.strerror or "").rstrip(".")
                problem = f"Cannot bring the sandbox back from the disk: {shortage}."
                raise file_error(error.errno, f"{problem} It is kept, so try again.") from error
            logger.warning("A suspended sandbox is lost: %s", error)
            self._give_up_snapshot("it could not be brought back from the disk")
            return None
        self._adopt(template, guest)
        self._audit_log.emit("wake")
        return guest

    async def _restore(self) -> tuple[Template, Guest]:
        assert self._restore_from is not None
        snapshot = await self._restore_from.open()
        try:
            guest = await self._factory.restore(snapshot)
        finally:
            snapshot.release()
        self.drop_snapshot()
        return snapshot.template, guest

    def _give_up_snapshot(self, reason: str) -> None:
        self.drop_snapshot()
        self.state_loss.record(reason)
        self._audit_log.emit_end(reason, lost=True)

    def _adopt(self, template: Template, guest: Guest) -> Guest:
        self._template = template
        self._guest = guest
        self._set_state(State.RUNNING)
        # It may have died while its start was being recorded.
        self._follow_guest(guest)
        guest.on_change = lambda: self._follow_guest(guest)
        guest.activity = self.activity
        guest.freeze_when_idle()
        reclaim_when_idle(guest)
        exited = guest.machine.process.exited
        exited.add_done_callback(lambda _: self._emit_end(guest))
        if self._expires_at < math.inf:
            timer = asyncio.get_running_loop().call_later(
                self._expires_at - time.monotonic(),
                lambda: guest.channel.abort(self._lifetime_exceeded()),
            )
            exited.add_done_callback(lambda _: timer.cancel())
        return guest

    async def _close(self) -> None:
        async with self.resources:
            while self._before_closing:
                await asyncio.wait(self._before_closing)
            if self._starting is not None:
                self._starting.cancel()
                await asyncio.wait([self._starting])
            if (guest := self._guest) is not None:
                await guest.close()
                self._emit_end(guest)
                async with guest.exclusive():
                    self._latest_snapshot.discard()
            else:
                self._audit_log.emit_end(self._close_reason or "", lost=False)
            self.drop_snapshot()
        await self._audit_log.flush()

    async def _record_start(self, template: Template, guest: Guest) -> None:
        try:
            await self._audit_log.record_start(
                backend=template.backend.name,
                isolation=template.isolation_of(guest),
                packages=self._config.image.packages,
                policy=policy_fields(self._config.policy) | {"disk_mb": template.resources.disk_mb},
                env=sorted(self._config.env),
                pid=self._host_pid,
                **self._provenance,
            )
        except BaseException:
            await guest.close()
            self._audit_log.emit_end(self._close_reason or "it did not start", lost=False)
            raise

    def _emit_end(self, guest: Guest) -> None:
        if guest is not self._guest or not self._audit_log.has_guest:
            return
        if guest.ran_out_of_memory:
            self._audit_log.emit_limit("memory_mb", self._config.policy.memory_mb)
        if self._close_reason is None:
            self._audit_log.emit_end(guest.loss_reason, lost=True)
        else:
            self._audit_log.emit_end(self._close_reason, lost=False)

    def _lifetime_exceeded(self) -> str:
        """Audit the limit, and return the reason for the loss."""
        lifetime = self._config.policy.max_lifetime or 0
        self._audit_log.emit_limit("max_lifetime", lifetime)
        return f"it reached its max_lifetime of {lifetime:g} s"
