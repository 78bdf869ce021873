"""Guests that are restored, or started afresh, ahead of need. Each is claimed at most once."""

import asyncio
import logging
from collections import OrderedDict

from agent_sandbox._bridge import in_background
from agent_sandbox._errors import SandboxError
from agent_sandbox._sandbox.guest import Guest
from agent_sandbox._sandbox.selection import Shape, restore
from agent_sandbox._sandbox.templates import Template

logger = logging.getLogger("agent_sandbox")

_MOST_SHAPES = 8
# A restore takes a core for a while, so it waits until the first call on the last one is over.
_REFILL_DELAY = 0.05


class Spares:
    def __init__(self, count: int) -> None:
        """Keep `count` guests for each of the shapes that were last asked for."""
        self._count = count
        self._ready: OrderedDict[Shape, list[tuple[Template, Guest]]] = OrderedDict()
        self._filling: dict[Shape, asyncio.Task[None]] = {}

    def __len__(self) -> int:
        return sum(not guest.lost for spares in list(self._ready.values()) for _, guest in spares)

    async def take(self, shape: Shape) -> tuple[Template, Guest]:
        spares = self._alive(shape)
        taken = spares.pop(0) if spares else await restore(shape)
        self._start_filling(shape, _REFILL_DELAY)
        return taken

    async def fill(self, shape: Shape) -> None:
        while len(self._alive(shape)) < self._count:
            await asyncio.wait([task := self._start_filling(shape, 0)])
            if not task.cancelled():
                task.result()

    async def close(self) -> None:
        self._count = 0
        await asyncio.gather(*map(self._drop, list(self._ready)))

    def _alive(self, shape: Shape) -> list[tuple[Template, Guest]]:
        spares = self._ready.setdefault(shape, [])
        spares[:] = [(template, guest) for template, guest in spares if not guest.lost]
        self._ready.move_to_end(shape)
        if len(self._ready) > _MOST_SHAPES:
            in_background(self._drop(next(iter(self._ready))))
        return spares

    def _start_filling(self, shape: Shape, delay: float) -> asyncio.Task[None]:
        if shape not in self._filling or self._filling[shape].done():
            self._filling[shape] = in_background(self._fill(shape, delay))
        return self._filling[shape]

    async def _fill(self, shape: Shape, delay: float) -> None:
        spares = self._alive(shape)
        await asyncio.sleep(delay if self._count else 0)
        try:
            while len(spares) < self._count:
                spares.append(await restore(shape))
        except SandboxError as error:
            logger.info("Could not keep a sandbox warm: %s", error)
            raise

    async def _drop(self, shape: Shape) -> None:
        spares = self._ready.pop(shape, [])
        if filling := self._filling.pop(shape, None):
            filling.cancel()
            await asyncio.wait([filling])
        await asyncio.gather(*(guest.close() for _, guest in spares))
