"""Makes the gateway transparent: each allowed name is a loopback address that leads to the host.

Nothing here is a guard. The host decides on every lookup and every connection for itself.
"""

import asyncio
import errno
import itertools
import os
import socket
import struct
from collections.abc import Coroutine, Iterator
from contextlib import suppress
from typing import Any

from agent_sandbox._protocol.channel import GuestChannel, HostChannel
from agent_sandbox._protocol.codec import ProtocolError
from agent_sandbox._protocol.frames import MAX_PAYLOAD
from agent_sandbox._protocol.messages import (
    INDEX_ADDRESSES,
    AllowedPorts,
    GatewayRequest,
    NetworkSettings,
    OpenConnection,
    OpenPackageIndex,
    ResolveHost,
)
from agent_sandbox._protocol.splice import splice
from agent_sandbox._protocol.stream import ChannelBroken, Stream

from . import dns, system
from .layout import PRIVATE

_SYSTEM_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
_BUNDLE = f"{PRIVATE}/certificates.pem"
_BUNDLE_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "HTTPLIB2_CA_CERTS",
)
_MAX_NAMES = 1024
_MAX_TASKS = 1024
_MAX_STREAMS = HostChannel.max_peer_streams
# Connections leave a few of the host's streams free, so that a lookup never waits for them.
_MAX_CONNECTIONS = _MAX_STREAMS - 8
_RTM_NEWADDR = 20
_NLM_CREATE_AND_ACKNOWLEDGE = 0x405
_IFA_LOCAL = 2
_IFA_F_NODAD = 2
_LOOPBACK_INTERFACE = 1

_Endpoint = tuple[str, int]


class Network:
    def __init__(self, channel: GuestChannel) -> None:
        self._channel = channel
        self._loop = asyncio.get_running_loop()
        self._certificates = ""
        self._addresses: dict[str, str] = {}
        """The address of each name, from the least to the most recently looked up."""
        self._unused_addresses = _loopback_addresses()
        self._listeners: dict[_Endpoint, socket.socket] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._resolver = socket.socket(type=socket.SOCK_DGRAM)
        self._resolver.bind(("127.0.0.1", 53))
        self._resolver.setblocking(False)
        self._loop.add_reader(self._resolver, self._read_query)
        for installer, address in INDEX_ADDRESSES.items():
            self._listen((address, 80), OpenPackageIndex(installer=installer))

    def configure(self, settings: NetworkSettings) -> dict[str, str]:
        """Returns the variables that make clients trust the gateway."""
        for address, port, host in settings.listen:
            self._stand_in_for((address, port), OpenConnection(host=host, port=port))
        is_first = not self._certificates
        if settings.certificates != self._certificates:
            self._certificates = settings.certificates
            with open(_SYSTEM_BUNDLE) as system_bundle, open(_BUNDLE, "a") as bundle:
                if is_first:
                    bundle.write(system_bundle.read())
                bundle.write(f"\n{self._certificates}")
        if is_first:
            # This is for clients that read none of the variables. Not every guest may mount.
            with suppress(OSError):
                system.mount(_BUNDLE, _SYSTEM_BUNDLE, flags=system.BIND)
        return dict.fromkeys(_BUNDLE_VARIABLES, _BUNDLE)

    def _stand_in_for(self, endpoint: _Endpoint, request: OpenConnection) -> None:
        address, _ = endpoint
        try:
            # A restore on gVisor keeps the listener but not its address, so it is added each time.
            if not address.startswith("127.") and address != "::1":
                _add_to_loopback(address)
            self._listen(endpoint, request)
        except OSError as error:
            problem = f"the guest cannot stand in for {address}: {error}"
            raise OSError(error.errno, problem) from None

    def _start_task(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _read_query(self) -> None:
        with suppress(OSError):
            packet, client = self._resolver.recvfrom(1024)
            query = dns.read_query(packet)
            if query is not None and len(self._tasks) < _MAX_TASKS:
                self._start_task(self._answer(query, client))

    async def _answer(self, query: dns.Query, client: _Endpoint) -> None:
        reply = query.answer(None)
        if query.wants_address:
            try:
                with await self._open_stream(ResolveHost(host=query.name)) as stream:
                    allowed = await stream.receive_message(AllowedPorts)
                reply = query.answer(self._assign_address(query.name, allowed.ports))
            except (ProtocolError, ChannelBroken):
                reply = query.refusal()
        with suppress(OSError):
            self._resolver.sendto(reply, client)

    def _assign_address(self, name: str, ports: list[int]) -> str:
        address = self._addresses.pop(name, None) or next(self._unused_addresses)
        self._addresses[name] = address
        if len(self._addresses) > _MAX_NAMES:
            oldest_name = next(iter(self._addresses))
            self._stop_listening(self._addresses.pop(oldest_name))
        for port in ports:
            # This fails if the code itself listens on that port at every address.
            with suppress(OSError):
                self._listen((address, port), OpenConnection(host=name, port=port))
        return address

    def _listen(self, endpoint: _Endpoint, request: GatewayRequest) -> None:
        if endpoint not in self._listeners:
            self._listeners[endpoint] = _create_listener(*endpoint)
        listener = self._listeners[endpoint]
        self._loop.add_reader(listener, self._accept, listener, request)

    def _stop_listening(self, address: str) -> None:
        for endpoint in list(self._listeners):
            if endpoint[0] == address:
                listener = self._listeners.pop(endpoint)
                self._loop.remove_reader(listener)
                listener.close()

    def _accept(self, listener: socket.socket, request: GatewayRequest) -> None:
        with suppress(OSError):
            client, _ = listener.accept()
            if len(self._tasks) < _MAX_TASKS:
                self._start_task(self._relay(client, request))
            else:
                client.close()

    async def _relay(self, client: socket.socket, request: GatewayRequest) -> None:
        with suppress(OSError, ChannelBroken):
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            reader, writer = await asyncio.open_connection(sock=client, limit=MAX_PAYLOAD)
            with await self._open_stream(request) as stream:
                if await splice(stream, reader, writer):
                    # Let the host close first, or it would drop what it has yet to pass on.
                    await stream.receive()

    async def _open_stream(self, request: GatewayRequest) -> Stream:
        limit = _MAX_STREAMS if isinstance(request, ResolveHost) else _MAX_CONNECTIONS
        while self._channel.own_streams >= limit:
            await asyncio.sleep(0.1)
        stream = self._channel.open()
        stream.write_message(request)
        return stream


def _loopback_addresses() -> Iterator[str]:
    for number in itertools.cycle(range(256 * 128)):
        high, low = divmod(number, 128)
        yield f"127.64.{high}.{low + 1}"


def _create_listener(address: str, port: int) -> socket.socket:
    listener = socket.create_server((address, port), family=_family_of(address), backlog=1024)
    listener.setblocking(False)
    return listener


def _family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _add_to_loopback(address: str) -> None:
    """Do what `ip address add` does, by a netlink request."""
    family = _family_of(address)
    packed = socket.inet_pton(family, address)
    prefix_length = 8 * len(packed)
    body = struct.pack("BBBBI", family, prefix_length, _IFA_F_NODAD, 0, _LOOPBACK_INTERFACE)
    body += struct.pack("HH", 4 + len(packed), _IFA_LOCAL) + packed
    header = struct.pack("IHHII", 16 + len(body), _RTM_NEWADDR, _NLM_CREATE_AND_ACKNOWLEDGE, 1, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as kernel:
        kernel.sendto(header + body, (0, 0))
        (status,) = struct.unpack_from("i", kernel.recv(1024), len(header))
    if -status not in (0, errno.EEXIST):
        raise OSError(-status, os.strerror(-status))
