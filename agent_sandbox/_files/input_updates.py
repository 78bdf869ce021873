"""Brings the /inputs of a running guest up to date. The guest keeps its state in every case."""

import errno
from pathlib import Path

from agent_sandbox._backends.base import MachineFailed, SwapsVolumes
from agent_sandbox._cache.cache import writing_cache
from agent_sandbox._client import transfers
from agent_sandbox._client.guest import Guest, GuestRefused
from agent_sandbox._config.inputs import is_executable
from agent_sandbox._errors import InvalidArgumentError, file_error
from agent_sandbox._files.input_copies import InputUpdate
from agent_sandbox._policy import MIB
from agent_sandbox._protocol.messages import (
    AddInputFile,
    AddInputFolder,
    ListVolumes,
    MountVolume,
    PublishInputs,
)

# These are shares of the guest's memory. Below the first, sending is quicker than packing a drive.
_SMALL_SHARE = 1 / 64
_MAX_SHARE = 1 / 4


class InputsDoNotFit(InvalidArgumentError):
    """The guest and its inputs are as they were."""


async def update_guest(guest: Guest, folder: Path, update: InputUpdate) -> None:
    """`folder` holds all the inputs, and `update` is how they differ from the guest's."""
    machine = guest.machine
    memory_bytes = machine.resources.memory_mb * MIB
    added_bytes = guest.added_input_bytes + update.size
    remedy = "Start a new sandbox with them, or raise the policy's memory_mb."
    if isinstance(machine, SwapsVolumes):
        is_small = machine.packs_volumes and added_bytes <= memory_bytes * _SMALL_SHARE
        if not is_small and await _swap_volume(guest, machine, folder):
            guest.added_input_bytes = 0
            return
        remedy = "Close the files that the code has open or mapped under /inputs, to make room."
    if added_bytes > memory_bytes * _MAX_SHARE:
        raise InputsDoNotFit(
            f"The new inputs were not added: they would take {added_bytes // MIB} MiB of the "
            f"sandbox's memory, which is more than a quarter of it. {remedy}"
        )
    await _send(guest, folder, update)
    guest.added_input_bytes = added_bytes


async def _swap_volume(guest: Guest, machine: SwapsVolumes, folder: Path) -> bool:
    """False if no slot is free. A guest that lies about its slots harms only itself."""
    slots = set(range(machine.volume_slots))
    try:
        free = slots.difference((await guest.ask(ListVolumes())).slots)
        if not free:
            return False
        async with guest.between_snapshots():
            await machine.detach_volumes(free)
            with writing_cache():
                volume = await machine.attach_volume(folder, min(free))
        in_use = await guest.ask(MountVolume(volume=volume))
        async with guest.between_snapshots():
            await machine.detach_volumes(slots.difference(in_use.slots))
    except (GuestRefused, MachineFailed) as error:
        raise file_error(errno.EIO, f"Cannot show the new inputs: {error}") from None
    return True


async def _send(guest: Guest, folder: Path, update: InputUpdate) -> None:
    for relative in update.to_send:
        path = folder / relative
        if path.is_dir():
            await transfers.perform(guest, AddInputFolder(path=relative.as_posix()))
            continue
        request = AddInputFile(path=relative.as_posix(), executable=is_executable(path))
        with path.open("rb") as file:
            await transfers.push(guest, request, file)
    unchanged = [relative.as_posix() for relative in update.to_keep]
    await transfers.perform(guest, PublishInputs(unchanged=unchanged, removed=update.to_remove))
