"""How long the host waits for a guest.

The waits are generous, because a host may be emulated or overloaded. A dead guest is noticed
without them.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext

from agent_sandbox._backends.outages import Outages

START_SECONDS = 120
ANSWER_SECONDS = 60
PRELOAD_SECONDS = 900
SNAPSHOT_SECONDS = 600


class DeadlineMissed(Exception):
    """Distinct from TimeoutError, which the application's callbacks and files may raise too."""


@asynccontextmanager
async def deadline(
    seconds: float, outages: Outages | None = None
) -> AsyncIterator[asyncio.Timeout]:
    try:
        async with asyncio.timeout(seconds) as timer:
            with nullcontext() if outages is None else outages.postponing(timer):
                yield timer
    except TimeoutError:
        if timer.expired():
            raise DeadlineMissed from None
        raise
