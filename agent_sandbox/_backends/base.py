"""What a backend must provide."""

import asyncio
import shutil
import socket
from abc import ABC, abstractmethod
from collections.abc import Awaitable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from agent_sandbox._bridge import first_of, in_background
from agent_sandbox._channel.frames import Note
from agent_sandbox._images.rootfs import RootFS
from agent_sandbox._policy import Isolation
from agent_sandbox._warden.client import Ward, warden

T = TypeVar("T")


class MachineFailed(Exception):
    """A machine did not do what it was asked. The message holds its own words."""


@dataclass(frozen=True)
class Resources:
    """What is fixed when a guest boots."""

    cpus: int
    memory_mb: int


class Machine(ABC):
    """One guest as the host sees it: a process, and a private folder that goes with it."""

    process: Ward
    needs_limits_held = False
    """True where nothing but `hold_limits` keeps the guest within its resources."""

    def __init__(self, resources: Resources) -> None:
        self.resources = resources
        self.folder = warden().new_folder()
        self._closing: asyncio.Task[None] | None = None
        self._cleanup = ExitStack()
        self._cleanup.callback(shutil.rmtree, self.folder, ignore_errors=True)

    @abstractmethod
    async def start(self, snapshot: Path | None) -> socket.socket:
        """Boot, or restore a snapshot, and return the connection to the guest program."""

    @abstractmethod
    async def attach_inputs(self, folder: Path) -> Note | None:
        """Show a staged folder at /inputs, or say which volume the guest should mount there."""

    @abstractmethod
    async def snapshot(self, into: Path) -> None:
        """Write the state of a guest whose channel is quiet. The guest does not run on."""

    async def hold_limits(self) -> None:  # noqa: B027
        """Called once the guest answers, and before any code of the user's runs."""

    async def close(self) -> None:
        self._closing = self._closing or in_background(self._close())
        await asyncio.shield(self._closing)

    async def last_words(self) -> str:
        """End the machine, and return the end of what it printed."""
        await self.close()
        log = self.process.exited.result().log if hasattr(self, "process") else ""
        return "".join(c for c in log[-1500:] if c.isprintable() or c == "\n").strip()

    async def while_alive(self, work: Awaitable[T]) -> T:
        task = asyncio.ensure_future(work)
        try:
            await first_of(task, self.process.exited)
            if not task.done():
                raise MachineFailed("it exited")
            return task.result()
        finally:
            task.cancel()

    async def _close(self) -> None:
        with self._cleanup:
            if hasattr(self, "process"):
                self.process.kill()
                await self.process.wait()


class Launcher(ABC):
    """A backend with its programs at hand and one image in the form that it needs."""

    fingerprint: object
    """All that must be the same, besides the image, for a snapshot to restore."""

    @abstractmethod
    def machine(self, resources: Resources) -> Machine: ...


class Backend(ABC):
    """Its methods block, and raise BackendUnavailableError with a reason and a remedy."""

    name: str
    title: str
    isolation: Isolation

    @abstractmethod
    def check_host(self) -> None:
        """Quickly rule out a host that cannot run it, fetching nothing."""

    @abstractmethod
    def provision(self) -> str:
        """Get its programs, and say which they are."""

    @abstractmethod
    def prepare(self, rootfs: RootFS) -> Launcher:
        """Do all that can be done without starting a guest."""
