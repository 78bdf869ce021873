"""The `Configure` request, which a warm guest gets ahead of need with the default settings."""

import os
import time

from agent_sandbox._backends.base import MAX_PROCESSES_WITH_ROOT
from agent_sandbox._client.guest import Guest
from agent_sandbox._policy import MIB, Policy, installs
from agent_sandbox._protocol.messages import Configure, GuestSettings, NetworkSettings, Volume
from agent_sandbox._templates.template import Template

_MAX_TRANSCRIPT_BYTES = 64 * MIB


def guest_settings(env: dict[str, str], network: NetworkSettings | None) -> GuestSettings:
    return GuestSettings(network=network, env=env, time=time.time(), entropy=os.urandom(64).hex())


def configure_request(
    guest: Guest,
    policy: Policy,
    settings: GuestSettings,
    *,
    inputs: Volume | None = None,
    has_workspace: bool = False,
) -> Configure:
    programs = None if policy.allow_programs is None else list(policy.allow_programs)
    max_processes = MAX_PROCESSES_WITH_ROOT if policy.allow_root else policy.max_processes
    return Configure(
        settings=settings,
        inputs=inputs,
        allow_programs=programs,
        max_processes=guest.machine.guest_process_limit(max_processes),
        transcript_bytes=min(policy.memory_mb * MIB // 16, _MAX_TRANSCRIPT_BYTES),
        has_workspace=has_workspace,
        uses_apt=bool(installs.entries_for("apt", policy.allow_install)),
    )


async def configure_ahead(template: Template, guest: Guest) -> None:
    """Apply the defaults to a restored guest. A later `Configure` can still change each of them."""
    policy = Policy(memory_mb=template.resources.memory_mb, allow_root=template.resources.has_root)
    request = configure_request(guest, policy, guest_settings({}, None))
    await guest.ask(request.replace(is_ahead=True))
    # A microVM has a clock of its own, which must be set when its sandbox starts.
    if template.backend.isolation != "microvm":
        guest.configured_with = request


def is_applied(guest: Guest, request: Configure) -> bool:
    """Whether the guest already has all that this would set."""
    earlier = guest.configured_with
    if earlier is None:
        return False
    settings = request.settings.replace(
        time=earlier.settings.time, entropy=earlier.settings.entropy
    )
    return request.replace(settings=settings) == earlier
