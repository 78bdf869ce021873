"""The life of one sandbox: started at first use, replaced if it is lost, and closed once."""

import asyncio
import errno
import logging
import math
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

from agent_sandbox._audit.audit_log import AuditLog
from agent_sandbox._audit.events import Actor, policy_fields, request_fields
from agent_sandbox._backends import backend_named
from agent_sandbox._backends.base import Backend
from agent_sandbox._bridge import call_on_caller, in_background, in_thread, run_to_completion
from agent_sandbox._cache.cache import writing_cache
from agent_sandbox._checkpoints.snapshots import LatestSnapshot, Snapshot
from agent_sandbox._client.guest import Guest, GuestRefused
from agent_sandbox._config import inputs
from agent_sandbox._config.arguments import SandboxConfig
from agent_sandbox._config.inputs import NamedInputs
from agent_sandbox._errors import (
    BackendUnavailableError,
    DeniedError,
    SandboxClosedError,
    SandboxError,
    file_error,
)
from agent_sandbox._files.exports import Exporter
from agent_sandbox._files.outputs import Outputs
from agent_sandbox._files.staging import StagedInputs
from agent_sandbox._gate import Allow, GateRequest, decide, refusal_of
from agent_sandbox._gateway.gateway import Gateway
from agent_sandbox._policy import MIB, Isolation
from agent_sandbox._templates import configure, selection
from agent_sandbox._templates.selection import TemplateKey
from agent_sandbox._templates.template import START_FAILURES, Template, explained

logger = logging.getLogger("agent_sandbox")

GuestSource = Callable[[TemplateKey], Awaitable[tuple[Template, Guest]]]
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.ENOSPC, errno.EDQUOT)


class Session:
    template: Template
    """That of its guest, once it has had one."""

    def __init__(
        self,
        settings: SandboxConfig,
        *,
        scope: tuple[str, ...] = (),
        source: GuestSource = selection.restore,
    ) -> None:
        self.id = os.urandom(8).hex()
        self.config, self.scope = settings, scope
        actor = Actor(scope, (None,) * len(scope)) if scope else None
        self.audit_log = AuditLog(self.id, settings.audit, actor)
        self.backend: Backend | None = None
        self.isolation: Isolation | None = None
        self.exporter = Exporter()
        self.outputs = Outputs(settings.outputs, settings.policy.max_outputs_mb, self.exporter)
        self.code_turn = asyncio.Lock()
        self.resources = AsyncExitStack()
        """Whatever must be released when the sandbox closes."""
        self.gateway = Gateway(settings.policy, self.audit_log)
        self.resources.push_async_callback(self.gateway.close)
        self.loss_untold: str | None = None
        """Why the last guest is gone, until a result has said so."""
        self.inputs = StagedInputs(self.audit_log, self._new_folder)
        self.resources.push_async_callback(self.inputs.close)
        self.origin: Snapshot | None = None
        """What the next guest is restored from, in place of a fresh one."""
        self.provenance: dict[str, object] = {}
        """For the audit: where its first guest came from, if that is a copy."""
        self.has_forwards = False
        self._source = source
        self._owner = os.getpid()
        self._unstaged = inputs.visible(settings.inputs, settings.policy.visible_inputs)
        self._guest: Guest | None = None
        self._loss_told_of: Guest | None = None
        self._latest = LatestSnapshot()
        self._expires_at = math.inf
        self._starting: asyncio.Task[Guest] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._why_closed: str | None = None

    @property
    def closed(self) -> bool:
        return self._closing is not None or self._owner != os.getpid()

    @property
    def is_suspended(self) -> bool:
        return self.origin is not None and self.backend is not None

    @property
    def running_guest(self) -> Guest | None:
        return None if self._guest is None or self._guest.lost else self._guest

    @property
    def largest_transfer(self) -> int:
        """More than any file that the guest can really hold."""
        return max(self.config.policy.memory_mb * MIB, 1024 * MIB) + self.inputs.size

    def check_open(self) -> None:
        if self._owner != os.getpid():
            raise SandboxClosedError(
                "This sandbox belongs to the process that this one was forked from. Make a new one."
            )
        if self._closing is not None:
            raise SandboxClosedError("This sandbox is closed. Make a new one.")

    async def guest(self) -> Guest:
        self.check_open()
        if (guest := self.running_guest) is not None:
            guest.last_used = time.monotonic()
            return guest
        if self._starting is None or self._starting.done():
            self.audit_log.note_caller()
            self._starting = in_background(self._start())
        await asyncio.wait([starting := self._starting])  # one caller giving up spares the others
        self.check_open()
        return starting.result()

    def told_of_loss(self, guest: Guest) -> None:
        self._loss_told_of = guest

    async def refusal(self, request: GateRequest) -> str | None:
        """Why the gate refuses an operation, or None."""
        if (gate := self.config.gate) is None:
            return None
        decision = await decide(lambda asked: call_on_caller(gate, asked), request)
        self.audit_log.note_caller()
        await self.audit_log.record_decision(request, decision)
        if isinstance(decision, Allow):
            return None
        await self.audit_log.record(
            "denial", reason=refusal_of(decision), **request_fields(request)
        )
        return refusal_of(decision)

    async def require_permission(self, request: GateRequest) -> None:
        if refusal := await self.refusal(request):
            raise DeniedError(refusal)

    async def add_inputs(self, more: NamedInputs) -> None:
        """Add or replace inputs, keeping the guest's state if they fit a quarter of its memory."""
        if not (more := inputs.visible(more, self.config.policy.visible_inputs)):
            return
        if self._starting is None:
            self._unstaged |= more
            return
        guest = await self.guest()
        staged = await self.inputs.add(more)
        if "mounts" in self.template.backend.lacks:
            with writing_cache():
                await guest.machine.attach_inputs(staged)
        else:
            await self.inputs.send(guest, more, self.config.policy.memory_mb * MIB // 4)

    async def snapshot(self) -> Snapshot:
        """The caller releases it. While no message passes, callers get the same one."""
        guest = await self.guest()
        async with guest.at_rest():
            await run_to_completion(self._latest.bring_up_to_date(guest, self.template))
            self.check_open()
            assert self._latest.snapshot is not None
            return self._latest.snapshot.share()

    async def suspend(self) -> int | None:
        """Move the guest to disk and return its bytes there; None if it was needed meanwhile."""
        if (guest := self.running_guest) is None or self.closed:
            return None
        last_used = guest.last_used
        async with guest.at_rest():
            self._latest.forget()  # its background processes have gone on since that one
            await run_to_completion(self._latest.bring_up_to_date(guest, self.template))
            latest = self._latest.snapshot
            if guest.last_used != last_used or guest.lost or latest is None or self.closed:
                return None
            snapshot = self.origin = latest.share()
            self._guest = None
            self._latest.forget()
            self.audit_log.emit("suspend")
            await guest.close()
        try:
            return await in_thread(snapshot.shrink)
        except FileNotFoundError:  # a call has woken it meanwhile
            return None

    async def close(self) -> None:
        if self._owner == os.getpid():
            await asyncio.shield(self.start_closing())

    def start_closing(self, reason: str | None = None) -> asyncio.Task[None]:
        if self._closing is None:
            self.audit_log.note_caller(only_if_traced=True)
            if self._guest is None or not self._guest.lost:
                self._why_closed = reason or "it was closed"
            self._closing = in_background(self._close())
        return self._closing

    async def _close(self) -> None:
        async with self.resources:
            if self._starting is not None:
                self._starting.cancel()
                await asyncio.wait([self._starting])
            if (guest := self._guest) is not None:
                await guest.close()
                self._emit_end(guest)
                async with guest.at_rest():
                    self._latest.forget()
            self.audit_log.emit_end(self._why_closed or "", lost=False)  # if it was suspended
            if self.origin is not None:
                self.origin.release()
        await self.audit_log.flush()

    async def _start(self) -> Guest:
        if self.is_suspended and (guest := await self._come_back()):
            return guest
        if (lost := self._guest) is not None:
            await lost.close()
            self._emit_end(lost)
            if lost is not self._loss_told_of:
                self.loss_untold = lost.why_lost
        if self._unstaged:
            await self.inputs.add(self._unstaged)
            self._unstaged = {}
        template, guest = await self._new_guest()
        isolation = template.isolation_of(guest)
        await self._record_start(guest, template.backend, isolation)
        self.backend, self.isolation, self.provenance = template.backend, isolation, {}
        self._expires_at = time.monotonic() + (self.config.policy.max_lifetime or math.inf)
        return self._adopt(template, guest)

    async def _come_back(self) -> Guest | None:
        if time.monotonic() < self._expires_at:
            try:
                guest = self._adopt(*await self._new_guest())
            except (SandboxError, OSError) as error:
                if isinstance(error, OSError) and error.errno in _SHORTAGES:
                    raise file_error(
                        error.errno,
                        "Cannot bring the sandbox back from the disk: "
                        f"{(error.strerror or '').rstrip('.')}. It is kept, so try again.",
                    ) from error
                logger.warning("A suspended sandbox is lost: %s", error)
                self.loss_untold = "it could not be brought back from the disk"
            else:
                self.audit_log.emit("wake")
                return guest
        else:
            self.loss_untold = self._outlived()
        if (origin := self.origin) is not None:
            self.origin = None
            origin.release()
        self.audit_log.emit_end(self.loss_untold, lost=True)
        return None

    async def _new_guest(self, *, second_try: bool = False) -> tuple[Template, Guest]:
        if (origin := self.origin) is None:
            template, guest = await self._source(self._shape())
        else:
            template, guest = origin.template, await origin.restore(self.gateway.accept)
        guest.channel.on_stream = self.gateway.accept
        try:
            if origin is None:
                await configure.claim(guest, self.config, self.gateway, self.inputs.folder)
            else:
                await configure.wake(guest, self.config, self.gateway)
                self.origin = None
                origin.release()
        except START_FAILURES as error:
            cause = await explained(error, guest.machine, "a restored guest could not be set up")
            await guest.close()
            # No code has run in it, so another guest will do as well.
            if origin is None and not second_try and not isinstance(error, GuestRefused):
                return await self._new_guest(second_try=True)
            if isinstance(cause, BackendUnavailableError):
                cause = BackendUnavailableError(f"{template.backend.title} cannot start: {cause}")
            raise cause from None
        except BaseException:
            await guest.close()
            raise
        return template, guest

    def _adopt(self, template: Template, guest: Guest) -> Guest:
        self.template, self._guest = template, guest
        guest.doze_when_idle()
        exited = guest.machine.process.exited
        exited.add_done_callback(lambda _: self._emit_end(guest))
        if (left := self._expires_at - time.monotonic()) < math.inf:
            timer = asyncio.get_running_loop().call_later(
                left, lambda: guest.channel.abort(self._outlived())
            )
            exited.add_done_callback(lambda _: timer.cancel())
        return guest

    def _new_folder(self) -> Path:
        return backend_named(self._shape().backends[0]).new_folder()

    def _shape(self) -> TemplateKey:
        """A replacement never has weaker isolation than the guest before it."""
        backend = self.backend.name if self.backend else self.config.backend
        shape = TemplateKey.of(backend, self.config.image, self.config.policy)
        if self.backend is not None and self.backend.isolation is None:
            return replace(shape, min_isolation=self.isolation)
        return shape

    async def _record_start(self, guest: Guest, backend: Backend, isolation: Isolation) -> None:
        try:
            await self.audit_log.record_start(
                backend=backend.name,
                isolation=isolation,
                packages=self.config.image.packages,
                policy=policy_fields(self.config.policy),
                env=sorted(self.config.env),
                pid=self._owner,
                **self.provenance,
            )
        except BaseException:
            await guest.close()
            self.audit_log.emit_end(self._why_closed or "it did not start", lost=False)
            raise

    def _emit_end(self, guest: Guest) -> None:
        if guest is not self._guest or not self.audit_log.has_a_guest:
            return
        if guest.ran_out_of_memory:
            self.audit_log.emit_limit("memory_mb", self.config.policy.memory_mb)
        self.audit_log.emit_end(self._why_closed or guest.why_lost, lost=not self._why_closed)

    def _outlived(self) -> str:
        lifetime = self.config.policy.max_lifetime or 0
        self.audit_log.emit_limit("max_lifetime", lifetime)
        return f"it reached its max_lifetime of {lifetime:g} s"
