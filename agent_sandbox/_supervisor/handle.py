"""The host process's handle on one supervised process."""

import asyncio
import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress

from agent_sandbox._bridge import first_of
from agent_sandbox._protocol.codec import decode_message, encode_message
from agent_sandbox._supervisor.messages import (
    MAX_PACKET_BYTES,
    Acknowledged,
    EnforceDiskLimit,
    EnforceKernelLimits,
    EnforceProcessLimits,
    Exit,
    MemoryPressure,
    ProcessEvent,
    ProcessRequest,
    ProcessStarted,
    SetFrozen,
    SignalProcess,
)


class SupervisedProcess:
    """A process that the supervisor runs. It and its descendants never outlive this process."""

    def __init__(self, own_socket: socket.socket) -> None:
        self._loop = asyncio.get_running_loop()
        self._socket = own_socket
        self._pid: int | None = None
        self._acknowledged: asyncio.Future[None] = self._loop.create_future()
        self.exited: asyncio.Future[Exit] = self._loop.create_future()
        self.on_memory_pressure: Callable[[], object] = lambda: None
        own_socket.setblocking(False)
        self._loop.add_reader(own_socket.fileno(), self._read)

    async def enforce(
        self, limits: EnforceKernelLimits | EnforceProcessLimits | EnforceDiskLimit
    ) -> bool:
        """Have the limits enforced from now on. Return False if the process has ended instead."""
        await self._request(limits)
        return not self.exited.done()

    async def send_signal(self, number: int) -> None:
        await self._request(SignalProcess(number=number))

    def set_frozen(self, frozen: bool) -> None:
        """Stop or continue the kernel whose limits are enforced."""
        self._send(SetFrozen(frozen=frozen))

    def unbacked_bytes(self) -> int:
        """The memory of the process itself that no file backs."""
        from agent_sandbox._supervisor import procfs

        return 0 if self._pid is None else procfs.unbacked_bytes(self._pid)

    def count_mappings(self) -> int | None:
        """None if this process may not look."""
        from agent_sandbox._supervisor import procfs

        return None if self._pid is None else procfs.count_mappings(self._pid)

    def kill(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    async def wait(self) -> Exit:
        return await asyncio.shield(self.exited)

    async def _request(self, request: ProcessRequest) -> None:
        """Only one request may be under way at a time."""
        self._acknowledged = self._loop.create_future()
        self._send(request)
        await first_of(self._acknowledged, self.exited)

    def _send(self, request: ProcessRequest) -> None:
        with suppress(OSError):
            self._socket.send(encode_message(request))

    def _read(self) -> None:
        try:
            packet = self._socket.recv(MAX_PACKET_BYTES)
        except (BlockingIOError, ConnectionResetError):
            return  # After a reset, what was sent before it is still there to read.
        if not packet:
            self._kill_without_supervisor()
            self._finish(Exit(log="its supervisor was killed"))
            return
        event = decode_message(packet, ProcessEvent)
        match event:
            case ProcessStarted():
                self._pid = event.pid
            case Acknowledged():
                self._acknowledged.set_result(None)
            case MemoryPressure():
                self.on_memory_pressure()
            case Exit():
                self._finish(event)

    def _kill_without_supervisor(self) -> None:
        """A paused guest would never see that its channel has closed."""
        # This module can be imported only on Linux.
        from agent_sandbox._supervisor import procfs

        if self._pid is not None:
            for pid in procfs.family(self._pid):
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)

    def _finish(self, outcome: Exit) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()
        self.exited.set_result(outcome)
