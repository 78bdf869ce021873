"""Moves a pool's idle sandboxes to disk, one at a time and within a quota."""

import asyncio
import logging

from agent_sandbox._cache.pruning import gibibytes
from agent_sandbox._errors import SandboxError
from agent_sandbox._policy import MIB
from agent_sandbox._sandbox.session import Session
from agent_sandbox._sandbox.states import State

logger = logging.getLogger("agent_sandbox")

_QUOTA_VARIABLE = "AGENT_SANDBOX_SUSPEND_GB"


class Suspender:
    def __init__(self) -> None:
        self._quota_bytes = gibibytes(_QUOTA_VARIABLE, 10)
        self._sizes: dict[Session, int] = {}
        self._used_bytes = 0
        self._lock = asyncio.Lock()
        self._has_warned = False

    def can_suspend(self, session: Session) -> bool:
        if not session.can_suspend:
            return False
        if not self._fits(session):
            self._release_resumed()
        if self._fits(session):
            return True
        if self._quota_bytes:
            self._warn(f"the suspended ones have used up {_QUOTA_VARIABLE}")
        return False

    async def suspend(self, session: Session, use_count: int) -> bool:
        """Suspend a sandbox, unless it has been used since its activity showed `use_count`.

        Returns False only for a real failure, which leaves the sandbox as it was. An attempt that
        a call interrupted says nothing about the next attempt, so it is not a failure.
        """
        async with self._lock:
            if session.activity.use_count != use_count or not self.can_suspend(session):
                return True
            try:
                size = await session.suspend()
            except (SandboxError, OSError) as error:
                if session.is_closed or session.activity.use_count != use_count:
                    return True
                self._warn(str(error))
                return False
            if size is not None and not session.is_closed:
                self.release(session)
                self._sizes[session] = size
                self._used_bytes += size
            return True

    def release(self, session: Session) -> None:
        """Give back a sandbox's share of the quota."""
        self._used_bytes -= self._sizes.pop(session, 0)

    def _fits(self, session: Session) -> bool:
        return self._used_bytes + session.config.policy.memory_mb * MIB <= self._quota_bytes

    def _release_resumed(self) -> None:
        """A sandbox resumes without telling the pool, so this looks when the quota is short."""
        for session in list(self._sizes):
            if session.state is not State.SUSPENDED:
                self.release(session)

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("An idle sandbox could not be moved to disk: %s", reason)
