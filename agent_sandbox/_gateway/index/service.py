"""Answers the guest's pip. Only a package's name and a file's name are taken from its requests."""

import asyncio
import re
import tempfile
from contextlib import aclosing
from typing import TYPE_CHECKING
from urllib.parse import unquote

import h11

from agent_sandbox._bridge import in_thread, run_to_completion
from agent_sandbox._gateway.access import Blocked, Unreachable
from agent_sandbox._gateway.index.dependencies import Allowlist, requirements_in
from agent_sandbox._gateway.index.pages import Distribution, write_page
from agent_sandbox._gateway.messages import Peer, serve
from agent_sandbox._gateway.reports import Attempt
from agent_sandbox._gateway.streams import AsyncStream
from agent_sandbox._policy import MIB, Policy
from agent_sandbox._policy.packages import is_valid_name, normalize_name
from agent_sandbox._provision.pip_config import PipConfigError

if TYPE_CHECKING:
    from agent_sandbox._gateway.index.sources import Sources

_TARGET = re.compile(r"/simple/(?P<page>[\w.-]+)/?|/files/(?P<package>[\w.-]+)/(?P<file>[^/]+)")
_MAX_CONCURRENT_REQUESTS = 2
_MAX_CACHED_PAGES = 8
_MAX_ENTRIES_SHOWN = 20


class Index:
    """One sandbox's package index."""

    def __init__(self, policy: Policy) -> None:
        self._entries = policy.allow_install
        self._allowlist = Allowlist(policy.allow_install)
        self._max_file_bytes = policy.memory_mb * MIB  # The guest has nowhere to put more.
        self._sources: Sources | None = None
        self._sources_lock = asyncio.Lock()
        self._pages: dict[str, dict[str, Distribution]] = {}
        self._request_slots = asyncio.Semaphore(_MAX_CONCURRENT_REQUESTS)

    async def serve(self, stream: AsyncStream, start: Attempt) -> None:
        await serve(stream, self._answer, start)

    async def close(self) -> None:
        if self._sources is not None:
            await self._sources.close()

    async def _answer(self, guest: Peer, request: h11.Request, attempt: Attempt) -> None:
        target = _TARGET.fullmatch(request.target.decode())
        name = normalize_name(target["page"] or target["package"]) if target else ""
        has_body = not isinstance(await guest.receive(), h11.EndOfMessage)
        if request.method != b"GET" or has_body or not target or not is_valid_name(name):
            raise Blocked("it serves only packages")
        attempt.package = name
        if not self._allowlist.allows(name):
            if not self._entries:
                raise Blocked("the policy allows no installs")
            allowed = ", ".join(self._entries[:_MAX_ENTRIES_SHOWN])
            raise Blocked(f"the policy allows only {allowed}, and what their own files require")
        async with self._request_slots:
            await attempt.begin()
            status = None
            size = 0
            try:
                status, size = await self._reply(guest, name, target["file"])
            finally:
                await attempt.end(status=status, bytes_sent=0, bytes_received=size)

    async def _reply(self, guest: Peer, name: str, filename: str | None) -> tuple[int, int]:
        """Send the package's page, or one of its files. Return the status and the size."""
        files = await self._files_of(name)
        if filename is None and files:
            page = write_page(name, files.values())
            await guest.reply(200, page, "text/html")
            return 200, len(page)
        file = None if filename is None else files.get(unquote(filename))
        if file is not None:
            return 200, await self._send_file(guest, name, file)
        await guest.reply(404, "The host's package index does not have that.\n")
        return 404, 0

    async def _files_of(self, name: str) -> dict[str, Distribution]:
        if name not in self._pages:
            sources = await self._started_sources()
            self._pages[name] = await sources.files_of(name)
            if len(self._pages) > _MAX_CACHED_PAGES:
                oldest = next(iter(self._pages))
                del self._pages[oldest]
        return self._pages[name]

    async def _started_sources(self) -> "Sources":
        async with self._sources_lock:
            return self._sources or await run_to_completion(self._start_sources())

    async def _start_sources(self) -> "Sources":
        self._sources = await in_thread(_new_sources)
        return self._sources

    async def _send_file(self, guest: Peer, name: str, file: Distribution) -> int:
        """Hold back the reply's end until the file's dependencies are allowed: pip asks next."""
        sources = await self._started_sources()
        size = 0
        with tempfile.TemporaryFile() as copy:
            async with aclosing(sources.content_of(file)) as content:
                async for data in content:
                    size += len(data)
                    if size > self._max_file_bytes:
                        raise Blocked("it is larger than the sandbox's memory")
                    if guest.awaits_a_reply:
                        await guest.send(h11.Response(status_code=200, headers=[], reason="OK"))
                    if not self._allowlist.allows_everything:
                        copy.write(data)
                    await guest.send(h11.Data(data))
            if not size:
                raise Unreachable("its file is empty")
            copy.seek(0)
            if not self._allowlist.allows_everything:
                reading = in_thread(requirements_in, file.filename, copy)
                self._allowlist.add_dependencies(name, await run_to_completion(reading))
        await guest.send(h11.EndOfMessage())
        return size


def _new_sources() -> "Sources":
    """This blocks, both to import httpx and to ask pip for its settings."""
    import httpx

    from agent_sandbox._gateway.index.sources import Sources

    try:
        return Sources()
    except (OSError, ValueError, ImportError, PipConfigError, httpx.InvalidURL) as error:
        raise Unreachable(f"the host's pip settings fail ({type(error).__name__})") from None
