"""The first message to a restored guest, which makes it one particular sandbox."""

import os
import time
from pathlib import Path

from agent_sandbox._cache.cache import writing_cache
from agent_sandbox._client.calls import Call
from agent_sandbox._client.guest import ANSWER_SECONDS, Guest
from agent_sandbox._config.arguments import SandboxConfig
from agent_sandbox._gateway.gateway import Gateway
from agent_sandbox._policy import MIB, Policy, effective_disk_mb
from agent_sandbox._protocol.frames import Note
from agent_sandbox._templates.selection import warn_once

_MAX_TRANSCRIPT_BYTES = 64 * MIB
_REHEARSED_CALLS = 2


async def claim(
    guest: Guest, settings: SandboxConfig, gateway: Gateway, inputs: Path | None
) -> None:
    """For a guest in which no code has run."""
    policy = settings.policy
    volume = None
    if inputs is not None:
        with writing_cache():
            volume = await guest.machine.attach_inputs(inputs)
    reply = await guest.ask(
        "claim",
        volume=volume,
        allow_programs=policy.allow_programs,
        disk_mb=effective_disk_mb(policy),
        max_processes=None if guest.machine.counts_processes else policy.max_processes,
        transcript_bytes=min(policy.memory_mb * MIB // 16, _MAX_TRANSCRIPT_BYTES),
        **await _surroundings(settings, gateway),
    )
    _announce_gaps(reply)


async def rehearse(guest: Guest) -> None:
    """A restored guest faults in each page at its first use, which a spare can get over with."""
    try:
        await guest.ask("rehearse")
        for _ in range(_REHEARSED_CALLS):
            await Call(Policy(), ANSWER_SECONDS, None).run(
                guest, "run_code", None, language="python", code="1"
            )
    except BaseException:
        await guest.close()
        raise


async def wake(guest: Guest, settings: SandboxConfig, gateway: Gateway) -> None:
    """For a copy of a sandbox that has been in use, whose mounts and limits stay as they are."""
    _announce_gaps(await guest.ask("wake", **await _surroundings(settings, gateway)))


def _announce_gaps(reply: Note) -> None:
    if reply.get("noexec_is_partial"):
        warn_once(
            "allow_programs holds only in part on this gVisor: a program that the code writes "
            "cannot be started, but the dynamic loader can still map it. Use a runsc of 2025 "
            "or later, or Firecracker."
        )


async def _surroundings(settings: SandboxConfig, gateway: Gateway) -> Note:
    return {
        "network": await gateway.guest_settings(),
        "env": settings.env | gateway.environment,
        "time": time.time(),
        "entropy": os.urandom(64).hex(),
    }
