"""Answers the guest's apt, as one flat repository of all that the host's apt has verified."""

import asyncio
import logging
import os
import re
from collections.abc import AsyncGenerator, Awaitable, Callable
from functools import partial
from typing import BinaryIO, TypeVar
from urllib.parse import unquote

from agent_sandbox._bridge import after_fork, in_background, in_thread, run_to_completion
from agent_sandbox._errors import SandboxError
from agent_sandbox._gateway.access import Blocked, Unreachable
from agent_sandbox._gateway.index.apt.archive import Archive
from agent_sandbox._gateway.index.apt.catalog import Catalog
from agent_sandbox._gateway.index.base import NOT_A_PACKAGE, Index, Sent, not_found
from agent_sandbox._gateway.messages import Peer
from agent_sandbox._gateway.reports import Attempt
from agent_sandbox._images.host_apt import identity
from agent_sandbox._policy import Policy
from agent_sandbox._protocol.frames import MAX_PAYLOAD
from agent_sandbox._provision.tools import ToolFailed
from agent_sandbox._supervisor.client import new_private_folder

logger = logging.getLogger("agent_sandbox")

T = TypeVar("T")

_TARGET = re.compile(r"/(?P<codename>[a-z]{1,30})/(?:\./)*(?P<path>.+)")
_LISTING = "Packages.gz"

_archives: dict[object, asyncio.Task[Archive]] = {}
after_fork(_archives.clear)


class AptIndex(Index):
    installer = "apt"

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._allowed: tuple[Catalog, set[str]] | None = None
        self._lock = asyncio.Lock()

    async def _admit(
        self, guest: Peer, target: str, attempt: Attempt
    ) -> Callable[[], Awaitable[Sent]]:
        match = _TARGET.fullmatch(unquote(target))
        if match is None:
            raise Blocked(NOT_A_PACKAGE)
        if not self._entries:
            raise self._refusal()
        # One at a time, or a guest could take a thread of the host's for each connection.
        async with self._lock:
            archive = await _shared_archive()
            if match["codename"] != archive.codename:
                raise Unreachable(f"the host has packages only for Debian {archive.codename}")
            catalog = await _on_host(archive.catalog)
            if self._allowed is None or self._allowed[0] is not catalog:
                self._allowed = catalog, await _on_host(partial(catalog.allowed_by, self._entries))
        if match["path"] == _LISTING:
            return partial(self._send_file, guest, lambda: catalog.listing.open("rb"))
        release = catalog.files.get(match["path"])
        if release is None:
            return partial(not_found, guest)
        attempt.package = release.package
        if release.package not in self._allowed[1]:
            raise self._refusal()
        self._check_size(release.size)
        return partial(self._send_file, guest, partial(archive.download, release))

    async def _send_file(self, guest: Peer, open_file: Callable[[], BinaryIO]) -> Sent:
        with await _on_host(open_file) as file:
            length = os.fstat(file.fileno()).st_size
            return await self._send_content(guest, _content_of(file), length)


async def _shared_archive() -> Archive:
    key = identity()
    task = _archives.get(key)
    if task is None or (task.done() and task.exception() is not None):
        task = in_background(_on_host(partial(Archive, new_private_folder())))
        _archives[key] = task
    return await asyncio.shield(task)


async def _on_host(work: Callable[[], T]) -> T:
    try:
        return await run_to_completion(in_thread(work))
    except (ToolFailed, SandboxError, OSError) as error:
        # apt's own words name the mirror, so they are not for the model.
        logger.warning("The host's apt failed: %s", error)
        raise Unreachable("the host's apt failed") from None


async def _content_of(file: BinaryIO) -> AsyncGenerator[bytes]:
    while data := file.read(MAX_PAYLOAD):
        yield data
