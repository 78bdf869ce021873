"""Brings a sandbox to the state that its conversation records, and stores the state after a call.

It runs on the core.
"""

import asyncio
import hashlib
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar, cast

from agent_sandbox._agents.checkpoint_writer import CheckpointWriter, Unstored
from agent_sandbox._agents.deliveries import Deliveries
from agent_sandbox._agents.narrowing import EffectivePolicy
from agent_sandbox._agents.routing import StoredName
from agent_sandbox._agents.timeline import REWOUND, UNKNOWN_STATE, Access, note_hand_off
from agent_sandbox._bridge import in_background, in_thread, run_to_completion
from agent_sandbox._checkpoints import keys
from agent_sandbox._checkpoints.page_trees import Damaged
from agent_sandbox._client.state_loss import NEXT_CALL_IS_FRESH
from agent_sandbox._errors import SandboxError
from agent_sandbox._pool.input_sync import InputSync
from agent_sandbox._pool.leases import Lease
from agent_sandbox._rendering.notices import DIVERGED
from agent_sandbox._result import Result
from agent_sandbox._sandbox import restoring
from agent_sandbox._sandbox.checkpointing import Checkpoints
from agent_sandbox._sandbox.states import State
from agent_sandbox._store.journal import CallRecord, Journal, Position, Step, Tool
from agent_sandbox._store.layout import START, hashed
from agent_sandbox._store.objects import Release
from agent_sandbox._store.store import Store, on_deletion

logger = logging.getLogger("agent_sandbox")

T = TypeVar("T")

_MAX_SUMMARY_LENGTH = 120
_MAX_CALLS_NAMED = 4
_MAX_LOST_CALLS = 1000
_DELETED = "its conversation was deleted, or expired"
_NOT_STORED = "its state is not in this conversation's store"
_INPUTS_HIDDEN = "its policy was changed to hide an input"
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
        self._lock = asyncio.Lock()
        self._lineage: str | None = None
        self._invocation: str | None = None
        self._state: str | None = START
        self._guest_number = self._current_guest_number
        """Which of the sandbox's guests is in that state."""
        self._watch_for_deletion(store)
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
                await self._go_to(step.parent, access.policy)
                await prepare()
                if access.summary is None:
                    return await work()
                release = await self._begin(access, position, step)
                if release is not None:
                    return await self._change(access, step, release, work)

    async def _locate(self, access: Access) -> tuple[Position, Step]:
        """Find the state that the call starts from, and the id of the one that it will leave."""
        recorded = access.recorded_in(access.history.marks)
        position, step, is_guess = await in_thread(self._read_journal, access, recorded)
        is_new_run = access.invocation is None or access.invocation != self._invocation
        if is_guess and is_new_run and (recorded := await access.recorded_earlier()) is not None:
            position, step, _ = await in_thread(self._read_journal, access, recorded)
        if self._lineage not in (None, position.head.lineage):
            await self._start_over(_DELETED)
            self._set_state(START)
            self._on_deleted()
        self._lineage = position.head.lineage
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
        step = self._journal.next_step(head.lineage, recorded, history.batch, _call_id(access))
        return position, step, is_guess and step.order == 0

    async def _recorded_result(self, access: Access, step: Step) -> Result | None:
        """The result of this very call, if a framework is making it again."""
        for state, order in reversed(step.attempts):
            with suppress(Damaged):
                found = await restoring.wait_for(self._conversation, state, self._call_seconds)
                result = None if found is None else await restoring.result_of(found)
                if result is not None:
                    access.mark(state, order)
                    return result
        return None

    async def _go_to(self, state: str, policy: EffectivePolicy) -> None:
        if self._session.state is State.SUSPENDED and self._is_in(state):
            # If it does not come back, the store still has it.
            await self._session.guest()
        if self._is_in(state) and self._has_guest:
            return
        if lost := await self._restore_nearest(state, policy):
            earlier = self._session.state_loss.pending_notice
            self._session.state_loss.set_notice(_lost_calls_notice(lost, earlier))
        # This is written with a checkpoint, so it is read only after the wait for that.
        await self._deliveries.load()
        self._set_state(state)

    async def _restore_nearest(self, state: str, policy: EffectivePolicy) -> list[str]:
        """Restore that state, or else the nearest one before it. Returns the calls in between."""
        lost: list[str] = []
        while not self._is_in(state):
            if state == START:
                await self._start_over(None)
                break
            record = await in_thread(self._journal.call_record, state)
            if record is None or not self._is_own(record.lineage) or len(lost) > _MAX_LOST_CALLS:
                await self._start_over(_NOT_STORED)
                return []
            try:
                found = await restoring.wait_for(self._conversation, state, self._call_seconds)
                if found is not None:
                    await self._restore(found, policy)
                    break
            except Damaged:
                logger.warning("A checkpoint is damaged, so an earlier one is used.")
            lost.append(record.summary)
            state = record.parent
        return lost[::-1]

    async def _restore(self, found: restoring.Found, policy: EffectivePolicy) -> None:
        checkpoint = found.checkpoint
        lifetime = self._session.config.policy.max_lifetime
        if not self._is_own(checkpoint.lineage):
            await self._start_over(_NOT_STORED)
        elif not all(map(policy.shows, checkpoint.input_versions)):
            await self._start_over(_INPUTS_HIDDEN)
        elif lifetime is not None and time.time() - checkpoint.started >= lifetime:
            await self._start_over(f"it reached its max_lifetime of {lifetime:g} s")
        else:
            self._forget_inputs()
            if not self._has_guest:
                # Its next guest is no longer an empty one, even if this call is cancelled.
                self._state = None
            await restoring.restore_found(self._checkpoints, found, checkpoint.started)

    async def _start_over(self, loss_reason: str | None) -> None:
        self._state = None
        self._forget_inputs()
        await run_to_completion(self._session.start_over(loss_reason or REWOUND))
        self._session.state_loss.set_notice(None)
        self._session.state_loss.record(loss_reason)

    def _forget_inputs(self) -> None:
        """The next guest may lack some of the caller's inputs, so all are compared again."""
        self.lease.inputs = InputSync(self._session)
        self._session.inputs.take_pending()

    async def _begin(self, access: Access, position: Position, step: Step) -> Release | None:
        """Record the call. Returns None if another worker has recorded one meanwhile."""
        # A sandbox that cannot start must not leave a record of a call that never ran.
        await self._session.guest()
        if not self._is_in(step.parent):
            return None
        beginning = in_background(in_thread(self._write_journal, access, position, step))
        try:
            return await asyncio.shield(beginning)
        except asyncio.CancelledError:
            beginning.add_done_callback(_release_claim)
            raise

    def _write_journal(self, access: Access, position: Position, step: Step) -> Release | None:
        head = position.head
        changes: dict[str, object] = {"digest": access.digest, "turn": access.turn}
        changes |= {"latest": step.id, "tools": sorted({*head.tools, access.tool})}
        if access.can_be_recorded:
            changes |= {"marked": step.id, "source": hashed(access.history.source)}
        record = CallRecord(
            lineage=head.lineage,
            parent=step.parent,
            call=_call_id(access),
            summary=ascii(" ".join((access.summary or "").split())[:_MAX_SUMMARY_LENGTH]),
        )
        moved = head.model_copy(update=changes)
        return self._journal.begin(position, moved, record, access.history.label)

    async def _change(
        self, access: Access, step: Step, release: Release, work: Callable[[], Awaitable[T]]
    ) -> T:
        result = None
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
            result = _with_checkpoint(outcome, step.id, self._is_in(step.parent))
            return cast(T, result)
        finally:
            if self._is_in(step.parent):
                self._set_state(step.id)
                replayed = None if _call_id(access) is None else result
                state = Unstored(step.id, self._lineage or "", replayed, self._guest_number)
                self._writer.start(state, release)
            else:
                release()

    def _is_own(self, lineage: str) -> bool:
        """A history may be forged, and name a checkpoint of another agent in this conversation."""
        return lineage == self._lineage

    def _set_state(self, state: str) -> None:
        self._state = state
        self._guest_number = self._current_guest_number

    def _is_in(self, state: str) -> bool:
        return self._state == state and self._guest_number == self._current_guest_number

    @property
    def _has_guest(self) -> bool:
        return self._session.state not in (State.NEW, State.LOST)

    @property
    def _current_guest_number(self) -> int:
        """A sandbox that has no guest goes by the number of its next one."""
        return self._session.lifecycle.start_count + (0 if self._has_guest else 1)

    @property
    def _call_seconds(self) -> float:
        return self._session.config.policy.timeout

    def _watch_for_deletion(self, store: Store) -> None:
        key = (store.location, self._conversation.id)
        on_deletion[key].add(self._end)
        polling = in_background(self._poll_for_deletion())

        def stop() -> None:
            polling.cancel()
            on_deletion[key].discard(self._end)
            if not on_deletion[key]:
                del on_deletion[key]

        self._session.on_close(stop)

    async def _poll_for_deletion(self) -> None:
        while True:
            await asyncio.sleep(self._conversation.objects.poll_seconds)
            lineage = self._lineage
            # A store that cannot be reached is for the next call to report.
            with suppress(SandboxError):
                is_gone = lineage and not await in_thread(self._journal.has_lineage, lineage)
                if is_gone and not self._lock.locked() and self._lineage == lineage:
                    await self._end()
                    return

    async def _end(self) -> None:
        self._on_deleted()
        await self.lease.leases.close_lease(self.lease, _DELETED)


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


def _lost_calls_notice(lost: list[str], also: str | None) -> str:
    named = ", ".join(lost[-_MAX_CALLS_NAMED:])
    if len(lost) > _MAX_CALLS_NAMED:
        named += f", and {len(lost) - _MAX_CALLS_NAMED} before those"
    notice = (
        f"{DIVERGED} What these calls did was lost before it could be stored, and the sandbox is "
        f"as it was before them: {named}."
    )
    return notice if also is None else f"{notice} {also}"


def _release_claim(beginning: asyncio.Task[Release | None]) -> None:
    if not beginning.cancelled() and beginning.exception() is None:
        release = beginning.result()
        if release is not None:
            release()
