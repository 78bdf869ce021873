"""What a backend must provide: a machine that starts a guest and hands over one byte stream.

What only some can do is a further class to inherit from, such as `Snapshottable`.
"""

import asyncio
import shutil
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self, TypeVar

from agent_sandbox._backends.capabilities import Capabilities
from agent_sandbox._backends.layers import LayeredFile
from agent_sandbox._backends.outages import Outages
from agent_sandbox._bridge import first_of, in_background
from agent_sandbox._images.image import Image
from agent_sandbox._policy import Isolation, Policy
from agent_sandbox._protocol.byte_stream import ByteStream
from agent_sandbox._protocol.messages import Volume
from agent_sandbox._supervisor.client import Exit, new_private_folder

T = TypeVar("T")

MAX_PROCESSES_WITH_ROOT = 2048
_MAX_LOG_CHARACTERS = 1500


class MachineFailed(Exception):
    """A machine did not do what it was asked. The message quotes what it reported."""


@dataclass(frozen=True)
class Resources:
    """What is fixed when a guest boots.

    `max_processes` is 0 for a backend with snapshots, which sets it per clone.
    """

    cpus: int
    memory_mb: int
    disk_mb: int
    max_processes: int = 0
    has_root: bool = False

    @classmethod
    def of(cls, policy: Policy) -> Self:
        return cls(policy.cpus, policy.memory_mb, policy.disk_mb, has_root=policy.allow_root)

    @property
    def run_mb(self) -> int:
        """The size of /run, which holds long output and scripts, if the guest cannot mount it."""
        return min(self.memory_mb // 4, 128)


class GuestProcess(Protocol):
    """Whatever runs a guest: a process of ours, an engine's container, or another host."""

    exited: asyncio.Future[Exit]
    on_memory_pressure: Callable[[], object]

    def kill(self) -> None:
        """End the guest. `exited` is done once nothing of it is left."""


class Machine(ABC):
    """One guest as the host sees it: a process, and a private folder that goes with it."""

    process: GuestProcess
    isolation: Isolation | None = None
    """The isolation that it has once started. It is set only if the backend's is None."""
    outages: Outages | None = None
    """Set where the guest lives on while the connection to it is down."""

    def __init__(self, resources: Resources) -> None:
        self.resources = resources
        self.folder = new_private_folder()
        self._closing: asyncio.Task[None] | None = None
        self._cleanup = ExitStack()
        self._cleanup.callback(shutil.rmtree, self.folder, ignore_errors=True)

    async def place(self) -> None:  # noqa: B027
        """Find where the guest will run. Unlike `start`, this sets its own deadlines."""

    @abstractmethod
    async def start(self, snapshot: Path | None) -> ByteStream:
        """Boot, or restore a snapshot, and return the stream to the guest program."""

    @abstractmethod
    async def attach_inputs(self, folder: Path) -> Volume | None:
        """Show a staged folder at /inputs, or say which volume the guest should mount there.

        Where the guest program cannot mount, this is called again whenever inputs are added.
        """

    def guest_process_limit(self, max_processes: int) -> int | None:
        """The limit that the guest program must set. None if the machine enforces it itself."""
        return max_processes

    async def close(self) -> None:
        if self._closing is None:
            self._closing = in_background(self._close())
        await asyncio.shield(self._closing)

    async def close_and_read_log(self) -> str:
        """End the machine, and return the end of what it printed."""
        await self.close()
        if not hasattr(self, "process"):
            return ""
        log = self.process.exited.result().log[-_MAX_LOG_CHARACTERS:]
        return "".join(c for c in log if c.isprintable() or c == "\n").strip()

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


class Snapshottable(ABC):
    """A machine of a backend that has `Capability.SNAPSHOTS`."""

    @abstractmethod
    def disk_bytes(self) -> int:
        """How much of the host's disk the guest's own disk takes now."""

    @abstractmethod
    async def snapshot(self, into: Path) -> LayeredFile | None:
        """Write the state of a guest whose channel is quiet, its disk and inputs, for `start`.

        It may leave one file in layers, in a subfolder. `start` needs that file made whole.
        """

    @abstractmethod
    async def continue_after_snapshot(self) -> ByteStream:
        """Let the guest run again, even if the snapshot failed, and return its stream."""


class SwapsVolumes(ABC):
    """A machine whose running guest can be given other inputs, at no cost in its memory."""

    volume_slots: int
    """How many volumes it can have. The guest keeps an earlier one while a file in it is open."""
    packs_volumes: bool
    """Whether a volume takes time in proportion to its bytes."""

    @abstractmethod
    async def attach_volume(self, folder: Path, slot: int) -> Volume:
        """Put what a staged folder holds now into an empty slot. Snapshots must include it."""

    @abstractmethod
    async def detach_volumes(self, slots: Collection[int]) -> None:
        """Empty these slots, some of which may be empty already."""


class Pausable(ABC):
    """A machine of a backend that has `Capability.PAUSE`."""

    @abstractmethod
    async def pause(self) -> None: ...

    @abstractmethod
    async def resume(self) -> None: ...


class Freezable(ABC):
    """A machine that burns CPU while it is idle, unless it is frozen."""

    @abstractmethod
    def set_frozen(self, frozen: bool) -> None:
        """Does not wait. What a frozen guest is sent waits for it, and its clocks run on."""


class HasBalloon(ABC):
    """A machine that keeps the memory which its guest has freed, until a balloon takes it."""

    @abstractmethod
    def private_mb(self) -> int:
        """How much of the host's memory it has for itself."""

    @abstractmethod
    def can_inflate(self) -> bool:
        """Whether the balloon may be used now. This may block."""

    @abstractmethod
    async def set_balloon(self, size_mb: int) -> None:
        """Ask the guest's kernel to hand over that much in all. Does not wait for it."""


class SupervisedLimits(ABC):
    """A machine whose limits no kernel enforces in full, so that the supervisor must."""

    @abstractmethod
    async def enforce_limits(self) -> None:
        """Called once the guest answers, and before any code of the user's runs."""


class Launcher(ABC):
    """A backend with its programs at hand, and one image in the form that it needs."""

    fingerprint: object = None
    """All that must be the same for a snapshot to restore, the image included."""
    preload: tuple[str, ...] | None
    """What a new guest is to import. None where guests arrive with that done."""
    root: Path | None = None
    """The folder of the image's files, where those are on this host."""

    @abstractmethod
    def machine(self, resources: Resources) -> Machine: ...


class Backend(ABC):
    """Its methods block, and raise BackendUnavailableError with a reason and a remedy."""

    name: str
    title: str
    isolation: Isolation | None
    """None where it depends on what is found at the start, and each machine says what it has."""
    capabilities: Capabilities
    variables: tuple[str, ...] = ()
    """The environment variables that configure it."""

    @abstractmethod
    def check_host(self) -> None:
        """Quickly rule out a host that cannot run it, fetching nothing."""

    def capabilities_here(self) -> Capabilities:
        """`capabilities`, less the limits that it could not enforce on this host."""
        return self.capabilities

    @abstractmethod
    def provision(self) -> str:
        """Get its programs, and say which they are."""

    @abstractmethod
    def prepare(self, image: Image, min_isolation: Isolation | None = None) -> Launcher:
        """Do all that can be done without starting a guest.

        `min_isolation` is for a backend that has a choice of hosts. The caller checks what it gets.
        """


class SnapshotBackend(Backend):
    """A backend that has `Capability.SNAPSHOTS`."""

    @abstractmethod
    def snapshot_conditions(self) -> dict[str, str]:
        """What a snapshot depends on besides its root, each under a name for a message."""

    @abstractmethod
    def reopen(self, root: Path) -> Launcher:
        """A launcher for the snapshots that were taken on a copy of that root."""
