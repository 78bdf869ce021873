"""The life of one sandbox: started at first use, replaced if it is lost, and closed once."""

import asyncio
import os
import shutil
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

from agent_sandbox._audit.events import Actor, policy_fields, request_fields
from agent_sandbox._audit.trail import Trail
from agent_sandbox._backends import backend_named
from agent_sandbox._backends.base import Backend
from agent_sandbox._bridge import call_back, in_background, in_thread
from agent_sandbox._errors import BackendUnavailableError, DeniedError, SandboxClosedError
from agent_sandbox._gate import Allow, GateRequest, decide, refusal_of
from agent_sandbox._gateway.gateway import Gateway
from agent_sandbox._policy import MIB, Isolation, effective_disk_mb
from agent_sandbox._provision.cache import writing_cache
from agent_sandbox._sandbox import inputs, selection, transfers
from agent_sandbox._sandbox.arguments import Settings
from agent_sandbox._sandbox.exports import Exporter
from agent_sandbox._sandbox.guest import Guest
from agent_sandbox._sandbox.inputs import NamedInputs
from agent_sandbox._sandbox.outputs import Outputs
from agent_sandbox._sandbox.selection import Shape
from agent_sandbox._sandbox.templates import START_FAILURES, Template, explained

GuestSource = Callable[[Shape], Awaitable[tuple[Template, Guest]]]

_MOST_TRANSCRIPT_BYTES = 64 * MIB


class Session:
    def __init__(
        self,
        settings: Settings,
        *,
        scope: tuple[str, ...] = (),
        source: GuestSource = selection.restore,
    ) -> None:
        self.id = os.urandom(8).hex()
        self.settings, self.scope = settings, scope
        actor = Actor(scope, (None,) * len(scope)) if scope else None
        self.trail = Trail(self.id, settings.audit, actor)
        self.backend: Backend | None = None
        self.isolation: Isolation | None = None
        self.exporter = Exporter()
        self.outputs = Outputs(settings.outputs, settings.policy.max_outputs_mb, self.exporter)
        self.code_turn = asyncio.Lock()
        self.resources = AsyncExitStack()
        """Whatever must be released when the sandbox closes."""
        self.gateway = Gateway(settings.policy, self.trail)
        self.resources.push_async_callback(self.gateway.close)
        self.loss_untold: str | None = None
        """Why the last guest is gone, until a result has said so."""
        self._source = source
        self._owner = os.getpid()
        self._inputs = inputs.visible(settings.inputs, settings.policy.visible_inputs)
        self._staged: Path | None = None
        self._input_bytes = 0
        self._guest: Guest | None = None
        self._loss_told_of: Guest | None = None
        self._starting: asyncio.Task[Guest] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._why_closed: str | None = None

    @property
    def closed(self) -> bool:
        return self._closing is not None or self._owner != os.getpid()

    @property
    def largest_transfer(self) -> int:
        """More than any file that the guest can really hold."""
        return max(self.settings.policy.memory_mb * MIB, 1024 * MIB) + self._input_bytes

    def check_open(self) -> None:
        if self._owner != os.getpid():
            raise SandboxClosedError(
                "This sandbox belongs to the process that this one was forked from. Make a new one."
            )
        if self._closing is not None:
            raise SandboxClosedError("This sandbox is closed. Make a new one.")

    async def guest(self) -> Guest:
        self.check_open()
        if self._guest is not None and not self._guest.lost:
            return self._guest
        if self._starting is None or self._starting.done():
            self.trail.note_caller()
            self._starting = in_background(self._start())
        await asyncio.wait([starting := self._starting])  # one caller giving up spares the others
        self.check_open()
        return starting.result()

    def told_of_loss(self, guest: Guest) -> None:
        self._loss_told_of = guest

    async def refusal(self, request: GateRequest) -> str | None:
        """Why the gate refuses an operation, or None."""
        if (gate := self.settings.gate) is None:
            return None
        decision = await decide(lambda asked: call_back(gate, asked), request)
        self.trail.note_caller()
        await self.trail.record_decision(request, decision)
        if isinstance(decision, Allow):
            return None
        await self.trail.record("denial", reason=refusal_of(decision), **request_fields(request))
        return refusal_of(decision)

    async def require_permission(self, request: GateRequest) -> None:
        if refusal := await self.refusal(request):
            raise DeniedError(refusal)

    async def add_inputs(self, more: NamedInputs) -> None:
        """Add or replace inputs, keeping the guest's state. In a running guest they use memory.

        Past a quarter of it the guest is replaced instead, and the next one has them on its volume.
        """
        if not (more := inputs.visible(more, self.settings.policy.visible_inputs)):
            return
        if self._starting is None:
            self._inputs |= more
            return
        guest = await self.guest()
        staged = await self._stage(more)
        if self.backend is not None and "mounts" in self.backend.lacks:
            with writing_cache():
                await guest.machine.attach_inputs(staged)
            return
        tops = {name.split("/")[0] for name in more}
        paths = [path for top in tops for _, path in inputs.host_tree(staged / top)]
        guest.added_input_bytes += sum(path.stat().st_size for path in paths)
        if guest.added_input_bytes > self.settings.policy.memory_mb * MIB // 4:
            await guest.close("its new inputs were too large to add to it")
            return
        for path in paths:
            place = path.relative_to(staged.resolve()).as_posix()
            if path.is_dir():
                await transfers.act(guest, "receive_input", place, folder=True)
                continue
            with path.open("rb") as file:
                runs = inputs.is_executable(path)
                await transfers.push(guest, place, file, executable=runs, op="receive_input")
        await transfers.act(guest, "publish_inputs", "/inputs")

    async def close(self) -> None:
        if self._owner == os.getpid():
            await asyncio.shield(self.start_closing())

    def start_closing(self, reason: str | None = None) -> asyncio.Task[None]:
        if self._closing is None:
            self.trail.note_caller(only_if_traced=True)
            if self._guest is None or not self._guest.lost:
                self._why_closed = reason or "it was closed"
            self._closing = in_background(self._close())
        return self._closing

    async def _close(self) -> None:
        async with self.resources:
            if self._starting is not None:
                self._starting.cancel()
                await asyncio.wait([self._starting])
            if self._guest is not None:
                await self._guest.close()
                self._mention_end(self._guest)
        await self.trail.settled()

    async def _start(self) -> Guest:
        if (lost := self._guest) is not None:
            await lost.close()
            self._mention_end(lost)
            if lost is not self._loss_told_of:
                self.loss_untold = _why_lost(lost)
        if self._inputs:
            await self._stage(self._inputs)
            self._inputs = {}
        template, guest = await self._source(self._shape())
        try:
            await self._claim(guest)
        except START_FAILURES as error:
            cause = await explained(error, guest.machine, "a restored guest could not be set up")
            await guest.close()
            if isinstance(cause, BackendUnavailableError):
                cause = BackendUnavailableError(f"{template.backend.title} cannot start: {cause}")
            raise cause from None
        except BaseException:
            await guest.close()
            raise
        isolation = template.isolation_of(guest)
        await self._record_start(guest, template.backend, isolation)
        self.isolation = isolation
        self.backend, self._guest = template.backend, guest
        guest.machine.process.exited.add_done_callback(lambda _: self._mention_end(guest))
        self._limit_lifetime(guest)
        return guest

    def _shape(self) -> Shape:
        """A replacement never has weaker isolation than the guest before it."""
        backend = self.backend.name if self.backend else self.settings.backend
        shape = Shape.of(backend, self.settings.image, self.settings.policy)
        if self.backend is not None and self.backend.isolation is None:
            return replace(shape, min_isolation=self.isolation)
        return shape

    async def _record_start(self, guest: Guest, backend: Backend, isolation: Isolation) -> None:
        try:
            await self.trail.record_start(
                backend=backend.name,
                isolation=isolation,
                packages=self.settings.image.packages,
                policy=policy_fields(self.settings.policy),
                env=sorted(self.settings.env),
                pid=self._owner,
            )
        except BaseException:
            await guest.close()
            self.trail.mention_end(self._why_closed or "it did not start", lost=False)
            raise

    def _mention_end(self, guest: Guest) -> None:
        if guest is not self._guest or not self.trail.has_a_guest:
            return
        if guest.ran_out_of_memory:
            self.trail.mention_limit("memory_mb", self.settings.policy.memory_mb)
        self.trail.mention_end(self._why_closed or _why_lost(guest), lost=not self._why_closed)

    async def _stage(self, more: NamedInputs) -> Path:
        if self._staged is None:
            self._staged = backend_named(self._shape().backends[0]).new_folder()
            self.resources.push_async_callback(in_thread, shutil.rmtree, self._staged, True)
        files = [
            {"path": f"/inputs/{name}", "host_path": None if isinstance(source, bytes) else source}
            for name, source in more.items()
        ]
        async with self.trail.operation("transfer", kind="inputs", files=files, count=len(files)):
            self._input_bytes = await in_thread(inputs.stage, more, self._staged)
        return self._staged

    async def _claim(self, guest: Guest) -> None:
        policy = self.settings.policy
        with writing_cache():
            volume = await guest.machine.attach_inputs(self._staged) if self._staged else None
        guest.channel.on_stream = self.gateway.accept
        reply = await guest.ask(
            "claim",
            volume=volume,
            time=time.time(),
            entropy=os.urandom(64).hex(),
            env=self.settings.env | self.gateway.environment,
            network=await self.gateway.guest_settings(),
            allow_programs=policy.allow_programs,
            disk_mb=effective_disk_mb(policy),
            max_processes=None if guest.machine.counts_processes else policy.max_processes,
            transcript_bytes=min(policy.memory_mb * MIB // 16, _MOST_TRANSCRIPT_BYTES),
        )
        if reply.get("noexec_is_partial"):
            selection.announce(
                "allow_programs holds only in part on this gVisor: a program that the code writes "
                "cannot be started, but the dynamic loader can still map it. Use a runsc of 2025 "
                "or later, or Firecracker."
            )

    def _limit_lifetime(self, guest: Guest) -> None:
        if (lifetime := self.settings.policy.max_lifetime) is not None:
            timer = asyncio.get_running_loop().call_later(lifetime, self._expire, guest, lifetime)
            guest.machine.process.exited.add_done_callback(lambda _: timer.cancel())

    def _expire(self, guest: Guest, lifetime: float) -> None:
        guest.channel.abort(f"it reached its max_lifetime of {lifetime:g} s")
        self.trail.mention_limit("max_lifetime", lifetime)


def _why_lost(guest: Guest) -> str:
    return "it ran out of memory" if guest.ran_out_of_memory else guest.channel.broken or ""
