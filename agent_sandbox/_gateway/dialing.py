"""Connects to an allowed host.

A name is resolved once, and only an address that passed the check is dialled. That defeats DNS
rebinding.
"""

import asyncio
import os
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, zip_longest

from agent_sandbox._bridge import in_background, in_thread, run_to_completion
from agent_sandbox._gateway import proxies, trust
from agent_sandbox._gateway.access import Access, Blocked, Unreachable
from agent_sandbox._gateway.proxies import Scheme
from agent_sandbox._gateway.streams import ServerStream
from agent_sandbox._policy.addresses import is_loopback, parse_ip
from agent_sandbox._protocol.frames import MAX_PAYLOAD

_TIMEOUT_SECONDS = 30
_FALLBACK_SECONDS = 3  # After this, the host's next address is tried.
_MAX_CONCURRENT_LOOKUPS = 8


def look_up(name: str) -> list[str]:
    """Resolve a name. This blocks.

    IPv4 and IPv6 addresses alternate, so that a broken family costs only one try.
    """
    found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    preferred: list[str] = []
    others: list[str] = []
    for family, *_, socket_address in found:
        group = preferred if family == found[0][0] else others
        group.append(str(socket_address[0]))
    alternating = chain.from_iterable(zip_longest(preferred, others))
    return [address for address in alternating if address]


async def connect(address: str, port: int) -> ServerStream:
    reader, writer = await asyncio.open_connection(address, port, limit=MAX_PAYLOAD)
    return ServerStream(reader, writer)


class Dialer:
    def __init__(self, access: Access) -> None:
        self._access = access
        self._lookups = asyncio.Semaphore(_MAX_CONCURRENT_LOOKUPS)

    async def dial(self, host: str, port: int, scheme: Scheme) -> ServerStream:
        """Connect to the host. For "https", also start TLS and verify its certificate."""
        with _as_unreachable():
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                stream = await self._reach(host, port, scheme)
                if scheme == "https":
                    with _closed_on_failure(stream):
                        await _start_tls(stream, host)
                return stream

    async def _reach(self, host: str, port: int, scheme: Scheme) -> ServerStream:
        proxy = proxies.proxy_for(host, port, scheme)
        try:
            addresses = self._access.permitted_addresses(host, await self._addresses_of(host))
        except socket.gaierror:
            # The proxy might resolve it to a private address.
            if proxy is None or self._access.must_be_seen_public(host, port):
                raise
            addresses = []  # Behind a proxy, a host often cannot resolve outside names.
        if proxy is None or any(map(is_loopback, addresses)):
            return await self._connect_to_one(host, addresses, port)
        stream = await connect(proxy.host, proxy.port)
        with _closed_on_failure(stream):
            if proxy.kind == "https":
                await _start_tls(stream, proxy.host)
            await proxies.lead_to(proxy, stream, host, port, scheme)
        return stream

    async def _addresses_of(self, host: str) -> list[str]:
        if parse_ip(host) is not None:
            return [host]
        await self._lookups.acquire()
        # A lookup cannot be cancelled, so its slot is released only once its thread has ended.
        lookup = in_background(in_thread(look_up, host))
        lookup.add_done_callback(lambda _: self._lookups.release())
        return await asyncio.shield(lookup)

    async def _connect_to_one(self, host: str, addresses: list[str], port: int) -> ServerStream:
        for address in addresses[:-1]:
            try:
                async with asyncio.timeout(_FALLBACK_SECONDS):
                    return self._reject_own_address(host, await connect(address, port))
            except OSError:
                continue
        return self._reject_own_address(host, await connect(addresses[-1], port))

    def _reject_own_address(self, host: str, stream: ServerStream) -> ServerStream:
        """Block the host's own public address, which bypasses its firewall as loopback does."""
        local = stream.writer.get_extra_info("sockname") or ("",)
        remote = stream.writer.get_extra_info("peername") or ("",)
        if local[0] == remote[0] and not self._access.may_be_private(host):
            stream.close()
            raise Blocked("it is the host itself, and is not in the policy's private_hosts")
        return stream


async def _start_tls(stream: ServerStream, name: str) -> None:
    context = await run_to_completion(in_thread(trust.verifying_context))
    await stream.writer.start_tls(context, server_hostname=name)


@contextmanager
def _closed_on_failure(stream: ServerStream) -> Iterator[None]:
    try:
        yield
    except BaseException:
        stream.close()
        raise


@contextmanager
def _as_unreachable() -> Iterator[None]:
    """Translate network errors into reasons that tell the guest nothing of the host's addresses."""
    try:
        yield
    except socket.gaierror:
        raise Unreachable("the host cannot resolve its name") from None
    except ssl.SSLCertVerificationError as error:
        raise Unreachable(f"its certificate is not trusted ({error.verify_message})") from None
    except ssl.SSLError:
        raise Unreachable("it does not speak TLS") from None
    except TimeoutError:
        raise Unreachable(f"it did not answer in {_TIMEOUT_SECONDS} s") from None
    except OSError as error:
        raise Unreachable(os.strerror(error.errno) if error.errno else "it hung up") from None
