"""The state of a sandbox that is in use, on the host's disk: as its backend wrote it."""

import asyncio
import errno
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Self

from agent_sandbox._backends.base import Machine, MachineFailed, Snapshottable
from agent_sandbox._backends.capabilities import Capability
from agent_sandbox._backends.layers import LayeredFile
from agent_sandbox._bridge import in_background, in_thread, run_to_completion
from agent_sandbox._cache.cache import disk_use, writing_cache
from agent_sandbox._cache.pins import Pin
from agent_sandbox._client.deadlines import (
    ANSWER_SECONDS,
    SNAPSHOT_SECONDS,
    DeadlineMissed,
    deadline,
)
from agent_sandbox._client.guest import Guest, OnStream
from agent_sandbox._errors import SandboxError, file_error
from agent_sandbox._policy import MIB
from agent_sandbox._protocol.stream import ChannelBroken
from agent_sandbox._provision.tools import disk_full_error
from agent_sandbox._supervisor.client import new_private_folder
from agent_sandbox._templates.template import Template

_BYTES_BESIDES_MEMORY = 64 * MIB


class Snapshot:
    """A folder that is removed when the last of those who share it has released it."""

    def __init__(self, template: Template, added_input_bytes: int = 0) -> None:
        self._pin = Pin(template.builds)
        self.folder = new_private_folder()
        self.template = replace(template, snapshot=self.folder)
        self.added_input_bytes = added_input_bytes
        self.layered: LayeredFile | None = None
        """A file that the folder lacks until `complete` is called."""
        self._folders = [self.folder]
        self._completing = asyncio.Lock()
        self._references = 1

    @classmethod
    async def of(cls, guest: Guest, template: Template) -> Self:
        """Call this within `guest.exclusive()`, and never cancel it. The guest goes on after."""
        template.backend.capabilities.require([Capability.SNAPSHOTS], template.backend.title)
        snapshot = cls(template, guest.added_input_bytes)
        try:
            _check_free_space(snapshot.folder, _largest_snapshot_of(guest.machine))
            if layered := await _write(guest, snapshot.folder):
                snapshot._folders.append(new_private_folder())
                snapshot.layered = layered.moved_to(snapshot._folders[-1])
        except BaseException:
            snapshot.release()
            raise
        return snapshot

    async def complete(self) -> None:
        """Put every file into the folder. A checkpoint does without, and reads the layers."""
        async with self._completing:
            if self.layered is not None and not (self.folder / self.layered.name).exists():
                _check_free_space(self.folder, self.layered.used_bytes)
                with writing_cache():
                    await run_to_completion(in_thread(self.layered.write_into, self.folder))

    def disk_bytes(self) -> int:
        """Blocks."""
        return sum(size for folder in self._folders for size in disk_use(folder).values())

    async def restore(self, on_stream: OnStream) -> Guest:
        """Its processes are running, and may open streams as soon as it is connected."""
        await self.complete()
        guest = await self.template.restore(on_stream)
        guest.added_input_bytes = self.added_input_bytes
        return guest

    async def open(self) -> Self:
        """The caller releases it."""
        return self.share()

    def share(self) -> Self:
        self._references += 1
        return self

    def release(self) -> None:
        self._references -= 1
        if not self._references:
            self._pin.release()
            for folder in self._folders:
                in_background(in_thread(shutil.rmtree, folder, True))


class LatestSnapshot:
    """One sandbox's last snapshot, which is reused until a message passes on its channel."""

    def __init__(self) -> None:
        self.snapshot: Snapshot | None = None
        self._taken_at: tuple[Guest, int] | None = None

    async def update(self, guest: Guest, template: Template) -> Snapshot:
        """Call this within `guest.exclusive()`. A guest that was paused stays so."""
        if self.snapshot is not None and self._taken_at == (guest, guest.message_count):
            return self.snapshot
        self.discard()
        return await run_to_completion(self._take(guest, template))

    def discard(self) -> None:
        if self.snapshot is not None:
            self.snapshot.release()
        self.snapshot = None
        self._taken_at = None

    async def _take(self, guest: Guest, template: Template) -> Snapshot:
        message_count = guest.message_count
        was_paused = guest.is_paused
        await guest.set_paused(False)
        try:
            self.snapshot = await Snapshot.of(guest, template)
            self._taken_at = (guest, message_count)
            return self.snapshot
        finally:
            await guest.set_paused(was_paused)


def _largest_snapshot_of(machine: Machine) -> int:
    assert isinstance(machine, Snapshottable)
    return machine.resources.memory_mb * MIB + machine.disk_bytes()


def _check_free_space(folder: Path, needed: int) -> None:
    """A guest may not survive a snapshot that fails, so the likely cause is ruled out first."""
    if shutil.disk_usage(folder).free < needed + _BYTES_BESIDES_MEMORY:
        raise file_error(
            errno.ENOSPC,
            f"A snapshot may need {needed // MIB} MiB, and the disk of {folder.parents[2]} has too "
            "little left. Free some space there. The sandbox is unharmed.",
        )


async def _write(guest: Guest, into: Path) -> LayeredFile | None:
    machine = guest.machine
    assert isinstance(machine, Snapshottable)
    layered = None
    failure: Exception | None = None
    try:
        async with deadline(ANSWER_SECONDS):
            await guest.channel.quiesce()
        async with deadline(SNAPSHOT_SECONDS):
            try:
                with writing_cache():
                    layered = await machine.snapshot(into)
            except (MachineFailed, SandboxError) as error:
                failure = error
        async with deadline(ANSWER_SECONDS):
            guest.connect(await machine.continue_after_snapshot())
    except (MachineFailed, ChannelBroken, DeadlineMissed, OSError) as error:
        raise await guest.lose(f"its snapshot failed ({_describe(failure or error)})") from None
    if failure is None:
        return layered
    if guest.lost:
        raise await guest.lose("its snapshot failed")
    if isinstance(failure, OSError) and failure.errno in (errno.EMFILE, errno.ENFILE):
        raise failure
    if disk_full := disk_full_error(str(failure)):
        raise disk_full
    raise file_error(errno.EIO, f"Cannot snapshot the sandbox: {_describe(failure)}.")


def _describe(error: Exception) -> str:
    text = "".join(filter(str.isprintable, str(error)[-300:]))
    return text or "it stopped answering"
