"""Asks a guest about its background jobs, which a suspension would stop. Runs on the core."""

from contextlib import suppress

from agent_sandbox._client.guest import GuestRefused
from agent_sandbox._errors import SandboxError
from agent_sandbox._sandbox.session import Session
from agent_sandbox._sandbox.states import State

_JOB_WAS_STOPPED = (
    "A background job stood still until this call, as its sandbox was suspended: {reason}. "
    "It is running again."
)


class JobCheck:
    """A guest can report a job for ever, so that only delays an eviction or a timeout."""

    def __init__(self, session: Session) -> None:
        self.has_jobs = False
        """What the guest said when it was last about to be suspended."""
        self._session = session

    async def delays_suspension(self, *, is_eviction: bool, idle_timeout: float) -> bool:
        had_jobs = self.has_jobs
        self.has_jobs = False
        if guest := self._session.running_guest:
            with suppress(SandboxError, GuestRefused):
                self.has_jobs = await guest.has_jobs()
        if is_eviction:
            # The pool chooses again with what it now knows.
            return self.has_jobs and not had_jobs
        return self.has_jobs and self._session.activity.idle_seconds < idle_timeout

    def note_if_stopped(self, *, is_eviction: bool) -> None:
        """Call this after an attempt at suspension, so that the next result tells of the pause."""
        if self.has_jobs and self._session.state is State.SUSPENDED:
            reason = "the pool was full" if is_eviction else "no call came for too long"
            self._session.notices.append(_JOB_WAS_STOPPED.format(reason=reason))
