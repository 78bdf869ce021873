"""The first request to a restored guest, which makes it one particular sandbox."""

import os
import time
from pathlib import Path

from agent_sandbox._backends.base import MAX_PROCESSES_WITH_ROOT
from agent_sandbox._cache.cache import writing_cache
from agent_sandbox._client.guest import Guest
from agent_sandbox._config.options import SandboxConfig
from agent_sandbox._gateway.gateway import Gateway
from agent_sandbox._policy import MIB, installs
from agent_sandbox._protocol.messages import Configure, Configured, GuestSettings, Reconfigure
from agent_sandbox._warnings import warn_once

_MAX_TRANSCRIPT_BYTES = 64 * MIB


async def configure(
    guest: Guest, config: SandboxConfig, gateway: Gateway, inputs: Path | None
) -> None:
    """For a guest in which no code has run."""
    policy = config.policy
    volume = None
    if inputs is not None:
        with writing_cache():
            volume = await guest.machine.attach_inputs(inputs)
    programs = None if policy.allow_programs is None else list(policy.allow_programs)
    max_processes = MAX_PROCESSES_WITH_ROOT if policy.allow_root else policy.max_processes
    request = Configure(
        settings=await _guest_settings(config, gateway),
        inputs=volume,
        allow_programs=programs,
        max_processes=guest.machine.guest_process_limit(max_processes),
        transcript_bytes=min(policy.memory_mb * MIB // 16, _MAX_TRANSCRIPT_BYTES),
        has_workspace=config.workspace is not None,
        uses_apt=bool(installs.entries_for("apt", policy.allow_install)),
    )
    _warn_of_gaps(await guest.ask(request))


async def reconfigure(guest: Guest, config: SandboxConfig, gateway: Gateway) -> None:
    """For a copy of a sandbox that has been in use, whose mounts and limits stay as they are."""
    request = Reconfigure(settings=await _guest_settings(config, gateway))
    _warn_of_gaps(await guest.ask(request))


async def _guest_settings(config: SandboxConfig, gateway: Gateway) -> GuestSettings:
    return GuestSettings(
        network=await gateway.guest_settings(),
        env=config.env | gateway.environment,
        time=time.time(),
        entropy=os.urandom(64).hex(),
    )


def _warn_of_gaps(reply: Configured) -> None:
    if reply.noexec_is_partial:
        warn_once(
            "allow_programs holds only in part on this gVisor: a program that the code writes "
            "cannot be started, but the dynamic loader can still map it. Use a runsc of 2025 "
            "or later, or Firecracker."
        )
