"""The caller's handle on one actor. It is a `GuestProcess`, and relays bytes to a local socket."""

import asyncio
import socket
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from agent_sandbox._backends.base import MachineFailed, Resources
from agent_sandbox._bridge import in_background
from agent_sandbox._policy import MIB
from agent_sandbox._ray.node import CHUNK_BYTES, Node
from agent_sandbox._supervisor.messages import Exit, MemoryPressure

_FILE_CHUNK_BYTES = 4 * MIB
_CLOSE_SECONDS = 20
_LEASE_SECONDS = 120


@cache
def _actor_class() -> Any:
    return ray.remote(Node)


class Actor:
    """It belongs to this process, so Ray ends it when this process ends."""

    def __init__(self, size: Resources, avoiding: Collection[str]) -> None:
        self._loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[Exit] = self._loop.create_future()
        self.on_memory_pressure: Callable[[], object] = lambda: None
        self.is_placed = False
        self._tasks: list[asyncio.Task[None]] = []
        self._ending: asyncio.Task[None] | None = None
        label_selector = {"ray.io/node-id": f"!in({','.join(avoiding)})"} if avoiding else None
        configured_class = _actor_class().options(
            num_cpus=size.cpus,
            memory=size.memory_mb * MIB,
            label_selector=label_selector,
            max_restarts=0,
            # Or Ray kills the supervisor as the actor ends, just when it should clean up after it.
            runtime_env={"env_vars": {"RAY_kill_child_processes_on_worker_exit": "false"}},
            enable_task_events=False,  # Or the cluster would record each read and write.
        )
        self._handle = configured_class.remote()

    async def call(self, method: str, *arguments: object) -> Any:
        try:
            answer = await getattr(self._handle, method).remote(*arguments)
        except RayError as error:
            raise MachineFailed(f"its actor was lost: {str(error)[-1000:]}") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def send_file(self, path: Path) -> None:
        with path.open("rb") as file:
            while piece := file.read(_FILE_CHUNK_BYTES):
                await self.call("receive", piece)

    def relay(self, channel: socket.socket) -> None:
        """One chunk is under way in each direction, so a reader that stops holds its writer up."""
        channel.setblocking(False)
        jobs = (self._to_guest(channel), self._from_guest(channel), self._watch())
        self._tasks = [in_background(job) for job in jobs]
        for task in self._tasks:
            task.add_done_callback(lambda _: self.kill())
        self.exited.add_done_callback(lambda _: channel.close())

    def kill(self) -> None:
        if self._ending is None:
            self._ending = in_background(self._end())

    async def _to_guest(self, channel: socket.socket) -> None:
        while data := await self._loop.sock_recv(channel, CHUNK_BYTES):
            await self.call("write", data)

    async def _from_guest(self, channel: socket.socket) -> None:
        while True:
            data = await self.call("read")
            if data == b"":
                return
            if data is not None:
                await self._loop.sock_sendall(channel, data)

    async def _watch(self) -> None:
        while True:
            event = await self.call("next_event", _LEASE_SECONDS)
            if isinstance(event, Exit):
                return
            if isinstance(event, MemoryPressure):
                self.on_memory_pressure()

    async def _end(self) -> None:
        outcome = Exit(log="its node did not answer" if self.is_placed else "")
        try:
            if self.is_placed:
                with suppress(MachineFailed, TimeoutError):
                    async with asyncio.timeout(_CLOSE_SECONDS):
                        outcome = await self.call("close")
            if ray.is_initialized():  # Or `ray.kill` would start a cluster.
                ray.kill(self._handle)
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            self.exited.set_result(outcome)
