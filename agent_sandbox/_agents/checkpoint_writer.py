"""Stores a tool's checkpoints after its replies, while the model thinks. It runs on the core."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

from agent_sandbox._agents.call_thread import CallThread
from agent_sandbox._agents.deliveries import Deliveries
from agent_sandbox._bridge import in_thread, run_to_completion
from agent_sandbox._client.guest import Guest, GuestRefused
from agent_sandbox._errors import SandboxError
from agent_sandbox._protocol.messages import WarmUpInterpreter
from agent_sandbox._result import Result
from agent_sandbox._sandbox.checkpointing import Capture, Checkpoints
from agent_sandbox._sandbox.session import Session
from agent_sandbox._sandbox.states import State
from agent_sandbox._store import retention
from agent_sandbox._store.journal import Journal

logger = logging.getLogger("agent_sandbox")

# The reply is on its way to the caller meanwhile, and a capture would compete with it.
_DELAY_SECONDS = 0.02
# Each capture that waits to be written takes as much disk as the guest's memory.
_MAX_WAITING = 1


class Unstored(NamedTuple):
    """A state that the live sandbox is in, and the store does not have yet."""

    id: str
    lineage: str
    result: Result | None
    guest_number: int


class CheckpointWriter:
    def __init__(
        self, session: Session, checkpoints: Checkpoints, journal: Journal, deliveries: Deliveries
    ) -> None:
        self._session = session
        self._checkpoints = checkpoints
        self._journal = journal
        self._deliveries = deliveries
        self._captured = asyncio.Event()
        self._captured.set()
        self._writes: list[asyncio.Task[None]] = []
        self._latest: str | None = None
        self._failed: Unstored | None = None

    def start(self, state: Unstored, thread: CallThread) -> None:
        """Call this as the call ends, with its guest running. It ends the call's thread."""
        guest = self._session.running_guest
        assert guest is not None
        self._latest = state.id
        self._failed = None
        self._captured.clear()
        in_use = ExitStack()
        in_use.enter_context(self._session.activity)
        task = self._session.lifecycle.before_closing(self._store(state, guest, in_use, thread))
        self._writes.append(task)
        task.add_done_callback(self._writes.remove)

    async def wait_until_ready(self) -> None:
        """Return once the guest may be changed. Raises if its state could not be stored."""
        await self._captured.wait()
        while len(self._writes) > _MAX_WAITING:
            await asyncio.wait([self._writes[0]])
        if (failed := self._failed) is not None:
            await asyncio.shield(self._session.lifecycle.before_closing(self._retry(failed)))

    async def store_deliveries(self, lineage: str) -> None:
        """Call this before the reply: a worker that goes back does not wait for its checkpoint."""
        if (write := self._deliveries.pending_write()) is not None:
            # The checkpoint's write tries again, and reports a fault.
            with suppress(SandboxError):
                await run_to_completion(in_thread(self._begin_write, lineage, write))

    async def _store(
        self, state: Unstored, guest: Guest, in_use: ExitStack, thread: CallThread
    ) -> None:
        try:
            with in_use:
                in_use.callback(self._captured.set)
                await asyncio.sleep(_DELAY_SECONDS)
                capture = await self._checkpoints.capture(guest, state.id, state.lineage)
                if capture.has_memory and guest is self._session.running_guest:
                    await _warm_up(guest)
            await self._write(state, capture)
        except Exception as error:
            logger.error("A checkpoint was not stored: %s", error)
            if state.id == self._latest:
                self._failed = state
        finally:
            await thread.end()

    async def _retry(self, state: Unstored) -> None:
        self._captured.clear()
        try:
            if self._session.state is State.SUSPENDED:
                await self._session.guest()
            guest = self._session.running_guest
            if guest is not None and self._session.lifecycle.start_count == state.guest_number:
                capture = await self._checkpoints.capture(guest, state.id, state.lineage)
                await self._write(state, capture)
            self._failed = None
        finally:
            self._captured.set()

    async def _write(self, state: Unstored, capture: Capture) -> None:
        is_wanted = partial(self._begin_write, state.lineage, self._deliveries.pending_write())
        try:
            await self._checkpoints.write(capture, state.result, is_wanted=is_wanted)
        finally:
            await in_thread(self._remove_if_deleted, state.lineage)

    def _begin_write(self, lineage: str, store_deliveries: Callable[[], None] | None) -> bool:
        """False after a deletion. If the key is in use again, nothing would remove this write."""
        if not self._journal.has_lineage(lineage):
            return False
        if store_deliveries is not None:
            store_deliveries()
        return True

    def _remove_if_deleted(self, lineage: str) -> None:
        """Its conversation may have been deleted during the write."""
        if not self._journal.has_lineage(lineage):
            retention.delete_leftovers(self._journal.conversation)


async def _warm_up(guest: Guest) -> None:
    """After a snapshot gVisor maps each page anew, which would double the time of the next call."""
    # The capture is whole, whatever becomes of the guest now.
    with suppress(SandboxError, GuestRefused):
        await guest.ask(WarmUpInterpreter())
