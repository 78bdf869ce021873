"""Closes a session when the application lets go of its sandbox without closing it."""

import weakref

from agent_sandbox._bridge import schedule
from agent_sandbox._sandbox.session import Session


class Handle:
    """Held by each object that the application holds, and by nothing in the core."""

    def __init__(self, session: Session) -> None:
        self.session = session
        weakref.finalize(self, _close, session).atexit = False  # at exit the supervisor sees to it


def _close(session: Session) -> None:
    if not session.closed:
        schedule(session.close)
