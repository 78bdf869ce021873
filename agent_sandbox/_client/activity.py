"""The one definition of idle. Freezing, suspension, eviction and expiry all go by it."""

import time


class Activity:
    """A sandbox is idle while the application has nothing under way in it.

    A call, a transfer and a spawned process each count as use for as long as they last:
    `with activity:`. The library's own housekeeping never does. Nor does a job in the
    background, of which only the guest knows: a pool asks about that before it suspends.
    """

    def __init__(self) -> None:
        self.last_used = time.monotonic()
        self.use_count = 0
        """Grows with each use, so a caller can tell whether there was one while it waited."""
        self._under_way = 0
        self._is_listening = False

    @property
    def is_idle(self) -> bool:
        return not self._under_way and not self._is_listening

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - self.last_used if self.is_idle else 0.0

    def was_working_within(self, seconds: float) -> bool:
        """Whether it has had work lately. Merely waiting for connections is use, but not work."""
        return bool(self._under_way) or time.monotonic() - self.last_used < seconds

    def start_listening(self) -> None:
        """A client may connect to a forwarded port at any moment, so it is never idle again."""
        self._is_listening = True

    def __enter__(self) -> None:
        self._under_way += 1
        self.use_count += 1

    def __exit__(self, *_: object) -> None:
        self._under_way -= 1
        self.last_used = time.monotonic()
