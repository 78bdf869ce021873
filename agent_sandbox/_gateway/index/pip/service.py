"""Answers the guest's pip and uv."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import TYPE_CHECKING
from urllib.parse import unquote

from agent_sandbox._bridge import in_thread, run_to_completion
from agent_sandbox._gateway.access import Blocked, Unreachable
from agent_sandbox._gateway.index.base import NOT_A_PACKAGE, Index, Sent, not_found
from agent_sandbox._gateway.index.pip.dependencies import Allowlist
from agent_sandbox._gateway.index.pip.downloads import Download
from agent_sandbox._gateway.index.pip.pages import Distribution, write_page
from agent_sandbox._gateway.messages import Peer
from agent_sandbox._gateway.reports import Attempt
from agent_sandbox._policy import Policy
from agent_sandbox._policy.packages import is_valid_name, normalize_name
from agent_sandbox._provision.pip_config import PipConfigError

if TYPE_CHECKING:
    from agent_sandbox._gateway.index.pip.sources import Sources

_TARGET = re.compile(r"/simple/(?P<page>[\w.-]+)/?|/files/(?P<package>[\w.-]+)/(?P<file>[^/]+)")
_MAX_CACHED_PAGES = 8


class PipIndex(Index):
    installer = "pip"

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._allowlist = Allowlist(self._entries)
        self._sources: Sources | None = None
        self._sources_lock = asyncio.Lock()
        self._pages: dict[str, dict[str, Distribution]] = {}
        self._downloads: set[asyncio.Task[None]] = set()

    def stop(self) -> None:
        for download in self._downloads:
            download.cancel()

    async def close(self) -> None:
        if self._sources is not None:
            await self._sources.close()

    async def _admit(
        self, guest: Peer, target: str, attempt: Attempt
    ) -> Callable[[], Awaitable[Sent]]:
        match = _TARGET.fullmatch(target)
        name = normalize_name(match["page"] or match["package"]) if match else ""
        if not match or not is_valid_name(name):
            raise Blocked(NOT_A_PACKAGE)
        attempt.package = name
        if self._downloads and not self._allowlist.allows(name):
            await asyncio.wait(self._downloads)
        if not self._allowlist.allows(name):
            raise self._refusal()
        return partial(self._reply, guest, name, match["file"])

    async def _reply(self, guest: Peer, name: str, filename: str | None) -> Sent:
        """Send the package's page, or one of its files."""
        files = await self._files_of(name)
        if filename is None and files:
            page = write_page(name, files.values())
            await guest.reply(200, page, "text/html")
            return 200, len(page)
        file = None if filename is None else files.get(unquote(filename))
        if file is not None:
            return await self._send_file(guest, name, file)
        return await not_found(guest)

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

    async def _send_file(self, guest: Peer, name: str, file: Distribution) -> Sent:
        content = (await self._started_sources()).content_of(file)
        if self._allowlist.allows_everything:
            return await self._send_content(guest, content)
        allow = partial(self._allowlist.add_dependencies, name)
        download = Download(file.filename, self._limited(content), allow)
        self._downloads.add(download.task)
        download.task.add_done_callback(self._downloads.discard)
        async with aclosing(download):
            return await self._send_content(guest, download.follow())


def _new_sources() -> "Sources":
    """This blocks, both to import httpx and to ask pip for its settings."""
    import httpx

    from agent_sandbox._gateway.index.pip.sources import Sources

    try:
        return Sources()
    except (OSError, ValueError, ImportError, PipConfigError, httpx.InvalidURL) as error:
        raise Unreachable(f"the host's pip settings fail ({type(error).__name__})") from None
