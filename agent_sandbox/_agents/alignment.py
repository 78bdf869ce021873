"""Knows which stored state a live sandbox is in, and brings it to another. It runs on the core."""

import logging
import time

from agent_sandbox._agents.deliveries import Deliveries
from agent_sandbox._agents.narrowing import EffectivePolicy
from agent_sandbox._agents.timeline import REWOUND
from agent_sandbox._bridge import in_thread, run_to_completion
from agent_sandbox._checkpoints.page_trees import Damaged
from agent_sandbox._pool.input_sync import InputSync
from agent_sandbox._pool.lease import Lease
from agent_sandbox._rendering.notices import DIVERGED
from agent_sandbox._sandbox import restoring
from agent_sandbox._sandbox.checkpointing import Checkpoints
from agent_sandbox._sandbox.states import State
from agent_sandbox._store.journal import Journal
from agent_sandbox._store.layout import START

logger = logging.getLogger("agent_sandbox")

DELETED = "its conversation was deleted, or expired"
_MAX_CALLS_NAMED = 4
_MAX_LOST_CALLS = 1000
_NOT_STORED = "its state is not in this conversation's store"
_FILES_REFUSED = "its memory could not be used here, and its files could not be put back"
_INPUTS_HIDDEN = "its policy was changed to hide an input"


class Alignment:
    def __init__(
        self, lease: Lease, checkpoints: Checkpoints, journal: Journal, deliveries: Deliveries
    ) -> None:
        self._lease = lease
        self._session = lease.session
        self._checkpoints = checkpoints
        self._conversation = checkpoints.conversation
        self._journal = journal
        self._deliveries = deliveries
        self.state: str | None = START
        self.guest_number = self._current_guest_number
        """Which of the sandbox's guests is in that state."""
        self.lineage: str | None = None
        """That of the sandbox's head in the store, once it has been read."""

    async def go_to(self, state: str, policy: EffectivePolicy) -> None:
        if self._session.state is State.SUSPENDED and self.is_in(state):
            # If it does not come back, the store still has it.
            await self._session.guest()
        if self.is_in(state) and self._has_guest:
            return
        if lost := await self._restore_nearest(state, policy):
            earlier = self._session.state_loss.pending_notice
            self._session.state_loss.set_notice(_lost_calls_notice(lost, earlier))
        # A call that was still running may have delivered files, so this comes after the wait.
        await self._deliveries.load()
        self.set_state(state)

    async def _restore_nearest(self, state: str, policy: EffectivePolicy) -> list[str]:
        """Restore that state, or else the nearest one before it. Returns the calls in between."""
        lost: list[str] = []
        while not self.is_in(state):
            if state == START:
                await self._start_over(None)
                break
            if await self._restore_if_stored(state, policy):
                break
            record = await in_thread(self._journal.call_record, state)
            if record is None or not self._is_own(record.lineage) or len(lost) > _MAX_LOST_CALLS:
                await self._start_over(_NOT_STORED)
                return []
            lost.append(record.summary)
            state = record.parent
        return lost[::-1]

    async def _restore_if_stored(self, state: str, policy: EffectivePolicy) -> bool:
        if not self._conversation.has_id(state):
            return False
        timeout = self._session.config.policy.timeout
        try:
            found = await restoring.wait_for(self._conversation, state, timeout)
            if found is not None:
                await self._restore(found, policy)
        except Damaged:
            logger.warning("A checkpoint is damaged, so an earlier one is used.")
            return False
        return found is not None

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
                self.state = None
            try:
                await restoring.restore_found(self._checkpoints, found, checkpoint.started)
            except restoring.FilesRefused as refused:
                # Every later call would fail in the same way.
                logger.warning("A checkpoint's files could not be put back: %s", refused.error)
                await self._start_over(_FILES_REFUSED)

    async def follow(self, lineage: str) -> bool:
        """Take the head's lineage. If it is a new one, start afresh and return True."""
        was_deleted = self.lineage not in (None, lineage)
        if was_deleted:
            await self._start_over(DELETED)
            self.set_state(START)
            # A write that raced with the deletion can leave a tree whose pages are gone.
            await self._checkpoints.build_on({})
        self.lineage = lineage
        return was_deleted

    async def _start_over(self, loss_reason: str | None) -> None:
        self.state = None
        self._forget_inputs()
        await run_to_completion(self._session.start_over(loss_reason or REWOUND))
        self._session.state_loss.set_notice(None)
        self._session.state_loss.record(loss_reason)

    def _forget_inputs(self) -> None:
        """The next guest may lack some of the caller's inputs, so all are compared again."""
        self._lease.inputs = InputSync(self._session)
        self._session.inputs.take_pending()

    def _is_own(self, lineage: str) -> bool:
        """A history may be forged, and name a checkpoint of another agent in this conversation."""
        return lineage == self.lineage

    def set_state(self, state: str) -> None:
        self.state = state
        self.guest_number = self._current_guest_number

    def is_in(self, state: str) -> bool:
        return self.state == state and self.guest_number == self._current_guest_number

    @property
    def _has_guest(self) -> bool:
        return self._session.state not in (State.NEW, State.LOST)

    @property
    def _current_guest_number(self) -> int:
        """A sandbox that has no guest goes by the number of its next one."""
        return self._session.lifecycle.start_count + (0 if self._has_guest else 1)


def _lost_calls_notice(lost: list[str], also: str | None) -> str:
    named = ", ".join(lost[-_MAX_CALLS_NAMED:])
    if len(lost) > _MAX_CALLS_NAMED:
        named += f", and {len(lost) - _MAX_CALLS_NAMED} before those"
    notice = (
        f"{DIVERGED} What these calls did was lost before it could be stored, and the sandbox is "
        f"as it was before them: {named}."
    )
    return notice if also is None else f"{notice} {also}"
