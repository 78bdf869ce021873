"""The parts of one sandbox, which outlast any one of its guests."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    nullcontext,
)
from dataclasses import replace
from pathlib import Path

from agent_sandbox._audit.audit_log import AuditLog
from agent_sandbox._audit.events import Actor
from agent_sandbox._backends.capabilities import Capability
from agent_sandbox._cache.cache import writing_cache
from agent_sandbox._checkpoints.snapshots import Snapshot
from agent_sandbox._client.guest import Guest
from agent_sandbox._config.inputs import InputChanges, NamedInputs, visible
from agent_sandbox._config.options import SandboxConfig
from agent_sandbox._files.exports import Exporter
from agent_sandbox._files.outputs import Outputs
from agent_sandbox._files.staging import StagedInputs
from agent_sandbox._gateway.gateway import Gateway
from agent_sandbox._policy import MIB, Policy
from agent_sandbox._sandbox.gatekeeper import Gatekeeper
from agent_sandbox._sandbox.guest_factory import GuestFactory, GuestSource
from agent_sandbox._sandbox.interpreter_lock import InterpreterLock
from agent_sandbox._sandbox.lifecycle import Lifecycle
from agent_sandbox._sandbox.states import State
from agent_sandbox._templates import selection


class Session:
    """What a `Sandbox` or a pool holds. All of its coroutines run on the core loop."""

    def __init__(
        self,
        config: SandboxConfig,
        *,
        scope: tuple[str, ...] = (),
        source: GuestSource = selection.restore,
    ) -> None:
        self.id = os.urandom(8).hex()
        self.config = config
        self.scope = scope
        actor = Actor(scope, (None,) * len(scope)) if scope else None
        self.audit_log = AuditLog(self.id, config.audit, actor)
        self.gatekeeper = Gatekeeper(config.gate, self.audit_log)
        self.gateway = Gateway(config.policy, self.audit_log)
        self.inputs = StagedInputs(self.audit_log)
        self.inputs.add_pending(visible(config.inputs, config.policy.visible_inputs))
        self.exporter = Exporter()
        self.outputs = Outputs(config.outputs, config.policy.max_outputs_mb, self.exporter)
        self.notices: list[str] = []
        """What its next result must say."""
        self.interpreter_lock = InterpreterLock()
        self.overdue_tools: set[object] = set()
        """The calls of tools that are still running, though nothing waits for them."""
        self.while_paused: Callable[[], AbstractAsyncContextManager[None]] = nullcontext
        """Entered for as long as the call under way waits for a person."""
        self.is_inherited = False
        """Whether it started as a copy of another agent's sandbox."""
        factory = GuestFactory(config, source, self.gateway, self.inputs, self.audit_log)
        self.lifecycle = Lifecycle(config, self.audit_log, factory)
        self.lifecycle.resources.push_async_callback(self.gateway.close)
        self.lifecycle.resources.push_async_callback(self.inputs.close)
        self.activity = self.lifecycle.activity
        self.state_loss = self.lifecycle.state_loss

    @property
    def state(self) -> State:
        return self.lifecycle.state

    @property
    def is_closed(self) -> bool:
        return self.state is State.CLOSED

    @property
    def has_started(self) -> bool:
        return self.lifecycle.has_started

    @property
    def running_guest(self) -> Guest | None:
        return self.lifecycle.running_guest

    @property
    def can_suspend(self) -> bool:
        return self.lifecycle.can_suspend

    @property
    def max_transfer_bytes(self) -> int:
        """More than any file that the guest can really hold."""
        policy = self.config.policy
        return max(policy.memory_mb, policy.disk_mb, 1024) * MIB + self.inputs.size

    @property
    def max_read_bytes(self) -> int:
        """For what goes into the host's memory, which a large disk must not widen."""
        in_memory = max(self.config.policy.memory_mb, 1024) * MIB + self.inputs.size
        return min(in_memory, self.max_transfer_bytes)

    def check_open(self) -> None:
        self.lifecycle.check_open()

    def require(self, capability: Capability) -> None:
        """Refuse what its backend cannot do. It must have started."""
        backend = self.lifecycle.template.backend
        backend.capabilities.require([capability], backend.title)

    async def guest(self) -> Guest:
        return await self.lifecycle.guest()

    @asynccontextmanager
    async def use(self) -> AsyncIterator[Guest]:
        """The guest, in a sandbox that is not idle, and so not suspended, until the block ends."""
        with self.activity:
            yield await self.lifecycle.guest()

    async def add_inputs(self, inputs: NamedInputs) -> None:
        """Add or replace inputs, and keep the guest's state. It may raise `InputsDoNotFit`."""
        inputs = visible(inputs, self.config.policy.visible_inputs)
        if not inputs:
            return
        if self.state is State.NEW:
            self.inputs.add_pending(inputs)
        else:
            await self._change_inputs(inputs)

    async def remove_inputs(self, names: Collection[str]) -> None:
        """Like `add_inputs`."""
        if self.inputs.folder is not None:
            await self._change_inputs(dict.fromkeys(names))
        self.inputs.forget(names)

    async def _change_inputs(self, inputs: InputChanges) -> None:
        async with self.use() as guest:
            if Capability.MOUNTS in self.lifecycle.template.backend.capabilities:
                await self.inputs.stage_and_send(guest, inputs)
            else:
                folder = await self.inputs.stage(inputs)
                with writing_cache():
                    await guest.machine.attach_inputs(folder)

    def set_secret_values(self, policy: Policy) -> None:
        """Change to a policy that differs from the present one in its secrets' values at most."""
        if policy.secrets != self.config.policy.secrets:
            self.config = replace(self.config, policy=policy)
            self.gateway.set_secret_values(policy.secrets)

    async def start_over(
        self,
        reason: str,
        *,
        snapshot: Snapshot | None = None,
        inputs: tuple[Path | None, dict[str, str]] = (None, {}),
        provenance: Mapping[str, object] | None = None,
        started_at: float | None = None,
    ) -> None:
        """Give up the guest once its calls have ended. The next comes from `snapshot`, or is fresh.

        This now owns the snapshot. `inputs` is the folder and the versions of the next guest's.
        """
        async with AsyncExitStack() as stack:
            unused = stack.enter_context(ExitStack())
            if snapshot is not None:
                unused.callback(snapshot.release)
            staged = await self.inputs.linked_copy(*inputs)
            if guest := self.running_guest:
                await stack.enter_async_context(guest.exclusive())
            await self.lifecycle.wait_until_settled()
            self.check_open()
            unused.pop_all()
            self.inputs.replace_with(staged)
            self.outputs.forget_guest()
            self.lifecycle.start_over(reason, snapshot, provenance or {}, started_at)

    def continue_from(self, parent: "Session") -> None:
        """Take over what the host keeps about a guest, of which this one's is a copy."""
        # Clients that are already running trust the parent's certificate authority.
        self.gateway.authority = parent.gateway.authority
        self.state_loss.copy_from(parent.state_loss)

    def set_outputs_folder(self, folder: Path | None) -> None:
        self.outputs.set_folder(folder)

    def on_close(self, callback: Callable[[], object]) -> None:
        self.lifecycle.resources.callback(callback)

    async def suspend(self) -> int | None:
        if guest := self.running_guest:
            # A restored guest numbers its streams anew, and could no longer tell those reports.
            await self.outputs.recover_unread_reports(guest)
        return await self.lifecycle.suspend()

    def start_closing(self, reason: str | None = None) -> asyncio.Task[None]:
        return self.lifecycle.start_closing(reason)

    async def close(self) -> None:
        await self.lifecycle.close()
