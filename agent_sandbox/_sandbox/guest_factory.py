"""Gets one sandbox a configured guest: a fresh one, or one restored from a snapshot."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from agent_sandbox._audit.audit_log import AuditLog
from agent_sandbox._checkpoints.snapshots import Snapshot
from agent_sandbox._client.guest import Guest
from agent_sandbox._config.options import SandboxConfig
from agent_sandbox._files.staging import StagedInputs
from agent_sandbox._gateway.gateway import Gateway
from agent_sandbox._policy import Isolation
from agent_sandbox._sandbox.configure import configure, reconfigure
from agent_sandbox._templates.failures import (
    BootFailed,
    cannot_start,
    close_on_failure,
    with_retries,
)
from agent_sandbox._templates.selection import TemplateKey
from agent_sandbox._templates.template import Template

GuestSource = Callable[[TemplateKey], Awaitable[tuple[Template, Guest]]]


class GuestFactory:
    def __init__(
        self,
        config: SandboxConfig,
        source: GuestSource,
        gateway: Gateway,
        inputs: StagedInputs,
        audit_log: AuditLog,
    ) -> None:
        self._config = config
        self._source = source
        self._gateway = gateway
        self._inputs = inputs
        self._audit_log = audit_log

    def first_key(self) -> TemplateKey:
        return TemplateKey.of(self._config.backend, self._config.image, self._config.policy)

    def replacement_key(self, earlier: Template, isolation: Isolation | None) -> TemplateKey:
        """A replacement never has weaker isolation than the guest before it."""
        key = TemplateKey.of(earlier.backend.name, self._config.image, self._config.policy)
        if earlier.backend.isolation is None:
            return replace(key, min_isolation=isolation)
        return key

    async def start_fresh(self, key: TemplateKey) -> tuple[Template, Guest]:
        template = None

        async def attempt() -> tuple[Template, Guest]:
            nonlocal template
            template, guest = await self._source(key)
            guest.channel.on_stream = self._gateway.accept
            request = configure(guest, self._config, self._gateway, self._inputs.folder)
            await close_on_failure(guest, request)
            return template, guest

        await self._inputs.stage_pending()
        try:
            return await with_retries(attempt)
        except BootFailed as error:
            assert template is not None
            raise cannot_start(template.backend, error) from None

    async def copy_workspace(self, guest: Guest) -> None:
        if self._config.workspace is None:
            return
        # A program without a workspace does not pay for this import.
        from agent_sandbox._workspace.sending import copy_in

        try:
            await copy_in(guest, self._config.workspace, self._config, self._audit_log)
        except BaseException:
            await guest.close()
            raise

    async def restore(self, snapshot: Snapshot) -> Guest:
        """Its processes run from the moment that it is restored, so its set-up has no retry."""
        guest = await snapshot.restore(self._gateway.accept)
        try:
            await close_on_failure(guest, reconfigure(guest, self._config, self._gateway))
        except BootFailed as error:
            raise cannot_start(snapshot.template.backend, error) from None
        return guest
