"""The host's end of a call's stream for tools: it takes requests, within bounds, and replies."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

from agent_sandbox._client.clock import Clock
from agent_sandbox._protocol.codec import ProtocolError
from agent_sandbox._protocol.frames import Kind
from agent_sandbox._protocol.messages import MAX_BLOB_BYTES, CallTool, ToolReturned
from agent_sandbox._protocol.stream import ChannelBroken, Chunk, Stream, StreamClosed

MAX_PARALLEL = 16
_MAX_ARGUMENT_BYTES_AT_ONCE = 2 * MAX_BLOB_BYTES


class Answer(NamedTuple):
    """A pickle, or the words for a failure. Neither is ever empty."""

    data: bytes
    has_failed: bool = False


Handler = Callable[[str, bytes], Awaitable[Answer]]


class ToolRequests:
    """Past its bounds this stops reading, so that a flood waits in the guest's own memory."""

    def __init__(self, stream: Stream, clock: Clock, handler: Handler) -> None:
        self.under_way: dict[asyncio.Task[None], int] = {}
        """Each request that has not been answered in full, and the size of its arguments."""
        self.fault: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()
        """The first exception that a handler raised."""
        self._stream = stream
        self._clock = clock
        self._handler = handler

    async def serve(self) -> None:
        """Runs until it is cancelled, or the stream ends. Raises ProtocolError."""
        with suppress(ChannelBroken):
            while (received := await self._receive()) is not None:
                request, arguments = received
                task = asyncio.create_task(self._answer(request, arguments))
                self.under_way[task] = len(arguments)
                task.add_done_callback(self._forget)
                while self._is_full():
                    await asyncio.wait(self.under_way, return_when=asyncio.FIRST_COMPLETED)

    async def _receive(self) -> tuple[CallTool, bytes] | None:
        arguments = bytearray()
        while isinstance(item := await self._stream.receive(), Chunk):
            arguments += item.data
            if item.kind is not Kind.BLOB or len(arguments) > MAX_BLOB_BYTES:
                raise ProtocolError("arguments that no tool takes")
        if item is None:
            return None
        if not isinstance(item, CallTool):
            raise ProtocolError("a message of an unexpected type")
        return item, bytes(arguments)

    def _is_full(self) -> bool:
        sizes = self.under_way.values()
        return len(sizes) >= MAX_PARALLEL or sum(sizes) >= _MAX_ARGUMENT_BYTES_AT_ONCE

    async def _answer(self, request: CallTool, arguments: bytes) -> None:
        answer = await self._handler(request.name, arguments)
        reply = ToolReturned(
            id=request.id,
            has_failed=answer.has_failed,
            size=len(answer.data),
            stopped_seconds=self._clock.stopped_seconds,
        )
        self._stream.write_message(reply)
        # The clock runs again, so a guest that never reads this runs out of time.
        with suppress(StreamClosed, ChannelBroken):
            await self._stream.send(answer.data)

    def _forget(self, task: asyncio.Task[None]) -> None:
        del self.under_way[task]
        error = None if task.cancelled() else task.exception()
        if error is not None and not self.fault.done():
            self.fault.set_result(error)
