"""Closes a session when the application lets go of its sandbox without closing it."""

import weakref

from agent_sandbox._bridge import schedule
from agent_sandbox._sandbox.session import Session


class Handle:
    """Held by each object that the application holds, and by nothing in the core."""

    def __init__(self, session: Session) -> None:
        self.session = session
        finalizer = weakref.finalize(self, _close, session)
        # At exit, the supervisor ends every guest.
        finalizer.atexit = False


def _close(session: Session) -> None:
    if not session.is_closed:
        schedule(session.close)
