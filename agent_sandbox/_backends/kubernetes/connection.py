"""Keeps an exec stream open to a pod's link, and opens another whenever one drops."""

import asyncio
import random
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

import aiohttp

from agent_sandbox._backends.kubernetes import pod_status
from agent_sandbox._backends.kubernetes.api import ApiError
from agent_sandbox._backends.kubernetes.images import ATTACH
from agent_sandbox._backends.kubernetes.link_stream import GuestEnded, LinkStream
from agent_sandbox._backends.kubernetes.pod_spec import LINK
from agent_sandbox._backends.kubernetes.pods import Pod
from agent_sandbox._backends.outages import Outages
from agent_sandbox._bridge import first_of, in_background
from agent_sandbox._protocol.codec import ProtocolError
from agent_sandbox._protocol.frames import MAX_PAYLOAD
from agent_sandbox._supervisor.client import Exit

T = TypeVar("T")

HEARTBEAT_SECONDS = 3.0
# A connection can die without a sign, as when a load balancer forgets it.
_SILENT_SECONDS = 30.0
_MIN_RETRY_SECONDS = 0.1
_MAX_RETRY_SECONDS = 2.0
_STATUS_SECONDS = 10.0
_STDIN = b"\0"
_STDOUT = b"\1"
_STATUS = b"\3"
_MAX_STATUS_BYTES = 500


class Connection:
    def __init__(self, pod: Pod, stream: LinkStream, outages: Outages) -> None:
        self.is_out_of_reach = False
        self.last_failure = "it did not answer"
        self._pod = pod
        self._stream = stream
        self._outages = outages
        self._has_heard = False
        self._is_stale = asyncio.Event()

    async def run(self) -> Exit:
        """Return once the guest is lost."""
        return await _race(self._stay_connected(), self._keep_time())

    async def _keep_time(self) -> Exit:
        """Silence is counted in heartbeats, so that a stall of this host is not taken for it."""
        lease_seconds = self._pod.settings.lease_seconds
        silent_seconds = 0.0
        await asyncio.wait([self._stream.ready])
        while silent_seconds < lease_seconds:
            self._has_heard = False
            self._stream.send_heartbeat()
            await asyncio.sleep(HEARTBEAT_SECONDS)
            if self._has_heard:
                silent_seconds = 0.0
                continue
            silent_seconds += HEARTBEAT_SECONDS
            self._outages.record(HEARTBEAT_SECONDS)
            if silent_seconds % _SILENT_SECONDS == 0:
                self._is_stale.set()
        self.is_out_of_reach = True
        return Exit(
            reason=f"its pod was out of reach for {lease_seconds:g} s ({self.last_failure})"
        )

    async def _stay_connected(self) -> Exit:
        pause = _MIN_RETRY_SECONDS
        is_first = True
        while True:
            try:
                if not is_first and (ended := pod_status.ending(await self._pod.read())):
                    return ended
                await self._use_one_exec()
            except ApiError as error:
                # A server that has just restarted may refuse what it will soon allow.
                self.last_failure = str(error)
            except ProtocolError as error:
                return Exit(reason=f"it broke the protocol with {error}")
            except GuestEnded:
                return await self._why_guest_ended()
            is_first = False
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _MAX_RETRY_SECONDS)

    async def _use_one_exec(self) -> None:
        pod = self._pod
        socket = await pod.api.open_exec(pod.settings.namespace, pod.name, LINK, [ATTACH])
        self._is_stale.clear()
        self._stream.start_connection()
        try:
            await _race(self._read(socket), self._write(socket), self._is_stale.wait())
        finally:
            in_background(_close(socket))

    async def _read(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        with suppress(aiohttp.ClientError, OSError):
            async for message in socket:
                if message.type is not aiohttp.WSMsgType.BINARY:
                    return
                self._take(channel=message.data[:1], data=message.data[1:])
                # Buffered messages arrive without a wait, and other sandboxes need their turn.
                await asyncio.sleep(0)

    def _take(self, channel: bytes, data: bytes) -> None:
        if channel == _STDOUT and data:
            self._has_heard = True
            self._stream.feed(data)
        elif channel == _STATUS and data:
            status = data[:_MAX_STATUS_BYTES].decode(errors="replace")
            self.last_failure = f"its exec ended with {status!r}"

    async def _write(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        with suppress(aiohttp.ClientError, OSError):
            while True:
                await self._stream.has_output.wait()
                output = self._stream.take_output()
                for start in range(0, len(output), MAX_PAYLOAD):
                    await socket.send_bytes(_STDIN + output[start : start + MAX_PAYLOAD])

    async def _why_guest_ended(self) -> Exit:
        """The kubelet reports a container's end a moment after it happens."""
        with suppress(ApiError, TimeoutError):
            async with asyncio.timeout(_STATUS_SECONDS):
                while True:
                    if ended := pod_status.ending(await self._pod.read()):
                        return ended
                    await asyncio.sleep(0.25)
        return Exit(reason="its guest program ended")


async def _race(*jobs: Coroutine[Any, Any, T]) -> T:
    """Return or raise as the first job to end does, and cancel the others."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        await first_of(*tasks)
        results = [task.result() for task in tasks if task.done()]
        return results[0]
    finally:
        for task in tasks:
            task.cancel()


async def _close(socket: aiohttp.ClientWebSocketResponse) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(_STATUS_SECONDS):
            await socket.close()
