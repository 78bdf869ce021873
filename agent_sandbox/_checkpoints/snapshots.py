"""The state of a sandbox that is in use, on the host's disk: for forks, saves and suspension."""

import errno
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

from agent_sandbox._backends import features
from agent_sandbox._backends.base import MachineFailed
from agent_sandbox._bridge import in_background, in_thread
from agent_sandbox._cache.cache import disk_use, writing_cache
from agent_sandbox._cache.pins import Pin
from agent_sandbox._client.guest import ANSWER_SECONDS, DeadlineMissed, Guest, OnStream, deadline
from agent_sandbox._errors import SandboxError, file_error
from agent_sandbox._policy import MIB
from agent_sandbox._protocol.stream import ChannelBroken
from agent_sandbox._provision.tools import ToolFailed, disk_full_error, run_tool
from agent_sandbox._templates.template import SNAPSHOT_SECONDS, BootFailed, Template

_ROOM_BESIDES_MEMORY = 64 * MIB


class Snapshot:
    """A folder that goes when the last of those who share it has released it."""

    def __init__(self, template: Template, added_input_bytes: int = 0) -> None:
        self._hold = Pin(template.builds)
        self.folder = template.backend.new_folder()
        self.template = replace(template, snapshot=self.folder)
        self.added_input_bytes = added_input_bytes
        self._users = 1

    @classmethod
    async def of(cls, guest: Guest, template: Template) -> Self:
        """The guest must be at rest, and goes on afterwards. Never cancel this."""
        features.require(["snapshots"], template.backend.lacks, template.backend.title)
        snapshot = cls(template, guest.added_input_bytes)
        try:
            _check_room(snapshot.folder, template.resources.memory_mb)
            await _write(guest, snapshot.folder)
        except BaseException:
            snapshot.release()
            raise
        return snapshot

    async def restore(self, on_stream: OnStream) -> Guest:
        """Its processes are running, and may open streams as soon as it is connected."""
        try:
            guest = await self.template.restore(on_stream)
        except BootFailed:  # a VMM that was merely killed is no reason to give up its state
            guest = await self.template.restore(on_stream)
        guest.added_input_bytes = self.added_input_bytes
        return guest

    def shrink(self) -> int:
        """Give back the disk that empty pages take, and return what is left. Blocks."""
        for path in self.folder.iterdir():
            if path.is_file() and (status := path.stat()).st_nlink == 1:
                with suppress(ToolFailed, OSError):
                    path.chmod(status.st_mode | 0o200)
                    run_tool("fallocate", "--dig-holes", path)
                path.chmod(status.st_mode)
        return sum(disk_use(self.folder).values())

    def share(self) -> Self:
        self._users += 1
        return self

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            self._hold.release()
            in_background(in_thread(shutil.rmtree, self.folder, True))


class LatestSnapshot:
    """One sandbox's last snapshot, which serves again until a message passes on its channel."""

    def __init__(self) -> None:
        self.snapshot: Snapshot | None = None
        self._taken_at: tuple[Guest, int] | None = None

    async def bring_up_to_date(self, guest: Guest, template: Template) -> None:
        """The guest must be at rest, and stays paused if it was. Never cancel this."""
        if self._taken_at != (now := (guest, guest.messages)):
            self.forget()
            was_paused = guest.is_paused
            await guest.set_paused(False)
            try:
                self.snapshot, self._taken_at = await Snapshot.of(guest, template), now
            finally:
                await guest.set_paused(was_paused)

    def forget(self) -> None:
        if self.snapshot is not None:
            self.snapshot.release()
        self.snapshot = self._taken_at = None


def _check_room(folder: Path, memory_mb: int) -> None:
    """A guest may not survive a snapshot that fails, so the likely cause is ruled out first."""
    if shutil.disk_usage(folder).free < memory_mb * MIB + _ROOM_BESIDES_MEMORY:
        raise file_error(
            errno.ENOSPC,
            f"A snapshot may need {memory_mb} MiB, and the disk of {folder.parents[2]} has too "
            "little left. Free some space there. The sandbox is unharmed.",
        )


async def _write(guest: Guest, into: Path) -> None:
    failure: Exception | None = None
    try:
        async with deadline(ANSWER_SECONDS):
            await guest.channel.quiesce()
        async with deadline(SNAPSHOT_SECONDS):
            try:
                with writing_cache():
                    await guest.machine.snapshot(into)
            except (MachineFailed, SandboxError) as error:
                failure = error
        async with deadline(ANSWER_SECONDS):
            guest.channel.connect(await guest.machine.continue_after_snapshot())
    except (MachineFailed, ChannelBroken, DeadlineMissed, OSError) as error:
        raise await guest.lose(f"its snapshot failed ({_words(failure or error)})") from None
    if failure is not None:
        if guest.lost:
            raise await guest.lose("its snapshot failed")
        raise disk_full_error(str(failure)) or file_error(
            errno.EIO, f"Cannot snapshot the sandbox: {_words(failure)}."
        )


def _words(error: Exception) -> str:
    text = "".join(filter(str.isprintable, str(error)[-300:]))
    return text or "it stopped answering"
