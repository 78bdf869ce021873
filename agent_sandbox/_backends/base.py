"""What a backend must provide."""

import asyncio
import shutil
import socket
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

from agent_sandbox._backends.features import Feature
from agent_sandbox._bridge import first_of, in_background
from agent_sandbox._images.image import Image
from agent_sandbox._policy import Isolation
from agent_sandbox._protocol.frames import Note
from agent_sandbox._supervisor.client import Exit, supervisor

T = TypeVar("T")


class MachineFailed(Exception):
    """A machine did not do what it was asked. The message holds its own words."""


@dataclass(frozen=True)
class Resources:
    """What is fixed when a guest boots.

    The last two are 0 for a backend with snapshots, whose clones are each told their own.
    """

    cpus: int
    memory_mb: int
    disk_mb: int = 0
    max_processes: int = 0

    @property
    def run_mb(self) -> int:
        """For /run, where the guest program keeps long output and scripts, if it cannot mount."""
        return min(self.memory_mb // 4, 128)


class Runner(Protocol):
    """Whatever runs a guest: a process of ours, an engine's container, or another host."""

    exited: asyncio.Future[Exit]
    on_memory_pressure: Callable[[], object]

    def kill(self) -> None:
        """End the guest. `exited` is done once nothing of it is left."""


class Machine(ABC):
    """One guest as the host sees it: a process, and a private folder that goes with it."""

    process: Runner
    isolation: Isolation | None = None
    """What it really has, once started, where its backend cannot say."""
    needs_limits_held = False
    """True where nothing but `hold_limits` keeps the guest within its resources."""
    is_dear_when_idle = False
    """True where a guest takes processor time with nothing to run, unless it is frozen."""
    counts_processes = False
    """True where `max_processes` is held from outside, and the guest must not try to."""

    def __init__(self, resources: Resources, folder: Path) -> None:
        self.resources, self.folder = resources, folder
        self._closing: asyncio.Task[None] | None = None
        self._cleanup = ExitStack()
        self._cleanup.callback(shutil.rmtree, self.folder, ignore_errors=True)

    async def place(self) -> None:  # noqa: B027
        """Whatever comes before `start` and sets its own deadlines, such as a build elsewhere."""

    @abstractmethod
    async def start(self, snapshot: Path | None) -> socket.socket:
        """Boot, or restore a snapshot, and return the connection to the guest program."""

    @abstractmethod
    async def attach_inputs(self, folder: Path) -> Note | None:
        """Show a staged folder at /inputs, or say which volume the guest should mount there.

        Where the guest program cannot mount, this is called again whenever inputs are added.
        """

    async def snapshot(self, into: Path) -> None:
        """Write the state of a guest whose channel is quiet, and its inputs, for `start`."""
        raise NotImplementedError("its backend lacks snapshots")

    async def continue_after_snapshot(self) -> socket.socket:
        """After `snapshot`, even one that failed, let the guest run and return its connection."""
        raise NotImplementedError("its backend lacks snapshots")

    async def pause(self) -> None:
        raise NotImplementedError("its backend lacks pause")

    async def resume(self) -> None:
        raise NotImplementedError("its backend lacks pause")

    def set_frozen(self, frozen: bool) -> None:
        """Does not wait. What a frozen guest is sent waits for it, and its clocks run on."""
        raise NotImplementedError("it is not dear when idle")

    async def hold_limits(self) -> None:  # noqa: B027
        """Called once the guest answers, and before any code of the user's runs."""

    async def close(self) -> None:
        self._closing = self._closing or in_background(self._close())
        await asyncio.shield(self._closing)

    async def close_and_read_log(self) -> str:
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
                await asyncio.shield(self.process.exited)


class Launcher(ABC):
    """A backend with its programs at hand and one image in the form that it needs."""

    fingerprint: object = None
    """All that must be the same for a snapshot to restore, the image included."""
    preload: tuple[str, ...] | None
    """What a new guest is to import. None where guests arrive with that done."""
    root: Path
    """Where there are snapshots, the folder of the image's files that they refer to."""

    @abstractmethod
    def machine(self, resources: Resources) -> Machine: ...


class Backend(ABC):
    """Its methods block, and raise BackendUnavailableError with a reason and a remedy."""

    name: str
    title: str
    isolation: Isolation | None
    """None where it depends on what is found at the start, and each machine says what it has."""
    lacks: Mapping[Feature, str] = {}
    """What it can never do, each with the reason. `features.require` makes that a refusal."""
    variables: tuple[str, ...] = ()
    """The environment variables that configure it."""

    @abstractmethod
    def check_host(self) -> None:
        """Quickly rule out a host that cannot run it, fetching nothing."""

    def lacks_here(self) -> Mapping[Feature, str]:
        """`lacks`, and the limits that it could not hold on this host."""
        return self.lacks

    @abstractmethod
    def provision(self) -> str:
        """Get its programs, and say which they are."""

    @abstractmethod
    def prepare(self, image: Image, least: Isolation | None = None) -> Launcher:
        """Do all that can be done without starting a guest.

        `least` is for a backend that has a choice of places. The caller checks what it gets.
        """

    def snapshot_conditions(self) -> dict[str, str]:
        """What a snapshot depends on besides its root, each under a name for a message."""
        raise NotImplementedError("it lacks snapshots")

    def reopen(self, root: Path) -> Launcher:
        """A launcher for the snapshots that were taken on a copy of that root."""
        raise NotImplementedError("it lacks snapshots")

    def new_folder(self) -> Path:
        """A private folder that goes when this process does, if not before. Does not block."""
        return supervisor().new_folder()
