"""The states of a sandbox, and every change between them. `Lifecycle` alone makes the changes."""

from enum import Enum


class State(Enum):
    NEW = "new"
    """It has never had a guest."""
    STARTING = "starting"
    """It is getting its first guest, a replacement, or its own back from the disk."""
    RUNNING = "running"
    PAUSED = "paused"
    """Its guest is stopped in memory. Any call resumes it."""
    SUSPENDED = "suspended"
    """Its guest is a snapshot on the disk. Any call restores it."""
    LOST = "lost"
    """Its guest has ended, or was given up for a checkpoint. Any call starts another."""
    CLOSED = "closed"


TRANSITIONS: dict[State, set[State]] = {
    State.NEW: {State.STARTING, State.CLOSED},
    # A start that fails goes back to where it came from, or to LOST if a snapshot was given up.
    State.STARTING: {State.RUNNING, State.NEW, State.SUSPENDED, State.LOST, State.CLOSED},
    State.RUNNING: {State.PAUSED, State.SUSPENDED, State.LOST, State.CLOSED},
    State.PAUSED: {State.RUNNING, State.SUSPENDED, State.LOST, State.CLOSED},
    State.SUSPENDED: {State.STARTING, State.LOST, State.CLOSED},
    State.LOST: {State.STARTING, State.CLOSED},
    State.CLOSED: set(),
}
