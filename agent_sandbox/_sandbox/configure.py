"""Gives a restored guest the settings that make it one particular sandbox."""

from pathlib import Path

from agent_sandbox._cache.cache import writing_cache
from agent_sandbox._client.guest import Guest
from agent_sandbox._config.options import SandboxConfig
from agent_sandbox._gateway.gateway import Gateway
from agent_sandbox._protocol.messages import Configured, GuestSettings, Reconfigure
from agent_sandbox._templates.configuring import configure_request, guest_settings, is_applied
from agent_sandbox._warnings import warn_once


async def configure(
    guest: Guest, config: SandboxConfig, gateway: Gateway, inputs: Path | None
) -> None:
    """For a guest in which no code has run."""
    volume = None
    if inputs is not None:
        with writing_cache():
            volume = await guest.machine.attach_inputs(inputs)
    settings = await _guest_settings(config, gateway)
    has_workspace = config.workspace is not None
    request = configure_request(
        guest, config.policy, settings, inputs=volume, has_workspace=has_workspace
    )
    if not is_applied(guest, request):
        _warn_of_gaps(await guest.ask(request))


async def reconfigure(guest: Guest, config: SandboxConfig, gateway: Gateway) -> None:
    """For a copy of a sandbox that has been in use, whose mounts and limits stay as they are."""
    request = Reconfigure(settings=await _guest_settings(config, gateway))
    _warn_of_gaps(await guest.ask(request))


async def _guest_settings(config: SandboxConfig, gateway: Gateway) -> GuestSettings:
    return guest_settings(config.env | gateway.environment, await gateway.guest_settings())


def _warn_of_gaps(reply: Configured) -> None:
    if reply.noexec_is_partial:
        warn_once(
            "allow_programs holds only in part on this gVisor: a program that the code writes "
            "cannot be started, but the dynamic loader can still map it. Use a runsc of 2025 "
            "or later, or Firecracker."
        )
