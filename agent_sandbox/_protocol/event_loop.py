"""An event loop that makes fewer system calls.

They are slow under gVisor. On the host, each one hands the interpreter's lock to another thread.
"""

import asyncio
import selectors

_MAX_SKIPPED_POLLS = 16


class _Selector(selectors.DefaultSelector):
    _skipped = 0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        # asyncio polls between any two callbacks; a few may as well run back to back.
        if timeout == 0 and self._skipped < _MAX_SKIPPED_POLLS:
            self._skipped += 1
            return []
        self._skipped = 0
        return super().select(timeout)


def new_event_loop() -> asyncio.AbstractEventLoop:
    return asyncio.SelectorEventLoop(_Selector())
