"""Finds the proxy that the host's environment names, and tunnels through it."""

import base64
import urllib.request
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import unquote, urlsplit

import h11

from agent_sandbox._gateway.access import Unreachable
from agent_sandbox._gateway.messages import Peer
from agent_sandbox._gateway.streams import ServerStream
from agent_sandbox._policy.network import host_and_port

Scheme = Literal["http", "https", "tcp"]

_DEFAULT_PORTS = {"http": 80, "https": 443}
_SCHEMES_BY_PORT = {80: "http", 443: "https"}


@dataclass(frozen=True)
class Proxy:
    host: str
    port: int
    uses_tls: bool
    headers: list[tuple[bytes, bytes]] = field(repr=False)

    async def tunnel(self, stream: ServerStream, host: str, port: int) -> None:
        """Turn a connection to the proxy into one to the host, with CONNECT."""
        proxy = Peer(stream, h11.CLIENT)
        target = host_and_port(host, port).encode()
        headers = [(b"Host", target), *self.headers]
        await proxy.send(h11.Request(method="CONNECT", target=target, headers=headers))
        await proxy.send(h11.EndOfMessage())
        try:
            reply = await proxy.receive()
        except h11.RemoteProtocolError:
            raise Unreachable("the host's proxy does not speak HTTP") from None
        if not isinstance(reply, h11.Response) or reply.status_code // 100 != 2:
            status = getattr(reply, "status_code", "no answer")
            raise Unreachable(f"the host's proxy refused it ({status})")
        stream.put_back(proxy.trailing_data)


def proxy_for(host: str, port: int, scheme: Scheme) -> Proxy | None:
    """Return the proxy for that destination, or None if it is reached directly."""
    configured = urllib.request.getproxies()
    variable = _SCHEMES_BY_PORT.get(port, "all") if scheme == "tcp" else scheme
    address = configured.get(variable) or configured.get("all")
    if not address or urllib.request.proxy_bypass(host_and_port(host, port)):
        return None
    try:
        url = urlsplit(address if "://" in address else f"http://{address}")
        own_port = url.port or _DEFAULT_PORTS.get(url.scheme)
    except ValueError:
        raise Unreachable("the host's proxy setting is not a URL") from None
    if url.scheme not in ("http", "https") or not url.hostname or not own_port:
        raise Unreachable("the host's proxy is not an HTTP or HTTPS one, the only kinds supported")
    headers = []
    if url.username:
        login = unquote(f"{url.username}:{url.password or ''}")
        headers.append((b"Proxy-Authorization", b"Basic " + base64.b64encode(login.encode())))
    return Proxy(url.hostname, own_port, url.scheme == "https", headers)
