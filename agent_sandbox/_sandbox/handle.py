"""The application's hold on a session."""

import weakref
from collections.abc import Awaitable, Callable
from typing import TypeVar

from agent_sandbox._bridge import schedule
from agent_sandbox._sandbox.provisions import Provisions
from agent_sandbox._sandbox.session import Session

T = TypeVar("T")


class Handle:
    """Held by each object that the application holds. An agent's sandbox has a subclass."""

    def __init__(self, session: Session, provisions: Provisions | None = None) -> None:
        self.session = session
        self.provisions = provisions or Provisions.of(session.config)

    async def change(self, summary: str, work: Callable[[], Awaitable[T]]) -> T:
        """Do something that changes the guest's state."""
        return await work()

    def check_can_restore(self) -> None:
        pass

    async def close(self) -> None:
        await self.session.close()


class OwningHandle(Handle):
    """Closes the session when the application lets go of it, so nothing in the core holds this."""

    def __init__(self, session: Session, provisions: Provisions | None = None) -> None:
        super().__init__(session, provisions)
        finalizer = weakref.finalize(self, _close, session)
        # At exit, the supervisor ends every guest.
        finalizer.atexit = False


def _close(session: Session) -> None:
    if not session.is_closed:
        schedule(session.close)
