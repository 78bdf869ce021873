"""Answers the guest's npm. It allows the policy's packages, and what their versions depend on."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from agent_sandbox._bridge import in_background, in_thread, run_to_completion
from agent_sandbox._gateway.access import Blocked, Unreachable
from agent_sandbox._gateway.index.base import NOT_A_PACKAGE, Index, Sent, not_found
from agent_sandbox._gateway.index.npm.pages import Page
from agent_sandbox._gateway.messages import Peer
from agent_sandbox._gateway.reports import Attempt
from agent_sandbox._policy import MIB, Policy, installs

if TYPE_CHECKING:
    from agent_sandbox._gateway.index.npm.registry import Registry

_TARGET = re.compile(r"/(?P<package>(?:@[^/]+/)?[^/]+)(?:/-/(?P<file>[^/]+))?")
_MAX_CACHED_CHARACTERS = 32 * MIB
_MAX_EXPLORED_PACKAGES = 3000


class NpmIndex(Index):
    installer = "npm"
    max_concurrent_requests = 8

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._dependencies: set[str] = set()
        self._pages: dict[str, Page] = {}
        self._fetches: dict[str, asyncio.Task[Page | None]] = {}
        self._fetch_slots = asyncio.Semaphore(self.max_concurrent_requests)
        self._starting: asyncio.Task[Registry] | None = None
        self._exploring: asyncio.Task[None] | None = None

    def stop(self) -> None:
        for task in self._work():
            task.cancel()

    async def close(self) -> None:
        await asyncio.gather(*self._work(), return_exceptions=True)
        if self._starting is not None:
            with suppress(Unreachable):
                await (await self._starting).close()

    async def _admit(
        self, guest: Peer, target: str, attempt: Attempt
    ) -> Callable[[], Awaitable[Sent]]:
        match = _TARGET.fullmatch(unquote(target))
        if match is None or not installs.is_name("npm", match["package"]):
            raise Blocked(NOT_A_PACKAGE)
        name = attempt.package = match["package"]
        if not self._allows(name) and self._entries:
            await self._learn_what_is_needed(name)
        if not self._allows(name):
            raise self._refusal()
        return partial(self._reply, guest, name, match["file"])

    def _work(self) -> list[asyncio.Task[Any]]:
        tasks: list[asyncio.Task[Any] | None] = [self._exploring, *self._fetches.values()]
        return [task for task in tasks if task is not None and not task.done()]

    def _allows(self, name: str) -> bool:
        return name in self._dependencies or installs.matches(name, self._entries)

    async def _learn_what_is_needed(self, name: str) -> None:
        """From a lock file, npm asks for a package before the one that depends on it."""
        self._exploring = self._exploring or in_background(self._explore())
        while not self._allows(name):
            pending = self._work()
            if not pending:
                return
            await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            # The requests that this has just allowed may lead to more.
            await asyncio.sleep(0.01)

    async def _explore(self) -> None:
        """Read the page of each named package, and of all that its latest version needs."""
        level = {entry for entry in self._entries if installs.is_name("npm", entry)}
        seen: set[str] = set()
        while level and len(seen) < _MAX_EXPLORED_PACKAGES:
            seen |= level
            found = await asyncio.gather(*map(self._latest_dependencies, level))
            level = set().union(*found) - seen

    async def _latest_dependencies(self, name: str) -> frozenset[str]:
        # The guest's own request for that package reports a failure.
        with suppress(Unreachable):
            if page := await self._page_of(name):
                return page.latest_dependencies
        return frozenset()

    async def _reply(self, guest: Peer, name: str, filename: str | None) -> Sent:
        page = await self._page_of(name)
        if page is not None and filename is None:
            await guest.reply(200, page.text, "application/json")
            return 200, len(page.text)
        if page is None or filename not in page.files:
            return await not_found(guest)
        registry = await self._registry()
        return await self._send_content(guest, registry.content_of(page.files[filename]))

    async def _page_of(self, name: str) -> Page | None:
        if name in self._pages:
            return self._pages[name]
        if name not in self._fetches:
            self._fetches[name] = in_background(self._fetch(name))
            self._fetches[name].add_done_callback(lambda _: self._fetches.pop(name))
        # If a guest could hang up and ask again, its fetches would pile up.
        fetch = self._fetches[name]
        await run_to_completion(asyncio.wait([fetch]))
        return fetch.result()

    async def _fetch(self, name: str) -> Page | None:
        async with self._fetch_slots:
            page = await (await self._registry()).page_of(name)
        if page is not None:
            if "*" not in self._entries:
                self._dependencies |= page.dependencies
            self._pages[name] = page
            while sum(len(each.text) for each in self._pages.values()) > _MAX_CACHED_CHARACTERS:
                del self._pages[next(iter(self._pages))]
        return page

    async def _registry(self) -> "Registry":
        self._starting = self._starting or in_background(in_thread(_new_registry))
        return await asyncio.shield(self._starting)


def _new_registry() -> "Registry":
    """This blocks, both to import httpx and to read npm's settings."""
    from agent_sandbox._gateway.index.npm.registry import Registry

    return Registry()
