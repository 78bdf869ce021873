"""An agent's sandbox in the application's hands. The pool still owns it."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from agent_sandbox._agents.history import History
from agent_sandbox._agents.timeline import Access, Timeline
from agent_sandbox._errors import InvalidArgumentError
from agent_sandbox._pool.lease import Lease
from agent_sandbox._pool.leases import Leases
from agent_sandbox._sandbox.handle import Handle
from agent_sandbox._sandbox.provisions import Provisions

if TYPE_CHECKING:
    from agent_sandbox._agents.stored_timeline import StoredTimeline

T = TypeVar("T")


class Loan(Handle):
    """One agent's sandbox, as its latest call left it.

    Attributes:
        agent: The agent's name.
        keys: Those of the scopes around that call.
    """

    def __init__(
        self,
        leases: Leases,
        lease: Lease,
        timeline: "Timeline | StoredTimeline",
        access: Access,
        provisions: Provisions,
        agent: str,
        keys: tuple[str, ...],
    ) -> None:
        super().__init__(lease.session, replace(provisions, ask=None))
        self.agent = agent
        self.keys = keys
        self._leases = leases
        self._lease = lease
        self._timeline = timeline
        # A history's callbacks refer to the whole of a framework's run, which must not be kept.
        history = History(source=access.history.source)
        self._access = replace(access, history=history, gives_result=False, is_applications=True)

    async def change(self, summary: str, work: Callable[[], Awaitable[T]]) -> T:
        """With a store, the change gets a checkpoint, so that the next worker has it too."""
        self.session.check_open()
        # A call that is waiting for this gets a checkpoint itself, when it ends.
        if self.session.interpreter_lock.is_held_for_caller() or isinstance(
            self._timeline, Timeline
        ):
            return await work()
        async with self._leases.hold(self._lease):
            return await self._timeline.run(replace(self._access, summary=summary), _nothing, work)

    def check_can_restore(self) -> None:
        raise InvalidArgumentError(
            "An agent's sandbox follows its conversation, so it cannot be restored. Go back in "
            "the conversation, or restore a `fork()` of it."
        )

    async def close(self) -> None:
        await self._lease.close("the application closed it")


async def _nothing() -> None:
    pass
