"""Guests that are restored, or started afresh, ahead of need. Each is claimed at most once."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from agent_sandbox._bridge import in_background
from agent_sandbox._client.guest import Guest
from agent_sandbox._errors import SandboxError
from agent_sandbox._templates import configure
from agent_sandbox._templates.selection import TemplateKey, restore, template_for
from agent_sandbox._templates.template import Template

logger = logging.getLogger("agent_sandbox")

_MAX_SHAPES = 8
# A restore takes a core for a while, so it waits for a lull in the calls, but not for ever.
_LULL_SECONDS, _MAX_LULLS_WAITED_FOR = 0.05, 20


@dataclass(eq=False)
class _Shelf:
    shape: TemplateKey
    ready: list[tuple[Template, Guest]] = field(default_factory=list)
    filling: asyncio.Task[None] | None = None


class WarmPool:
    def __init__(self, count: int, is_busy: Callable[[float], bool]) -> None:
        """Keep `count` guests for each of the shapes that were last asked for.

        `is_busy` says whether any call has been under way in that many seconds.
        """
        self._count, self._is_busy = count, is_busy
        self._shelves: OrderedDict[Hashable, _Shelf] = OrderedDict()

    def __len__(self) -> int:
        return sum(not guest.lost for shelf in self._shelves.values() for _, guest in shelf.ready)

    async def take(self, shape: TemplateKey) -> tuple[Template, Guest]:
        shelf = await self._shelf(shape)
        taken = shelf.ready.pop(0) if shelf.ready else await restore(shape)
        self._start_filling(shelf, patient=True)
        return taken

    async def fill(self, shape: TemplateKey) -> None:
        while len((shelf := await self._shelf(shape)).ready) < self._count:
            await asyncio.wait([task := self._start_filling(shelf, patient=False)])
            if not task.cancelled():
                task.result()

    async def close(self) -> None:
        self._count, shelves = 0, list(self._shelves.values())
        self._shelves.clear()
        await asyncio.gather(*map(_empty, shelves))

    async def _shelf(self, shape: TemplateKey) -> _Shelf:
        """Policies that ask different things of a backend still share its snapshot's guests."""
        key = (await template_for(shape)).snapshot or shape
        if (shelf := self._shelves.get(key)) is None:
            shelf = self._shelves[key] = _Shelf(shape)
        shelf.ready[:] = [(template, guest) for template, guest in shelf.ready if not guest.lost]
        self._shelves.move_to_end(key)
        if len(self._shelves) > _MAX_SHAPES:
            in_background(_empty(self._shelves.popitem(last=False)[1]))
        return shelf

    def _start_filling(self, shelf: _Shelf, *, patient: bool) -> asyncio.Task[None]:
        if shelf.filling is None or shelf.filling.done():
            shelf.filling = in_background(self._fill(shelf, patient))
        return shelf.filling

    async def _fill(self, shelf: _Shelf, patient: bool) -> None:
        try:
            while len(shelf.ready) < self._count and shelf in self._shelves.values():
                for _ in range(_MAX_LULLS_WAITED_FOR if patient else 0):
                    await asyncio.sleep(_LULL_SECONDS)
                    if not self._is_busy(_LULL_SECONDS / 2):
                        break
                template, guest = await restore(shelf.shape)
                await configure.rehearse(guest)
                guest.doze_when_idle()
                shelf.ready.append((template, guest))
        except SandboxError as error:
            logger.info("Could not keep a sandbox warm: %s", error)
            raise


async def _empty(shelf: _Shelf) -> None:
    if shelf.filling is not None:
        shelf.filling.cancel()
        await asyncio.wait([shelf.filling])
    await asyncio.gather(*(guest.close() for _, guest in shelf.ready))
