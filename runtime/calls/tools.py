"""Passes the code's calls of the application's tools to the host, and their replies back.

None of this is a guard. The host checks every request, and takes none outside a call.
"""

import asyncio
import itertools
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from agent_sandbox._protocol.frames import Kind
from agent_sandbox._protocol.messages import (
    MAX_BLOB_BYTES,
    MAX_NAME_LENGTH,
    CallTool,
    ServeTools,
    ToolDefinition,
    ToolReturned,
)
from agent_sandbox._protocol.stream import Stream

from .. import drivers
from ..drivers.host_tools_socket import DEFINITIONS, FOLDER, REPLY, REQUEST, SOCKET

_NO_CALL = b"Tools can be called only during a call that has them, and not after it has ended."
_TOO_LARGE = b"A tool's arguments may take at most %d MiB." % (MAX_BLOB_BYTES >> 20)


class ToolStream:
    """The stream on which the host serves one call's tools."""

    def __init__(self, stream: Stream) -> None:
        self.mark = 0
        self._stream = stream
        self._ids = itertools.count()
        self._waiting: dict[int, _Client] = {}
        self._stopped_seconds = 0.0
        self._on_reply: asyncio.Future[None] | None = None

    def request(self, client: "_Client", name: str, arguments: bytes) -> None:
        request_id = next(self._ids)
        self._waiting[request_id] = client
        self._stream.write(Kind.BLOB, arguments)
        self._stream.write_message(CallTool(id=request_id, name=name))

    async def pass_replies(self) -> None:
        try:
            while True:
                reply = await self._stream.receive_message(ToolReturned)
                await self._waiting[reply.id].pass_reply(reply, self._stream)
                del self._waiting[reply.id]
                self._stopped_seconds = reply.stopped_seconds
                if self._on_reply is not None and not self._on_reply.done():
                    self._on_reply.set_result(None)
        finally:
            for client in self._waiting.values():
                client.refuse(_NO_CALL)
            self._waiting.clear()

    async def wait(self, end: asyncio.Future[Any], seconds: float) -> None:
        """Wait for the code's end, for `seconds` of its own clock.

        That clock stops while a tool runs. Each reply says for how long it has stood in all.
        """
        loop = asyncio.get_running_loop()
        limit = loop.time() + seconds
        while not end.done():
            seconds_left = limit + self._stopped_seconds - loop.time()
            if seconds_left > 0:
                await asyncio.wait([end], timeout=seconds_left)
                continue
            if not self._waiting:
                return
            self._on_reply = loop.create_future()
            await asyncio.wait([end, self._on_reply], return_when=asyncio.FIRST_COMPLETED)
            if limit + self._stopped_seconds <= loop.time():
                return


class Tools:
    def __init__(self) -> None:
        self.folder: str | None = None
        """Where Python finds the module `host_tools`, once any tool has been defined."""
        self._streams: dict[int, ToolStream] = {}
        self._in_calls: list[ToolStream] = []

    async def define(self, definitions: list[ToolDefinition]) -> None:
        if self.folder is None:
            # An earlier request may have been cancelled halfway.
            os.makedirs(FOLDER, exist_ok=True)
            for name in ("host_tools.py", "host_tools_client.py", "host_tools_socket.py"):
                shutil.copy(f"{os.path.dirname(drivers.__file__)}/{name}", FOLDER)
            new_client = partial(_Client, self)
            await asyncio.get_running_loop().create_unix_server(new_client, SOCKET)
            os.chmod(SOCKET, 0o666)
            self.folder = FOLDER
        draft = f"{DEFINITIONS}.new"
        with open(draft, "w") as file:
            json.dump([[tool.name, tool.parameters, tool.doc] for tool in definitions], file)
        os.replace(draft, DEFINITIONS)

    async def serve(self, stream: Stream, request: ServeTools) -> None:
        tools = ToolStream(stream)
        self._streams[stream.id] = tools
        try:
            await tools.pass_replies()
        finally:
            if self._streams.get(stream.id) is tools:
                del self._streams[stream.id]

    @contextmanager
    def in_call(self, stream_id: int | None, mark: int) -> Iterator[ToolStream | None]:
        """Until the block ends, requests from the processes with this mark go to that stream."""
        tools = None if stream_id is None else self._streams.get(stream_id)
        if tools is None:
            yield None
            return
        tools.mark = mark
        self._in_calls.append(tools)
        try:
            yield tools
        finally:
            self._in_calls.remove(tools)

    def stream_for(self, mark: int) -> ToolStream | None:
        """A worker that an earlier call started has that call's mark, and works for the latest."""
        marked = [tools for tools in self._in_calls if tools.mark == mark]
        return next(reversed(marked or self._in_calls), None)


class _Client(asyncio.Protocol):
    """One connection from `host_tools`, which has at most one request under way."""

    _transport: asyncio.Transport

    def __init__(self, tools: Tools) -> None:
        self._tools = tools
        self._unread = bytearray()
        self._bytes_to_drop = 0
        self._is_in_reply = False
        self._has_room = asyncio.Event()
        self._has_room.set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        if self._bytes_to_drop > 0:
            self._drop(len(data))
            return
        self._unread += data
        start = REQUEST.size
        if len(self._unread) < start:
            return
        mark, name_size, arguments_size = REQUEST.unpack_from(self._unread)
        end = start + name_size + arguments_size
        if name_size > MAX_NAME_LENGTH or arguments_size > MAX_BLOB_BYTES:
            self._bytes_to_drop = end
            self._drop(len(self._unread))
        elif len(self._unread) >= end:
            name = self._unread[start : start + name_size].decode(errors="replace")
            arguments = bytes(self._unread[start + name_size : end])
            self._unread.clear()
            self._pass_request(mark, name, arguments)

    def pause_writing(self) -> None:
        self._has_room.clear()

    def resume_writing(self) -> None:
        self._has_room.set()

    def connection_lost(self, error: Exception | None) -> None:
        self._has_room.set()

    async def pass_reply(self, reply: ToolReturned, stream: Stream) -> None:
        unsent = REPLY.pack(reply.has_failed, reply.size)
        bytes_left = reply.size
        self._is_in_reply = True
        while bytes_left > 0:
            data = await stream.receive_data()
            bytes_left -= len(data)
            await self._has_room.wait()
            self._write(unsent + data)
            unsent = b""
        self._is_in_reply = False

    def refuse(self, reason: bytes) -> None:
        if self._is_in_reply:
            self._transport.close()
        else:
            self._write(REPLY.pack(True, len(reason)) + reason)

    def _pass_request(self, mark: int, name: str, arguments: bytes) -> None:
        tools = self._tools.stream_for(mark)
        if tools is None:
            self.refuse(_NO_CALL)
        else:
            tools.request(self, name, arguments)

    def _drop(self, count: int) -> None:
        """The client reads its reply only once it has sent all of its request."""
        self._unread.clear()
        self._bytes_to_drop -= count
        if self._bytes_to_drop <= 0:
            self.refuse(_TOO_LARGE)

    def _write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            with suppress(OSError):
                self._transport.write(data)
