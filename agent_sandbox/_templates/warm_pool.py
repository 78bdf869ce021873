"""Guests that are started ahead of need. Each is given out at most once."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from agent_sandbox._bridge import in_background
from agent_sandbox._client.guest import Guest
from agent_sandbox._errors import SandboxError
from agent_sandbox._policy import Policy
from agent_sandbox._templates.configuring import configure_ahead
from agent_sandbox._templates.failures import close_on_failure
from agent_sandbox._templates.selection import TemplateKey, restore, template_for
from agent_sandbox._templates.template import CACHE_DELETED, Template, run_trivial_calls

logger = logging.getLogger("agent_sandbox")

_MAX_TEMPLATES = 8
_WARM_UP_CALLS = 2
# A restore takes a core for a while, so a refill waits for a gap in the calls, but not for ever.
_GAP_SECONDS = 0.05
_MAX_WAITS_FOR_A_GAP = 20


@dataclass(eq=False)
class _Group:
    """The warm guests of one template."""

    key: TemplateKey
    ready: list[tuple[Template, Guest]] = field(default_factory=list)
    filling: asyncio.Task[None] | None = None

    def drop_lost_guests(self) -> None:
        for template, guest in self.ready:
            if template.root_was_deleted() or not guest.machine.folder.is_dir():
                guest.channel.abort(CACHE_DELETED)
        self.ready = [(template, guest) for template, guest in self.ready if not guest.lost]

    async def close(self) -> None:
        if self.filling is not None:
            self.filling.cancel()
            await asyncio.wait([self.filling])
        await asyncio.gather(*(guest.close() for _, guest in self.ready))


class WarmPool:
    def __init__(self, count: int, is_busy: Callable[[float], bool]) -> None:
        """Keep `count` guests for each of the templates that were last asked for.

        `is_busy` says whether any sandbox has been in use in that many seconds.
        """
        self._count = count
        self._is_busy = is_busy
        self._groups: OrderedDict[Hashable, _Group] = OrderedDict()

    def __len__(self) -> int:
        return sum(not guest.lost for group in self._groups.values() for _, guest in group.ready)

    async def take(self, key: TemplateKey) -> tuple[Template, Guest]:
        """A warm guest if there is one, and otherwise a new one."""
        group = await self._group_for(key)
        taken = group.ready.pop(0) if group.ready else await restore(key)
        self._start_filling(group, wait_for_gap=True)
        return taken

    async def fill(self, key: TemplateKey) -> None:
        while True:
            group = await self._group_for(key)
            if len(group.ready) >= self._count:
                return
            filling = self._start_filling(group, wait_for_gap=False)
            await asyncio.wait([filling])
            if not filling.cancelled():
                filling.result()

    async def close(self) -> None:
        self._count = 0
        groups = list(self._groups.values())
        self._groups.clear()
        await asyncio.gather(*(group.close() for group in groups))

    async def _group_for(self, key: TemplateKey) -> _Group:
        # Policies that ask different things of a backend still share its snapshot's guests.
        template = await template_for(key)
        name = template.snapshot or key
        group = self._groups.setdefault(name, _Group(key))
        group.drop_lost_guests()
        self._groups.move_to_end(name)
        if len(self._groups) > _MAX_TEMPLATES:
            _, oldest = self._groups.popitem(last=False)
            in_background(oldest.close())
        return group

    def _start_filling(self, group: _Group, *, wait_for_gap: bool) -> asyncio.Task[None]:
        if group.filling is None or group.filling.done():
            group.filling = in_background(self._fill(group, wait_for_gap))
        return group.filling

    async def _fill(self, group: _Group, wait_for_gap: bool) -> None:
        try:
            while len(group.ready) < self._count and group in self._groups.values():
                if wait_for_gap:
                    await self._wait_for_gap()
                template, guest = await restore(group.key)
                await close_on_failure(guest, _warm_up(template, guest))
                guest.freeze_when_idle()
                group.ready.append((template, guest))
        except SandboxError as error:
            logger.info("Could not keep a sandbox warm: %s", error)
            raise

    async def _wait_for_gap(self) -> None:
        for _ in range(_MAX_WAITS_FOR_A_GAP):
            await asyncio.sleep(_GAP_SECONDS)
            if not self._is_busy(_GAP_SECONDS / 2):
                return


async def _warm_up(template: Template, guest: Guest) -> None:
    """A restored guest faults in each page at its first use, which a warm one can do early."""
    await run_trivial_calls(guest, Policy(), _WARM_UP_CALLS)
    # This comes last, since it also has the interpreter forget those calls.
    if template.snapshot is not None:
        await configure_ahead(template, guest)
