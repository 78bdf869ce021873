"""Finds a node that can start the guest."""

import asyncio
import socket
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from agent_sandbox._backends.base import Launcher, Machine, Resources
from agent_sandbox._bridge import in_thread
from agent_sandbox._errors import BackendUnavailableError
from agent_sandbox._images.image import Image
from agent_sandbox._policy import Isolation
from agent_sandbox._protocol.byte_stream import ByteStream, SocketStream
from agent_sandbox._protocol.messages import Volume
from agent_sandbox._ray import cluster, uploads
from agent_sandbox._ray.actor import Actor
from agent_sandbox._ray.node import release
from agent_sandbox._warnings import warn_once


@dataclass
class RayLauncher(Launcher):
    image: Image
    upload: Path | None
    min_isolation: Isolation | None
    preload = None

    def machine(self, resources: Resources) -> Machine:
        return RayMachine(self, resources)


class RayMachine(Machine):
    process: Actor

    def __init__(self, launcher: RayLauncher, resources: Resources) -> None:
        super().__init__(resources)
        self._launcher = launcher

    async def place(self) -> None:
        refusals: dict[str, str] = {}
        while True:
            await in_thread(cluster.require_a_node, self.resources, refusals)
            self.process = Actor(self.resources, avoiding=refusals)
            node, node_release = await self._wait_for_node()
            try:
                if node_release != release():
                    raise BackendUnavailableError(
                        "it has another release of agent-microvm. Install the same everywhere."
                    )
                self.isolation = await self._start_guest()
                return
            except BackendUnavailableError as error:
                refusals[node] = str(error)
            self.process.kill()
            await asyncio.shield(self.process.exited)

    async def start(self, snapshot: Path | None) -> ByteStream:
        ours, theirs = socket.socketpair()
        self.process.relay(theirs)
        return SocketStream(self._cleanup.enter_context(ours))

    async def attach_inputs(self, folder: Path) -> Volume | None:
        archive = self.folder / "inputs.tar"
        await in_thread(uploads.pack, {"inputs": folder}, archive)
        await self.process.send_file(archive)
        archive.unlink()
        volume: Volume | None = await self.process.call("attach_inputs")
        return volume

    async def _wait_for_node(self) -> tuple[str, str]:
        """Return the id of the node that the actor landed on, and its release of this library."""
        seconds = cluster.wait_seconds()
        try:
            async with asyncio.timeout(seconds):
                hello: tuple[str, str] = await self.process.call("hello")
        except TimeoutError:
            raise cluster.no_capacity_error(self.resources, seconds) from None
        self.process.is_placed = True
        return hello

    async def _start_guest(self) -> Isolation:
        upload = self._launcher.upload
        if upload and not await self.process.call("has_upload", upload.name):
            await self.process.send_file(upload / "upload.tar")
        key = upload.name if upload else None
        # Our paths are replaced, since their class may not exist on the node's system.
        description = uploads.with_files_from(PurePosixPath("/"), self._launcher.image)
        isolation: Isolation = await self.process.call(
            "start", description, key, self.resources, self._launcher.min_isolation
        )
        for message in await self.process.call("past_warnings"):
            warn_once(f"On a Ray node: {message}")
        return isolation
