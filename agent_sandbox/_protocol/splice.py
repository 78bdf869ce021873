"""Joins a stream to a TCP connection."""

import asyncio
from contextlib import suppress

from .codec import ProtocolError
from .frames import MAX_PAYLOAD
from .stream import ChannelBroken, Stream, StreamClosed


async def splice(
    stream: Stream, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> bool:
    """Copy both ways, passing a half-close on, and then close the connection.

    Returns False if the stream or the connection broke.
    """

    async def copy_to_stream() -> None:
        # What the peer sent before it closed must still be delivered.
        with suppress(StreamClosed):
            while data := await reader.read(MAX_PAYLOAD):
                await stream.send(data)
            await stream.send(b"")

    async def copy_to_connection() -> None:
        while data := await stream.receive_data():
            writer.write(data)
            await writer.drain()
        if writer.can_write_eof():
            writer.write_eof()

    completed = True
    violation = None
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(copy_to_stream())
            group.create_task(copy_to_connection())
    except* (OSError, StreamClosed, ChannelBroken):
        completed = False
    except* ProtocolError as errors:
        violation = errors.exceptions[0]  # Callers expect it bare, not in a group.
    finally:
        writer.close()
    if violation is not None:
        raise violation
    return completed
