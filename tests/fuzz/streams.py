"""A peer of the gateway that is made of bytes."""

import asyncio
from types import SimpleNamespace

from agent_sandbox._gateway.streams import AsyncStream

NO_LOG = SimpleNamespace(is_on=False)


class Script(AsyncStream):
    """Says its pieces, and keeps what it is told."""

    proxy_headers = None

    def __init__(self, pieces):
        self.pieces = list(pieces)
        self.heard = b""

    async def read(self):
        await asyncio.sleep(0)
        return self.pieces.pop(0) if self.pieces else b""

    async def write(self, data):
        self.heard += data

    async def finish(self):
        self.close()

    async def is_silent(self):
        return False

    def close(self):
        self.pieces.clear()
