"""Joins a stream to a TCP connection."""

import asyncio
from contextlib import suppress

from .frames import MAX_PAYLOAD, ProtocolError
from .stream import ChannelBroken, Stream, StreamClosed


async def splice(
    stream: Stream, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> bool:
    """Copy both ways, passing a half-close on, and close the connection. False if either broke."""

    async def outward() -> None:
        with suppress(StreamClosed):  # what the peer sent before it closed is still due
            while data := await reader.read(MAX_PAYLOAD):
                await stream.send(data)
            await stream.send(b"")

    async def inward() -> None:
        while data := await stream.receive_data():
            writer.write(data)
            await writer.drain()
        if writer.can_write_eof():
            writer.write_eof()

    whole, violation = True, None
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(outward())
            group.create_task(inward())
    except* (OSError, StreamClosed, ChannelBroken):
        whole = False
    except* ProtocolError as errors:
        violation = errors.exceptions[0]  # callers look for it bare, not in a group
    finally:
        writer.close()
    if violation is not None:
        raise violation
    return whole
