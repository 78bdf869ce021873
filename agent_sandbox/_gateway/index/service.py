"""Answers the guest's pip. Of its requests, only a package's name and a file's are ever read."""

import asyncio
import re
import tempfile
from contextlib import aclosing
from typing import TYPE_CHECKING
from urllib.parse import unquote

import h11

from agent_sandbox._bridge import in_thread, run_to_completion
from agent_sandbox._gateway.access import Blocked, Unreachable
from agent_sandbox._gateway.index.dependencies import Allowance, requirements_in
from agent_sandbox._gateway.index.pages import Distribution, write_page
from agent_sandbox._gateway.messages import Peer, serve
from agent_sandbox._gateway.reports import Attempt
from agent_sandbox._gateway.wires import Wire
from agent_sandbox._policy import MIB, Policy
from agent_sandbox._policy.packages import NAME, normalised

if TYPE_CHECKING:
    from agent_sandbox._gateway.index.sources import Sources

_TARGET = re.compile(r"/simple/(?P<page>[\w.-]+)/?|/files/(?P<owner>[\w.-]+)/(?P<file>[^/]+)")
_REQUESTS_AT_ONCE = 2
_PAGES_KEPT = 8


class Index:
    def __init__(self, policy: Policy) -> None:
        self._entries, self._allowance = policy.allow_install, Allowance(policy.allow_install)
        self._largest_file = policy.memory_mb * MIB  # the guest has nowhere to put more
        self._sources: Sources | None = None
        self._pages: dict[str, dict[str, Distribution]] = {}
        self._turns, self._starting = asyncio.Semaphore(_REQUESTS_AT_ONCE), asyncio.Lock()

    async def serve(self, wire: Wire, start: Attempt) -> None:
        await serve(wire, self._answer, start)

    async def close(self) -> None:
        if self._sources is not None:
            await self._sources.close()

    async def _answer(self, guest: Peer, request: h11.Request, attempt: Attempt) -> None:
        target = _TARGET.fullmatch(request.target.decode())
        name = normalised(target["page"] or target["owner"]) if target else ""
        has_body = not isinstance(await guest.receive(), h11.EndOfMessage)
        if request.method != b"GET" or has_body or not target or not NAME.fullmatch(name):
            raise Blocked("it serves only packages")
        attempt.package = name
        if not self._allowance.covers(name):
            allowed = ", ".join(self._entries[:20])
            raise Blocked(
                f"the policy allows only {allowed}, and what their own files require"
                if allowed
                else "the policy allows no installs"
            )
        async with self._turns:
            await attempt.begin()
            status, size = None, 0
            try:
                status, size = await self._reply(guest, name, target["file"])
            finally:
                await attempt.end(status=status, bytes_sent=0, bytes_received=size)

    async def _reply(self, guest: Peer, name: str, filename: str | None) -> tuple[int, int]:
        """With the package's page, or one of its files. Returns the status and the size."""
        files = await self._files_of(name)
        if filename is None and files:
            await guest.reply(200, page := write_page(name, files.values()), "text/html")
            return 200, len(page)
        if filename is not None and (file := files.get(unquote(filename))):
            return 200, await self._send_file(guest, name, file)
        await guest.reply(404, "The host's package index does not have that.\n")
        return 404, 0

    async def _files_of(self, name: str) -> dict[str, Distribution]:
        if name not in self._pages:
            files = await (await self._started_sources()).files_of(name)
            self._pages = {**dict([*self._pages.items()][1 - _PAGES_KEPT :]), name: files}
        return self._pages[name]

    async def _started_sources(self) -> "Sources":
        async with self._starting:
            return self._sources or await run_to_completion(self._start_sources())

    async def _start_sources(self) -> "Sources":
        self._sources = await in_thread(_new_sources)
        return self._sources

    async def _send_file(self, guest: Peer, name: str, file: Distribution) -> int:
        """Its end is sent only once its dependencies are known, since pip asks for them next."""
        sources, size = await self._started_sources(), 0
        with tempfile.TemporaryFile() as copy:
            async with aclosing(sources.content_of(file)) as content:
                async for data in content:
                    if (size := size + len(data)) > self._largest_file:
                        raise Blocked("it is larger than the sandbox's memory")
                    if guest.awaits_a_reply:
                        await guest.send(h11.Response(status_code=200, headers=[], reason="OK"))
                    if not self._allowance.is_total:
                        copy.write(data)
                    await guest.send(h11.Data(data))
            if not size:
                raise Unreachable("its file is empty")
            copy.seek(0)
            if not self._allowance.is_total:
                reading = in_thread(requirements_in, file.filename, copy)
                self._allowance.learn(name, await run_to_completion(reading))
        await guest.send(h11.EndOfMessage())
        return size


def _new_sources() -> "Sources":
    import httpx

    from agent_sandbox._gateway.index.sources import Sources

    try:
        return Sources()
    except (OSError, ValueError, ImportError, httpx.InvalidURL) as error:
        raise Unreachable(f"the host's pip settings fail ({type(error).__name__})") from None
