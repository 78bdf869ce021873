"""Joins a stream to a TCP connection."""

import asyncio
from contextlib import suppress

from .frames import MAX_PAYLOAD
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

    whole = True
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(outward())
            group.create_task(inward())
    except* (OSError, StreamClosed, ChannelBroken):
        whole = False
    finally:
        writer.close()
    return whole
