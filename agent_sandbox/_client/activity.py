"""The one definition of idle. Freezing, suspension, eviction and expiry all go by it."""

import time


class Activity:
    """A sandbox is idle while the application has nothing under way in it.

    A call, a transfer, a spawned process and a forwarded port each count as use for as long as
    they last: `with activity:`. The library's own housekeeping never does.
    """

    def __init__(self) -> None:
        self.last_used = time.monotonic()
        self.use_count = 0
        """Grows with each use, so a caller can tell whether there was one while it waited."""
        self._under_way = 0

    @property
    def is_idle(self) -> bool:
        return not self._under_way

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - self.last_used if self.is_idle else 0.0

    def __enter__(self) -> None:
        self._under_way += 1
        self.use_count += 1

    def __exit__(self, *_: object) -> None:
        self._under_way -= 1
        self.last_used = time.monotonic()
