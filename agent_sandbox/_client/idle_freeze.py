"""Freezes an idle guest in which nothing can happen until the host speaks.

gVisor wakes every 400 µs to tune itself, even with nothing to run. That takes about 3% of a core
for each sandbox, so a hundred idle ones would fill a small host.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import Context

from agent_sandbox._backends.base import Freezable
from agent_sandbox._bridge import in_background

FREEZE_AFTER_SECONDS = 0.5


class IdleFreezer:
    def __init__(
        self,
        machine: Freezable,
        host_is_quiet: Callable[[], bool],
        guest_is_waiting: Callable[[], Awaitable[bool]],
    ) -> None:
        self._machine = machine
        self._host_is_quiet = host_is_quiet
        self._guest_is_waiting = guest_is_waiting
        self.is_frozen = False
        self._is_stopped = False
        self._timer: asyncio.TimerHandle | None = None
        self._check_later()

    def thaw(self) -> None:
        """Call this before the guest is sent anything. It does not wait."""
        if self.is_frozen:
            self.is_frozen = False
            self._machine.set_frozen(False)
        self._check_later()

    def stop(self) -> None:
        self._is_stopped = True
        if self._timer is not None:
            self._timer.cancel()

    def _check_later(self) -> None:
        if self._timer is None and not self._is_stopped:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(FREEZE_AFTER_SECONDS, self._check, context=Context())

    def _check(self) -> None:
        self._timer = None
        in_background(self._freeze_if_idle())

    async def _freeze_if_idle(self) -> None:
        """A guest that lies about waiting harms only itself."""
        if not self._host_is_quiet():
            self._check_later()
            return
        if not await self._guest_is_waiting():
            return
        # A timer means that something was sent to the guest while it was being asked.
        if self._timer is None and self._host_is_quiet() and not self._is_stopped:
            self.is_frozen = True
            self._machine.set_frozen(True)
        else:
            self._check_later()
