"""Gives the host back the memory that an idle microVM has freed.

A balloon in the guest's kernel takes the free pages, which the VMM then drops, and is let down at
once. So the guest's limit stays as it is, and a guest that lies here only keeps its own memory.
"""

import asyncio
from contextlib import suppress
from contextvars import Context

from agent_sandbox._backends.base import HasBalloon, MachineFailed
from agent_sandbox._bridge import first_of, in_background, in_thread
from agent_sandbox._client.deadlines import ANSWER_SECONDS, deadline
from agent_sandbox._client.guest import Guest, receive_reply
from agent_sandbox._protocol.messages import AwaitBalloon, CheckMemory, Done

_RECLAIM_AFTER_SECONDS = 1.0
_WORTHWHILE_MB = 32
_CHECK_SECONDS = 5
_MAX_INFLATED_SECONDS = 120
_RETRY_SECONDS = 0.1


def reclaim_when_idle(guest: Guest) -> None:
    if isinstance(guest.machine, HasBalloon):
        guest.on_use = _Reclaimer(guest, guest.machine).interrupt
        guest.on_use()


class _Reclaimer:
    def __init__(self, guest: Guest, machine: HasBalloon) -> None:
        self._guest = guest
        self._machine = machine
        self._loop = asyncio.get_running_loop()
        self._used: asyncio.Future[None] = self._loop.create_future()
        self._is_scheduled = False
        self._overhead_mb: int | None = None
        """What the machine has beyond the guest's use, when it has nothing to give back."""

    def interrupt(self) -> None:
        if not self._used.done():
            self._used.set_result(None)
        self._check_later()

    def _check_later(self) -> None:
        if not self._is_scheduled:
            self._is_scheduled = True
            self._used = self._loop.create_future()
            self._loop.call_later(_RECLAIM_AFTER_SECONDS, self._check, context=Context())

    def _check(self) -> None:
        self._is_scheduled = False
        if self._guest.lost or self._guest.is_paused:
            return
        if not self._is_idle(self._used):
            self._check_later()
        elif self._machine.private_mb() >= _WORTHWHILE_MB:
            in_background(self._reclaim(self._used))

    def _is_idle(self, used: asyncio.Future[None]) -> bool:
        """Ask just before each request, which would otherwise resume a paused guest."""
        return not used.done() and self._guest.is_between_calls

    async def _reclaim(self, used: asyncio.Future[None]) -> None:
        if not self._is_idle(used):
            return
        try:
            # A guest that is slow to answer is busy, which is no reason to end it.
            async with asyncio.timeout(_CHECK_SECONDS):
                status = await self._guest.ask(CheckMemory())
        except TimeoutError:
            return
        self._guest.discount_exchange()
        private_mb = self._machine.private_mb()
        if self._overhead_mb is not None:
            self._overhead_mb = min(self._overhead_mb, private_mb - status.used_mb)
            if private_mb - status.used_mb < self._overhead_mb + _WORTHWHILE_MB:
                return
        # The kernel hands out first what was freed last, so the balloon need not take it all.
        size_mb = min(status.spare_mb, private_mb)
        if size_mb < _WORTHWHILE_MB or not await in_thread(self._machine.can_inflate):
            return
        if self._is_idle(used) and await self._inflate(size_mb, used):
            self._guest.discount_exchange()
            self._overhead_mb = self._machine.private_mb() - status.used_mb

    async def _inflate(self, size_mb: int, used: asyncio.Future[None]) -> bool:
        """Returns whether it ran to its end. The open request holds off snapshots and pauses."""
        async with self._guest.request(AwaitBalloon(size_mb=size_mb)) as stream:
            full = in_background(receive_reply(stream, Done))
            try:
                await self._machine.set_balloon(size_mb)
                with suppress(TimeoutError):
                    await asyncio.wait_for(first_of(full, used), _MAX_INFLATED_SECONDS)
            finally:
                is_full = not full.cancel()
                await self._deflate()
            if is_full:
                full.result()
        return is_full

    async def _deflate(self) -> None:
        """It must not keep the balloon, so a passing shortage of descriptors is waited out."""
        while not self._guest.lost:
            with suppress(MachineFailed):
                async with deadline(ANSWER_SECONDS):
                    await self._machine.set_balloon(0)
                return
            await asyncio.sleep(_RETRY_SECONDS)
