"""Freezes a guest in which nothing can happen until the host speaks.

gVisor wakes every 400 µs to tune itself, even with nothing to run. That takes about 3% of a core
for each sandbox, so a hundred idle ones would fill a small host.
"""

import asyncio
from contextvars import Context
from typing import TYPE_CHECKING

from agent_sandbox._bridge import in_background

if TYPE_CHECKING:
    from agent_sandbox._client.guest import Guest

_LOOK_SECONDS = 0.5


class Dozer:
    def __init__(self, guest: "Guest") -> None:
        self._guest = guest
        self._is_dozing = self._was_used = False
        self._timer: asyncio.TimerHandle | None = None
        self.note_use()

    def note_use(self) -> None:
        """Before the guest is sent anything. It need not be waited for."""
        self._was_used = True
        if self._is_dozing:
            self._is_dozing = False
            self._guest.machine.set_frozen(False)
        if self._timer is None:
            self._look_later()

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _look_later(self) -> None:
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(_LOOK_SECONDS, self._look, context=Context())

    def _look(self) -> None:
        self._timer = None
        if self._guest.lost:
            return
        if self._was_used or self._guest.is_in_use:
            self._was_used = self._guest.is_in_use
            self._look_later()
        else:
            in_background(self._doze())

    async def _doze(self) -> None:
        """A guest that lies about being still harms only itself."""
        guest = self._guest
        if guest.is_in_use or not (guest.is_paused or await guest.says_it_is_still()):
            return
        if not (self._was_used or guest.is_in_use):
            self._is_dozing = True
            guest.machine.set_frozen(True)
