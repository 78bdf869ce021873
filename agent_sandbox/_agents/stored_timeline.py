"""One call in a stored sandbox: find its place in the conversation, record it, and run it.

It runs on the core.
"""

import asyncio
import hashlib
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar, cast

from agent_sandbox._agents.alignment import Alignment
from agent_sandbox._agents.checkpoint_writer import CheckpointWriter, Unstored, holding_up_exit
from agent_sandbox._agents.deletions import watch_for_deletion
from agent_sandbox._agents.deliveries import Deliveries
from agent_sandbox._agents.routing import StoredName
from agent_sandbox._agents.timeline import UNKNOWN_STATE, Access, note_hand_off
from agent_sandbox._bridge import in_background, in_thread, run_to_completion
from agent_sandbox._checkpoints import keys
from agent_sandbox._checkpoints.page_trees import Damaged
from agent_sandbox._client.state_loss import NEXT_CALL_IS_FRESH
from agent_sandbox._errors import SandboxError
from agent_sandbox._pool.lease import Lease
from agent_sandbox._result import Result
from agent_sandbox._sandbox import restoring
from agent_sandbox._sandbox.checkpointing import Checkpoints
from agent_sandbox._store.journal import CallRecord, Head, Journal, Position, Step, Tool
from agent_sandbox._store.layout import START, hashed
from agent_sandbox._store.objects import Release
from agent_sandbox._store.store import Store

logger = logging.getLogger("agent_sandbox")

T = TypeVar("T")

_MAX_SUMMARY_LENGTH = 120
_DELETED = "its conversation was deleted, or expired"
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
        watch_for_deletion(self._session, self._journal, lambda: self._alignment.lineage, self._end)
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
        async with self._lock:
            await self._writer.wait_until_ready()
            while True:
                position, step = await self._locate(access)
                if (recorded := await self._recorded_result(access, step)) is not None:
                    return cast(T, recorded)
                await self._alignment.go_to(step.parent, access.policy)
                await prepare()
                if access.summary is None:
                    return await work()
                # A call that a mark placed does not go by the head, so it need not wait for that.
                is_placed = step.parent == access.recorded_in(access.history.marks)
                defers_head = is_placed and access.history.label is None
                release = await self._begin(access, position, step, defers_head)
                if release is not None:
                    break
            moving = in_background(self._move_head(access, position, step)) if defers_head else None
            try:
                return await self._change(access, step, release, work)
            finally:
                if moving is not None and not moving.done():
                    await run_to_completion(asyncio.wait([moving]))

    async def _locate(self, access: Access) -> tuple[Position, Step]:
        """Find the state that the call starts from, and the id of the one that it will leave."""
        recorded = access.recorded_in(access.history.marks)
        position, step, is_guess = await in_thread(self._read_journal, access, recorded)
        is_new_run = access.invocation is None or access.invocation != self._invocation
        if is_guess and is_new_run and (recorded := await access.recorded_earlier()) is not None:
            position, step, _ = await in_thread(self._read_journal, access, recorded)
        if self._alignment.lineage not in (None, position.head.lineage):
            await self._alignment.start_over(_DELETED)
            self._alignment.set_state(START)
            self._on_deleted()
        self._alignment.lineage = position.head.lineage
        return position, step

    def _read_journal(self, access: Access, recorded: str | None) -> tuple[Position, Step, bool]:
        """Also returns whether the latest state merely stands in for a recorded one. Blocks."""
        history = access.history
        position = self._journal.position(Tool(access.tool, access.digest, access.turn))
        head = position.head
        is_guess = False
        if head.marked != START and head.source != hashed(history.source):
            recorded = head.latest
        if recorded is None and history.labels:
            recorded = self._journal.labelled(head.lineage, history.labels)
            if recorded is None and head.latest == START:
                recorded = UNKNOWN_STATE
        if recorded is None:
            is_guess = head.marked != START
        if recorded is None or recorded == head.marked:
            recorded = head.latest
        if recorded != START and not self._conversation.has_id(recorded):
            recorded = UNKNOWN_STATE
        step = self._journal.next_step(head.lineage, recorded, history.batch, _call_id(access))
        if step.parent == head.marked and not step.attempts:
            # A call without a mark may have come between two of this batch.
            step = step._replace(parent=head.latest)
        return position, step, is_guess and step.order == 0

    async def _recorded_result(self, access: Access, step: Step) -> Result | None:
        """The result of this very call, if a framework is making it again."""
        for state, order in reversed(step.attempts):
            with suppress(Damaged):
                found = await restoring.wait_for(
                    self._conversation, state, self._session.config.policy.timeout
                )
                result = None if found is None else await restoring.result_of(found)
                if result is not None:
                    access.mark(state, order)
                    return result
        return None

    async def _begin(
        self, access: Access, position: Position, step: Step, defers_head: bool
    ) -> Release | None:
        """Record the call. Returns None if another worker has recorded one meanwhile."""
        # A sandbox that cannot start must not leave a record of a call that never ran.
        await self._session.guest()
        if not self._alignment.is_in(step.parent):
            return None
        record = CallRecord(
            lineage=position.head.lineage,
            parent=step.parent,
            call=_call_id(access),
            summary=ascii(" ".join((access.summary or "").split())[:_MAX_SUMMARY_LENGTH]),
        )
        if defers_head:
            write = partial(self._journal.claim, step.id, record)
        else:
            head = _moved(position.head, access, step)
            write = partial(self._journal.begin, position, head, record, access.history.label)
        beginning = in_background(in_thread(write))
        try:
            return await asyncio.shield(beginning)
        except asyncio.CancelledError:
            beginning.add_done_callback(_release_claim)
            raise

    async def _move_head(self, access: Access, position: Position, step: Step) -> None:
        try:
            await in_thread(self._journal.move_head, position, _moved(position.head, access, step))
        except SandboxError as error:
            logger.error("A conversation's latest call was not noted: %s", error)

    async def _change(
        self, access: Access, step: Step, release: Release, work: Callable[[], Awaitable[T]]
    ) -> T:
        result = None
        release = holding_up_exit(release)
        try:
            if step.parent == START:
                note_hand_off(self.lease, access)
            if step.attempts:
                self._session.notices.append(_TRIED_BEFORE)
            self._invocation = access.invocation
            access.mark(step.id, step.order)
            outcome = await work()
            if not isinstance(outcome, Result):
                return outcome
            result = _with_checkpoint(outcome, step.id, self._alignment.is_in(step.parent))
            return cast(T, result)
        finally:
            if self._alignment.is_in(step.parent):
                self._alignment.set_state(step.id)
                replayed = None if _call_id(access) is None else result
                state = Unstored(
                    step.id, self._alignment.lineage or "", replayed, self._alignment.guest_number
                )
                self._writer.start(state, release)
            else:
                release()

    async def _end(self) -> None:
        self._on_deleted()
        await self.lease.close(_DELETED)


def _moved(head: Head, access: Access, step: Step) -> Head:
    changes: dict[str, object] = {"digest": access.digest, "turn": access.turn}
    changes |= {"latest": step.id, "tools": sorted({*head.tools, access.tool})}
    if access.can_be_recorded:
        changes |= {"marked": step.id, "source": hashed(access.history.source)}
    elif step.order == 0 and step.parent != head.latest:
        # The conversation has gone back, and will go on showing that state after this call.
        changes["marked"] = step.parent
    return head.model_copy(update=changes)


def _call_id(access: Access) -> str | None:
    """What is equal only where a framework makes the same call again."""
    if access.history.call is None or access.history.batch is None or not access.gives_result:
        return None
    return hashlib.sha256(ascii((access.history.call, access.summary)).encode()).hexdigest()


def _with_checkpoint(result: Result, state: str, has_survived: bool) -> Result:
    if has_survived:
        return result.model_copy(update={"checkpoint": state})
    if result.error is None:
        return result
    message = result.error.message.replace(NEXT_CALL_IS_FRESH, _NEXT_CALL_GOES_BACK)
    return result.model_copy(update={"error": result.error.model_copy(update={"message": message})})


def _release_claim(beginning: asyncio.Task[Release | None]) -> None:
    if not beginning.cancelled() and beginning.exception() is None:
        release = beginning.result()
        if release is not None:
            release()
