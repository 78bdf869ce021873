"""How far a call's code has come, so that no replay of its step starts that code again.

A bookmark is the id of a waiter that is never woken. A stored Context holds its waiters even if
its state is typed, and LlamaIndex adds them together with the question.
"""

import json
from typing import NamedTuple

from workflows.events import Event

from agent_sandbox.integrations._llamaindex import _compat

# Applications store Contexts, so this form must stay readable.
_PREFIX = "agent_sandbox_bookmark:1"


class Bookmark(NamedTuple):
    """`token` is that of the program's pause, or empty once the program has ended."""

    token: str
    calls_made: str
    is_tools_own: bool = False


def add(call: str, bookmark: Bookmark, never_sent: type[Event]) -> None:
    _compat.add_idle_waiter(f"{_PREFIX}:{call}:{json.dumps(bookmark)}", never_sent)


def latest(call: str) -> Bookmark | None:
    """This also has the call's bookmarks removed when the step completes."""
    start = f"{_PREFIX}:{call}:"
    waiter_ids = [waiter_id for waiter_id in _compat.waiters() if waiter_id.startswith(start)]
    for waiter_id in waiter_ids:
        _compat.delete_waiter_at_end(waiter_id)
    return Bookmark(*json.loads(waiter_ids[-1].removeprefix(start))) if waiter_ids else None
