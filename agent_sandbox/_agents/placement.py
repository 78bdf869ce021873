"""Decides which stored state a call starts from, and what the head says after it. This blocks."""

from typing import NamedTuple

from agent_sandbox._agents.timeline import UNKNOWN_STATE, Access
from agent_sandbox._store.journal import Head, Journal, Position, Step, Tool
from agent_sandbox._store.layout import START, hashed


class Placement(NamedTuple):
    """Where one call goes.

    Attributes:
        position: The head as it was read.
        next_head: The head once the call is recorded.
        is_guess: The latest state merely stands in for one that the history may be hiding.
        goes_by_head: The call may run only if it moves the head from `position`. One that a mark
            placed runs wherever the head stands.
    """

    position: Position
    step: Step
    next_head: Head
    is_guess: bool
    goes_by_head: bool


def place(journal: Journal, access: Access, recorded: str | None) -> Placement:
    """`recorded` is the state that the history's marks name, if they name one."""
    history = access.history
    position = journal.position(Tool(access.tool, access.digest, access.turn))
    head = position.head
    shown = _shown_state(journal, access, head, recorded)
    start = head.latest if shown is None else shown
    step = journal.next_step(head.lineage, start, history.batch, access.call_id)
    if step.parent == head.marked:
        # The calls since that one left no mark, and must not be undone.
        step = step._replace(parent=head.latest)
    elif step.parent != head.latest and step.attempts and step.attempts[-1].order == step.order - 1:
        # The head has moved on to the earlier attempt, which alone still knows of such calls.
        step = step._replace(parent=step.attempts[-1].parent)
    return Placement(
        position,
        step,
        _moved(head, access, step),
        is_guess=shown is None and head.marked != START and step.order == 0,
        goes_by_head=step.parent != recorded or history.label is not None,
    )


def _shown_state(journal: Journal, access: Access, head: Head, recorded: str | None) -> str | None:
    """The state after the last call that the history shows. None if it shows none."""
    history = access.history
    if head.marked != START and head.source != hashed(history.source):
        return head.latest
    if recorded is None and history.labels:
        recorded = journal.labelled(head.lineage, history.labels)
        if recorded is None and head.latest == START:
            return UNKNOWN_STATE
    if recorded is None or recorded == START or journal.conversation.has_id(recorded):
        return recorded
    return UNKNOWN_STATE


def _moved(head: Head, access: Access, step: Step) -> Head:
    changes: dict[str, object] = {"digest": access.digest, "turn": access.turn}
    changes |= {"latest": step.id, "tools": sorted({*head.tools, access.tool})}
    if access.can_be_recorded:
        changes |= {"marked": step.id, "source": hashed(access.history.source)}
    elif step.order == 0 and step.parent != head.latest:
        # The conversation has gone back, and will go on showing that state after this call.
        changes["marked"] = step.parent
    return head.model_copy(update=changes)
