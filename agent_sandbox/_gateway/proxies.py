"""Chooses the host's proxy for a connection, and tunnels through it."""

import base64
from typing import Literal

import h11

from agent_sandbox._gateway.access import Unreachable
from agent_sandbox._gateway.messages import Peer
from agent_sandbox._gateway.streams import ServerStream
from agent_sandbox._outbound.proxies import Proxy, UnusableProxy, configured_proxy
from agent_sandbox._policy.network import host_and_port

Scheme = Literal["http", "https", "tcp"]

_SCHEMES_BY_PORT = {80: "http", 443: "https"}


def proxy_for(host: str, port: int, scheme: Scheme) -> Proxy | None:
    """Return the proxy for that destination, or None if it is reached directly."""
    variable = _SCHEMES_BY_PORT.get(port, "all") if scheme == "tcp" else scheme
    try:
        return configured_proxy(variable, host_and_port(host, port))
    except UnusableProxy as error:
        raise Unreachable(str(error)) from None


async def lead_to(proxy: Proxy, stream: ServerStream, host: str, port: int, scheme: Scheme) -> None:
    """Make a connection to the proxy carry what is meant for the host."""
    if proxy.kind == "socks5":
        from agent_sandbox._gateway import socks  # Few hosts need it.

        await socks.tunnel(stream, host, port, proxy.login)
    elif scheme == "http":
        stream.proxy_headers = _headers(proxy)
    else:
        await _connect(proxy, stream, host, port)


async def _connect(proxy: Proxy, stream: ServerStream, host: str, port: int) -> None:
    peer = Peer(stream, h11.CLIENT)
    target = host_and_port(host, port).encode()
    headers = [(b"Host", target), *_headers(proxy)]
    await peer.send(h11.Request(method="CONNECT", target=target, headers=headers))
    await peer.send(h11.EndOfMessage())
    try:
        reply = await peer.receive()
    except h11.RemoteProtocolError:
        raise Unreachable("the host's proxy does not speak HTTP") from None
    if not isinstance(reply, h11.Response) or reply.status_code // 100 != 2:
        status = getattr(reply, "status_code", "no answer")
        raise Unreachable(f"the host's proxy refused it ({status})")
    stream.put_back(peer.trailing_data)


def _headers(proxy: Proxy) -> list[tuple[bytes, bytes]]:
    if proxy.login is None:
        return []
    return [(b"Proxy-Authorization", b"Basic " + base64.b64encode(":".join(proxy.login).encode()))]
