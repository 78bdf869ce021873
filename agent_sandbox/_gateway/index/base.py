"""What the indexes share. Each takes only a package's name and a file's name from a request."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing

import h11

from agent_sandbox._gateway.access import Blocked, Unreachable
from agent_sandbox._gateway.messages import Peer, serve
from agent_sandbox._gateway.reports import Attempt
from agent_sandbox._gateway.streams import AsyncStream
from agent_sandbox._policy import MIB, Policy, installs
from agent_sandbox._protocol.messages import Installer

Sent = tuple[int, int]
"""A reply's status and size."""
NOT_A_PACKAGE = "it serves only packages"
_MAX_ENTRIES_SHOWN = 20


class Index(ABC):
    """One sandbox's index for one installer."""

    installer: Installer
    max_concurrent_requests = 2

    def __init__(self, policy: Policy) -> None:
        self._entries = installs.entries_for(self.installer, policy.allow_install)
        self._max_file_bytes = policy.disk_mb * MIB  # The guest has nowhere to put more.
        self._request_slots = asyncio.Semaphore(self.max_concurrent_requests)

    async def serve(self, stream: AsyncStream, start: Attempt) -> None:
        await serve(stream, self._answer, start)

    def stop(self) -> None:  # noqa: B027
        """Cancel the work that outlasts a request."""

    async def close(self) -> None:  # noqa: B027
        """Release its connections."""

    @abstractmethod
    async def _admit(
        self, guest: Peer, target: str, attempt: Attempt
    ) -> Callable[[], Awaitable[Sent]]:
        """Name the package in `attempt`, and return what sends the reply. Raises Blocked."""

    async def _answer(self, guest: Peer, request: h11.Request, attempt: Attempt) -> None:
        has_body = not isinstance(await guest.receive(), h11.EndOfMessage)
        if request.method not in (b"GET", b"HEAD") or has_body:
            raise Blocked(NOT_A_PACKAGE)
        reply = await self._admit(guest, request.target.decode(), attempt)
        if request.method == b"HEAD":
            # uv asks this to learn whether it can read a part of a file, and then reads all.
            await guest.reply(200, "")
            return
        async with self._request_slots:
            await attempt.begin()
            status = None
            size = 0
            try:
                status, size = await reply()
            finally:
                await attempt.end(status=status, bytes_sent=0, bytes_received=size)

    def _refusal(self) -> Blocked:
        if not self._entries:
            by = "" if self.installer == "pip" else f" by {self.installer}"
            return Blocked(f"the policy allows no installs{by}")
        allowed = ", ".join(self._entries[:_MAX_ENTRIES_SHOWN])
        return Blocked(f"the policy allows only {allowed}, and what their own files require")

    def _check_size(self, size: int) -> None:
        if size > self._max_file_bytes:
            raise Blocked("it is larger than the sandbox's disk")

    async def _limited(self, content: AsyncGenerator[bytes]) -> AsyncGenerator[bytes]:
        size = 0
        async with aclosing(content):
            async for data in content:
                size += len(data)
                self._check_size(size)
                yield data

    async def _send_content(
        self, guest: Peer, content: AsyncGenerator[bytes], length: int | None = None
    ) -> Sent:
        headers = [] if length is None else [("Content-Length", str(length))]
        size = 0
        async with aclosing(self._limited(content)) as pieces:
            async for data in pieces:
                size += len(data)
                if guest.awaits_a_reply:
                    await guest.send(h11.Response(status_code=200, headers=headers, reason="OK"))
                await guest.send(h11.Data(data))
        if not size:
            raise Unreachable("its file is empty")
        await guest.send(h11.EndOfMessage())
        return 200, size


async def not_found(guest: Peer) -> Sent:
    await guest.reply(404, "The host's package index does not have that.\n")
    return 404, 0
