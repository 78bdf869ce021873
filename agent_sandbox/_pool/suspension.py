"""Moves a pool's idle sandboxes to disk, one at a time and within a quota."""

import asyncio
import logging
import time

from agent_sandbox._cache.pruning import gibibytes
from agent_sandbox._errors import SandboxError
from agent_sandbox._policy import MIB
from agent_sandbox._sandbox.session import Session

logger = logging.getLogger("agent_sandbox")

_QUOTA_VARIABLE = "AGENT_SANDBOX_SUSPEND_GB"


def idle_seconds(session: Session, last_call: float) -> float:
    """A sandbox with an open process or forward is in use, whether or not it is called."""
    guest = session.running_guest
    if session.has_forwards or (guest and guest.channel.own_streams_in_use):
        return 0.0
    if session.audit_log.operations_under_way:  # its guest is chosen, and waits for a slow sink
        return 0.0
    return time.monotonic() - max(last_call, guest.last_used if guest else 0.0)


class Suspender:
    def __init__(self) -> None:
        self._quota = gibibytes(_QUOTA_VARIABLE, 10)
        self._sizes: dict[Session, int] = {}
        self._turn = asyncio.Lock()
        self._has_warned = False

    def can_suspend(self, session: Session) -> bool:
        """Not while the guest has a connection out, which that would cut."""
        guest = session.running_guest
        if guest is None or guest.channel.peer_streams or not idle_seconds(session, 0.0):
            return False
        if "snapshots" in session.template.backend.lacks:
            return False
        self._sizes = {
            s: size for s, size in self._sizes.items() if s.is_suspended and not s.closed
        }
        fits = sum(self._sizes.values()) + session.config.policy.memory_mb * MIB <= self._quota
        if not fits and self._quota:
            self._warn(f"the suspended ones have used up {_QUOTA_VARIABLE}")
        return fits

    async def suspend(self, session: Session) -> None:
        """Where that fails, the sandbox stays as it was."""
        guest = session.running_guest
        last_used = guest and guest.last_used
        async with self._turn:
            if guest is None or guest.last_used != last_used or not self.can_suspend(session):
                return
            try:
                if (size := await session.suspend()) is not None:
                    self._sizes[session] = size
            except (SandboxError, OSError) as error:
                if not session.closed:
                    self._warn(str(error))

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("An idle sandbox could not be moved to disk: %s", reason)
