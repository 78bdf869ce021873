"""One call in a stored sandbox: find its place in the conversation, record it, and run it.

It runs on the core.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, nullcontext, suppress
from functools import partial
from typing import TypeVar, cast

from agent_sandbox._agents.alignment import DELETED, Alignment
from agent_sandbox._agents.call_thread import CallThread
from agent_sandbox._agents.checkpoint_writer import CheckpointWriter, Unstored
from agent_sandbox._agents.deletions import watch_for_deletion
from agent_sandbox._agents.deliveries import Deliveries
from agent_sandbox._agents.placement import Placement, place
from agent_sandbox._agents.routing import StoredName
from agent_sandbox._agents.timeline import Access, note_hand_off
from agent_sandbox._bridge import run_to_completion
from agent_sandbox._checkpoints import keys
from agent_sandbox._checkpoints.page_trees import Damaged
from agent_sandbox._errors import SandboxError
from agent_sandbox._pool.lease import Lease
from agent_sandbox._result import Result
from agent_sandbox._sandbox import restoring
from agent_sandbox._sandbox.checkpointing import Checkpoints
from agent_sandbox._store.journal import CallRecord, Journal, Step
from agent_sandbox._store.layout import START, hashed
from agent_sandbox._store.objects import Release
from agent_sandbox._store.store import Store

logger = logging.getLogger("agent_sandbox")

T = TypeVar("T")

_MAX_SUMMARY_LENGTH = 120
_NEXT_CALL_GOES_BACK = "The next call starts from the state before this one."
_TRIED_BEFORE = (
    "An earlier attempt at this call was cut short. The sandbox is without its effects, but what "
    "it did elsewhere has happened."
)


class StoredTimeline:
    def __init__(
        self, lease: Lease, store: Store, name: StoredName, on_deleted: Callable[[], object]
    ) -> None:
        self.lease = lease
        self._checkpoints = Checkpoints(lease.session, store, name.key)
        self._session = lease.session
        self._on_deleted = on_deleted
        self._conversation = self._checkpoints.conversation
        self._journal = Journal(self._conversation, name.holder)
        self._deliveries = Deliveries(self._conversation, name.holder, lease.session)
        self._writer = CheckpointWriter(
            lease.session, self._checkpoints, self._journal, self._deliveries
        )
        self._alignment = Alignment(lease, self._checkpoints, self._journal, self._deliveries)
        self._lock = asyncio.Lock()
        self._invocation: str | None = None
        self._call_has_read_head = False
        self._session.state_loss.next_call = _NEXT_CALL_GOES_BACK
        watch_for_deletion(self._session, self._journal, self._watched_lineage, self._end)
        # A client that the code made on one worker must still trust the gateway of the next.
        purpose = f"authority/{self._conversation.id}/{hashed(name.holder)}"
        self._session.gateway.authority_seed = partial(keys.signature, purpose.encode())

    async def run(
        self,
        access: Access,
        prepare: Callable[[], Awaitable[None]],
        work: Callable[[], Awaitable[T]],
    ) -> T:
        """`prepare` gives the sandbox its inputs."""
        async with self._turn():
            await self._writer.wait_until_ready()
            if guest := self._session.running_guest:
                # A frozen guest can wake while the call is being recorded.
                guest.expect_request()
            thread = self._new_thread()
            with ExitStack() as unless_run:
                unless_run.callback(thread.end)
                while True:
                    placement = await self._locate(access, thread)
                    if (result := await self._recorded_result(access, placement.step)) is not None:
                        return cast(T, result)
                    await self._alignment.go_to(placement.step.parent, access.policy)
                    await prepare()
                    if access.summary is None:
                        return await work()
                    if await self._begin(access, placement, thread):
                        break
                unless_run.pop_all()
            return await self._change(access, placement, thread, work)

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        async with self._lock:
            try:
                yield
            finally:
                self._call_has_read_head = False

    def _watched_lineage(self) -> str | None:
        """A call that has yet to read the head will see a deletion by itself, and start afresh."""
        is_arriving = self.lease.borrowers and not self._call_has_read_head
        return None if is_arriving else self._alignment.lineage

    def _new_thread(self) -> CallThread:
        return CallThread(self._session.config.policy.timeout + restoring.MAX_WRITE_SECONDS)

    async def _locate(self, access: Access, thread: CallThread) -> Placement:
        recorded = access.recorded_in(access.history.marks)
        if access.is_applications:
            recorded = self._alignment.state
        placement = await thread.run(partial(place, self._journal, access, recorded))
        is_new_run = access.invocation is None or access.invocation != self._invocation
        if placement.is_guess and is_new_run:
            recorded = await access.recorded_earlier()
            if recorded is not None:
                placement = await thread.run(partial(place, self._journal, access, recorded))
        if await self._alignment.follow(placement.position.head.lineage):
            self._on_deleted()
        self._call_has_read_head = True
        return placement

    async def _recorded_result(self, access: Access, step: Step) -> Result | None:
        """The result of this very call, if a framework is making it again."""
        for attempt in reversed(step.attempts):
            with suppress(Damaged):
                found = await restoring.wait_for(
                    self._conversation, attempt.id, self._session.config.policy.timeout
                )
                result = None if found is None else await restoring.result_of(found)
                if result is not None:
                    access.mark(attempt.id, attempt.order)
                    return result
        return None

    async def _begin(self, access: Access, placement: Placement, thread: CallThread) -> bool:
        """Record the call. Returns False if it must be placed again, as another came first."""
        step = placement.step
        # A sandbox that cannot start must not leave a record of a call that never ran.
        await self._session.guest()
        if not self._alignment.is_in(step.parent):
            return False
        record = CallRecord(
            lineage=placement.next_head.lineage,
            parent=step.parent,
            call=access.call_id,
            summary=ascii(" ".join((access.summary or "").split())[:_MAX_SUMMARY_LENGTH]),
        )
        if not placement.goes_by_head:
            return await thread.claim(partial(self._journal.claim, step.id, record))
        position, head, label = placement.position, placement.next_head, access.history.label
        return await thread.claim(partial(self._journal.begin, position, head, record, label))

    async def _change(
        self,
        access: Access,
        placement: Placement,
        thread: CallThread,
        work: Callable[[], Awaitable[T]],
    ) -> T:
        """Run a call that has been recorded. This now owns the thread."""
        step = placement.step
        result = None
        moving = None if placement.goes_by_head else thread.run(partial(self._move_head, placement))

        @asynccontextmanager
        async def without_claim() -> AsyncIterator[None]:
            """A person may take days, and neither another worker nor an exit may wait for that."""
            nonlocal thread
            thread.end()
            try:
                yield
            finally:
                thread = self._new_thread()
                await thread.claim(partial(self._claim_again, step.id))

        self._session.while_paused = without_claim
        try:
            if step.parent == START:
                note_hand_off(self.lease, access)
            if step.attempts:
                self._session.notices.append(_TRIED_BEFORE)
            self._invocation = access.invocation
            access.mark(step.id, step.order)
            outcome = await work()
            if not isinstance(outcome, Result) or not self._has_survived(step):
                return outcome
            result = outcome.model_copy(update={"checkpoint": step.id})
            await self._writer.store_deliveries(placement.next_head.lineage)
            return cast(T, result)
        finally:
            self._session.while_paused = nullcontext
            if self._has_survived(step):
                self._alignment.set_state(step.id)
                replayed = None if access.call_id is None else result
                lineage = placement.next_head.lineage
                state = Unstored(step.id, lineage, replayed, self._alignment.guest_number)
                self._writer.start(state, thread)
            else:
                thread.end()
            # A caller without a history, on any worker, must find this call once it has returned.
            if moving is not None and not moving.done():
                await run_to_completion(asyncio.wait([moving]))

    def _has_survived(self, step: Step) -> bool:
        """Whether the guest in which the call began is still running."""
        return self._session.running_guest is not None and self._alignment.is_in(step.parent)

    def _claim_again(self, state: str) -> Release | None:
        """Without a claim it still goes on, and at worst another worker reports it as lost."""
        try:
            return self._journal.claim_again(state)
        except SandboxError as error:
            logger.error("A resumed call was not noted: %s", error)
            return None

    def _move_head(self, placement: Placement) -> None:
        try:
            self._journal.move_head(placement.position, placement.next_head)
        except SandboxError as error:
            logger.error("A conversation's latest call was not noted: %s", error)

    async def _end(self) -> None:
        self._on_deleted()
        await self.lease.close(DELETED)
