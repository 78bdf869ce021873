"""The actor that runs one guest on a node. It relays the channel's bytes without parsing them."""

import asyncio
import os
import socket
from contextlib import suppress
from functools import cache
from pathlib import Path

from agent_sandbox._backends.base import Machine, MachineFailed, Resources
from agent_sandbox._bridge import arun, in_thread, schedule
from agent_sandbox._cache.cache import cached, digest, existing, writing_cache
from agent_sandbox._cache.pruning import building
from agent_sandbox._client.deadlines import ANSWER_SECONDS, deadline
from agent_sandbox._client.guest import Guest
from agent_sandbox._errors import SandboxError
from agent_sandbox._images.image import Image
from agent_sandbox._images.runtime import fingerprint, program_files
from agent_sandbox._policy import Isolation, Policy
from agent_sandbox._protocol.byte_stream import SocketStream
from agent_sandbox._protocol.messages import Volume
from agent_sandbox._ray import uploads
from agent_sandbox._supervisor.client import supervisor
from agent_sandbox._supervisor.messages import Exit, MemoryPressure
from agent_sandbox._templates import selection
from agent_sandbox._templates.failures import START_FAILURES, explain_start_failure
from agent_sandbox._warnings import past_warnings

# Below 100 KiB, Ray puts a value in the message itself and not in its object store.
CHUNK_BYTES = 96 * 1024
# When a caller dies, Ray lets the calls that are under way finish before it ends the actor.
_POLL_SECONDS = 2
Event = Exit | MemoryPressure


@cache
def release() -> str:
    """Identify the code that caller and node must share: the guest program, and this package."""
    own = {path.name: path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))}
    return digest(fingerprint(own | program_files("", "")))


class Node:
    """Ray runs these methods on its own event loop, while the guest belongs to the core loop.

    A method returns a SandboxError or a MachineFailed, because Ray would wrap one that it raised.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._guest: Guest | None = None
        self._reading: asyncio.Task[bytes] | None = None
        self._lease: asyncio.TimerHandle | None = None

    async def hello(self) -> tuple[str, str]:
        import ray

        return ray.get_runtime_context().get_node_id(), release()

    async def has_upload(self, upload: str) -> bool | SandboxError:
        try:
            return existing("layers", digest("unpacked", upload)) is not None
        except SandboxError as error:
            return error

    async def receive(self, piece: bytes) -> SandboxError | None:
        """Add to the archive that `start` or `attach_inputs` then unpacks."""
        try:
            with writing_cache():
                path = await arun(_incoming_archive())
                with path.open("ab") as archive:
                    archive.write(piece)
        except SandboxError as error:
            return error
        return None

    async def start(
        self, image: Image, upload: str | None, size: Resources, min_isolation: Isolation | None
    ) -> Isolation | SandboxError:
        policy = Policy(
            cpus=size.cpus,
            memory_mb=size.memory_mb,
            disk_mb=size.disk_mb,
            allow_root=size.has_root,
            min_isolation=min_isolation,
        )
        try:
            self._guest, isolation = await arun(self._start(image, upload, policy))
        except SandboxError as error:
            return error
        stream = self._guest.byte_stream
        assert isinstance(stream, SocketStream) and isinstance(stream.socket, socket.socket)
        self._connection = stream.socket.dup()
        self._connection.setblocking(False)
        return isolation

    async def past_warnings(self) -> list[str]:
        """The caller logs these, such as a fallback to gVisor, since nobody reads a node's log."""
        return past_warnings()

    async def attach_inputs(self) -> Volume | Exception | None:
        try:
            return await arun(_attach_inputs(self._machine))
        except (SandboxError, MachineFailed) as error:
            return error

    async def write(self, data: bytes) -> None:
        with suppress(OSError):  # `read` reports the end of the connection.
            await self._loop.sock_sendall(self._connection, data)

    async def read(self) -> bytes | None:
        """Return None if the guest has sent nothing for a while, and no bytes at the end."""
        if self._reading is None:
            self._reading = asyncio.create_task(self._loop.sock_recv(self._connection, CHUNK_BYTES))
        reading = self._reading
        await asyncio.wait([reading], timeout=_POLL_SECONDS)
        if not reading.done():
            return None
        self._reading = None
        return b"" if reading.exception() else reading.result()

    async def next_event(self, lease: float) -> Event | None:
        """Return None if nothing happens soon. The caller must ask again within `lease` seconds.

        Ray ends the actor of a caller that dies, but not while a child that it forked lives on.
        """
        if self._lease is not None:
            self._lease.cancel()
        self._lease = self._loop.call_later(lease, schedule, self._on_lease_expired)
        try:
            return await asyncio.wait_for(self._events.get(), _POLL_SECONDS)
        except TimeoutError:
            return None

    async def _on_lease_expired(self) -> None:
        await self._machine.close()
        os._exit(0)

    async def close(self) -> Exit:
        if self._guest is None:
            return Exit()
        await arun(self._guest.close())
        return self._machine.process.exited.result()

    @property
    def _machine(self) -> Machine:
        assert self._guest is not None
        return self._guest.machine

    async def _start(
        self, image: Image, upload: str | None, policy: Policy
    ) -> tuple[Guest, Isolation]:
        if upload is not None:
            folder = await in_thread(_unpacked, upload, await _incoming_archive())
            image = uploads.with_files_from(folder, image)
        template, guest = await selection.restore(selection.TemplateKey.on_node(image, policy))
        try:
            # The caller's hello then finds a guest that waits for one, as after a restore.
            async with deadline(ANSWER_SECONDS):
                await guest.channel.quiesce()
        except START_FAILURES as error:
            raise await explain_start_failure(
                error, guest.machine, "a guest did not start"
            ) from None
        process = guest.machine.process
        process.on_memory_pressure = lambda: self._queue_event(MemoryPressure())
        process.exited.add_done_callback(lambda exited: self._queue_event(exited.result()))
        return guest, template.isolation_of(guest)

    def _queue_event(self, event: Event) -> None:
        self._loop.call_soon_threadsafe(self._events.put_nowait, event)


async def _incoming_archive() -> Path:
    return supervisor().folder / "incoming.tar"


def _unpacked(upload: str, archive: Path) -> Path:
    with building():
        key = digest("unpacked", upload)
        entry = cached("layers", key, lambda entry: uploads.unpack(archive, entry))
    archive.unlink(missing_ok=True)  # It is still there if another actor was quicker.
    return entry


async def _attach_inputs(machine: Machine) -> Volume | None:
    with writing_cache():
        await in_thread(uploads.unpack, await _incoming_archive(), machine.folder / "staged")
        return await machine.attach_inputs(machine.folder / "staged/inputs")
