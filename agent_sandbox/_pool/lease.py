"""A sandbox in a pool, and what the pool knows of it. It belongs to the core loop."""

import asyncio
import time
from collections.abc import Callable, Hashable

from agent_sandbox._pool.input_sync import InputSync
from agent_sandbox._pool.jobs import JobCheck
from agent_sandbox._pool.request import LeaseRequest
from agent_sandbox._sandbox.session import Session


class Lease:
    def __init__(
        self,
        session: Session,
        request: LeaseRequest,
        unregister: Callable[["Lease", str | None], None],
    ) -> None:
        self.session = session
        self.request = request
        """The latest request that it served."""
        self.inputs = InputSync(session)
        self.jobs = JobCheck(session)
        self.generations: dict[Hashable, str] = {}
        """For each family that it has served, the latest generation."""
        self.roles: set[Hashable] = set()
        self.keyed_at = time.monotonic()
        """When it got its present key."""
        self.borrowers = 0
        self.close_after_use = False
        """Set this to have the sandbox closed when its last borrower returns it."""
        self.is_detached = False
        """The application owns it. It keeps its capacity, and is never evicted or expired."""
        self.timer: asyncio.TimerHandle | None = None
        self.suspension: asyncio.Task[None] | None = None
        self.failed_eviction: int | None = None
        """The sandbox's use count when it last could not be suspended to free capacity."""
        self._unregister = unregister

    @property
    def has_active_holder(self) -> bool:
        return self.request.holder is not None and self.request.holder.is_active

    def unregister(self, loss_reason: str | None) -> None:
        """From now on its key gets a new sandbox, which reports `loss_reason`."""
        self._unregister(self, loss_reason)

    def close(self, loss_reason: str | None) -> asyncio.Future[None]:
        self.unregister(loss_reason)
        return asyncio.shield(self.session.start_closing(loss_reason))
