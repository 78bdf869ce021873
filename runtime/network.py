"""Makes the gateway transparent: each allowed name is a loopback address that leads to the host.

Nothing here is a guard. The host decides on every lookup and every connection for itself.
"""

import asyncio
import errno
import itertools
import os
import socket
import struct
from collections.abc import Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

from agent_sandbox._protocol.channel import GuestChannel, HostChannel
from agent_sandbox._protocol.frames import MAX_PAYLOAD, Note, ProtocolError
from agent_sandbox._protocol.splice import splice
from agent_sandbox._protocol.stream import ChannelBroken, Stream

from . import dns, system
from .layout import PRIVATE

_INDEX = "127.63.0.1"
PIP_ENVIRONMENT = {
    "PIP_INDEX_URL": f"http://{_INDEX}/simple/",
    "PIP_DEFAULT_TIMEOUT": "120",
    "PIP_RETRIES": "1",
    "PIP_PROGRESS_BAR": "off",
    "PIP_NO_CACHE_DIR": "1",
    "PIP_NO_INPUT": "1",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PIP_BREAK_SYSTEM_PACKAGES": "1",  # the root is read-only, so it installs for the user
}
_SYSTEM_BUNDLE, _BUNDLE = "/etc/ssl/certs/ca-certificates.crt", f"{PRIVATE}/certificates.pem"
_BUNDLE_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO"),
    *("NODE_EXTRA_CA_CERTS", "AWS_CA_BUNDLE", "CARGO_HTTP_CAINFO", "HTTPLIB2_CA_CERTS"),
)
_MAX_NAMES = 1024
# Connections leave a few of the host's streams free, so that a lookup never waits for them.
_MAX_STREAMS = {"resolve": HostChannel.max_peer_streams}
_MAX_CONNECTIONS = HostChannel.max_peer_streams - 8
_RTM_NEWADDR, _CREATE_AND_ACKNOWLEDGE, _IFA_LOCAL = 20, 0x405, 2


class Network:
    def __init__(self, channel: GuestChannel) -> None:
        self._channel, self._loop = channel, asyncio.get_running_loop()
        self._certificates = ""
        self._addresses: dict[str, str] = {}
        self._unused = (f"127.64.{n >> 7}.{1 + n % 128}" for n in itertools.cycle(range(32768)))
        self._listeners: dict[tuple[str, int], socket.socket] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._resolver = socket.socket(type=socket.SOCK_DGRAM)
        self._resolver.bind(("127.0.0.1", 53))
        self._resolver.setblocking(False)
        self._loop.add_reader(self._resolver, self._read_query)
        self._listen(_INDEX, 80, {"op": "packages"})

    def configure(self, settings: Note) -> dict[str, str]:
        """Returns the variables that make clients trust the gateway."""
        for address, port, host in settings["listen"]:
            self._listen(address, port, {"op": "connect", "host": host, "port": port})
        is_first = not self._certificates
        if settings["certificates"] != self._certificates:
            self._certificates = settings["certificates"]
            with open(_SYSTEM_BUNDLE) as image, open(_BUNDLE, "a") as bundle:
                bundle.write(f"{image.read() if is_first else ''}\n{self._certificates}")
        if is_first:
            with suppress(OSError):  # for clients that read no variable, where we may mount
                system.mount(_BUNDLE, _SYSTEM_BUNDLE, flags=system.BIND)
        return dict.fromkeys(_BUNDLE_VARIABLES, _BUNDLE)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := self._loop.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def _read_query(self) -> None:
        with suppress(OSError):
            packet, asker = self._resolver.recvfrom(1024)
            if (query := dns.read_query(packet)) and len(self._tasks) < _MAX_NAMES:
                self._start(self._answer(query, asker))

    async def _answer(self, query: dns.Query, asker: object) -> None:
        reply = query.answer(None)
        if query.wants_address:
            try:
                with await self._open({"op": "resolve", "host": query.name}) as stream:
                    ports = (await stream.receive_note())["ports"]
                reply = query.answer(self._address_of(query.name, ports))
            except (ProtocolError, ChannelBroken):
                reply = query.refusal()
        with suppress(OSError):
            self._resolver.sendto(reply, asker)  # type: ignore[call-overload]

    def _address_of(self, name: str, ports: list[int]) -> str:
        address = self._addresses[name] = self._addresses.pop(name, "") or next(self._unused)
        if len(self._addresses) > _MAX_NAMES:
            oldest = self._addresses.pop(next(iter(self._addresses)))
            for place in [place for place in self._listeners if place[0] == oldest]:
                self._stop_listening(place)
        for port in ports:
            with suppress(OSError):  # the code itself listens on that port, at every address
                self._listen(address, port, {"op": "connect", "host": name, "port": port})
        return address

    def _listen(self, address: str, port: int, request: Note) -> None:
        if (listener := self._listeners.get((address, port))) is None:
            listener = self._listeners[address, port] = _listener(address, port)
        self._loop.add_reader(listener, partial(self._accept, (address, port), request))

    def _stop_listening(self, place: tuple[str, int]) -> None:
        self._loop.remove_reader(listener := self._listeners.pop(place))
        listener.close()

    def _accept(self, place: tuple[str, int], request: Note) -> None:
        with suppress(OSError):
            client, _ = self._listeners[place].accept()
            if len(self._tasks) < _MAX_NAMES:
                self._start(self._carry(client, request))
            else:
                client.close()

    async def _carry(self, client: socket.socket, request: Note) -> None:
        with suppress(OSError, ChannelBroken):
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            reader, writer = await asyncio.open_connection(sock=client, limit=MAX_PAYLOAD)
            with await self._open(request) as stream:
                if await splice(stream, reader, writer):
                    await stream.receive()  # closing first would drop what it has yet to pass on

    async def _open(self, request: Note) -> Stream:
        while self._channel.own_streams >= _MAX_STREAMS.get(request["op"], _MAX_CONNECTIONS):
            await asyncio.sleep(0.1)
        (stream := self._channel.open()).write_note(request)
        return stream


def _listener(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        if not address.startswith("127.") and address != "::1":
            _add_to_loopback(family, address)
        listener = socket.create_server((address, port), family=family, backlog=1024)
    except OSError as error:
        raise OSError(error.errno, f"the guest cannot stand in for {address}: {error}") from None
    listener.setblocking(False)
    return listener


def _add_to_loopback(family: socket.AddressFamily, address: str) -> None:
    packed, no_duplicate_check = socket.inet_pton(family, address), 2
    body = struct.pack("BBBBI", family, 8 * len(packed), no_duplicate_check, 0, 1)
    body += struct.pack("HH", 4 + len(packed), _IFA_LOCAL) + packed
    header = struct.pack("IHHII", 16 + len(body), _RTM_NEWADDR, _CREATE_AND_ACKNOWLEDGE, 1, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as kernel:
        kernel.sendto(header + body, (0, 0))
        if (code := -struct.unpack_from("i", kernel.recv(1024), 16)[0]) not in (0, errno.EEXIST):
            raise OSError(code, os.strerror(code))
