"""The host's own proxy, as its environment names it."""

import base64
import urllib.request
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import unquote, urlsplit

import h11

from agent_sandbox._gateway.access import Unreachable
from agent_sandbox._gateway.messages import Peer
from agent_sandbox._gateway.wires import ServerWire
from agent_sandbox._policy.network import authority

Scheme = Literal["http", "https", "tcp"]


@dataclass(frozen=True)
class Proxy:
    host: str
    port: int
    uses_tls: bool
    headers: list[tuple[bytes, bytes]] = field(repr=False)

    async def tunnel(self, wire: ServerWire, host: str, port: int) -> None:
        proxy, target = Peer(wire, h11.CLIENT), authority(host, port).encode()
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
        wire.put_back(proxy.surplus)


def proxy_for(host: str, port: int, scheme: Scheme) -> Proxy | None:
    configured = urllib.request.getproxies()
    variable = {80: "http", 443: "https"}.get(port, "all") if scheme == "tcp" else scheme
    address = configured.get(variable) or configured.get("all")
    if not address or urllib.request.proxy_bypass(authority(host, port)):
        return None
    try:
        url = urlsplit(address if "://" in address else f"http://{address}")
        own_port = url.port or {"http": 80, "https": 443}.get(url.scheme)
    except ValueError:
        raise Unreachable("the host's proxy setting is not a URL") from None
    if url.scheme not in ("http", "https") or not url.hostname or not own_port:
        raise Unreachable("the host's proxy is not an HTTP or HTTPS one, the only kinds supported")
    login = base64.b64encode(unquote(f"{url.username}:{url.password or ''}").encode())
    headers = [(b"Proxy-Authorization", b"Basic " + login)] if url.username else []
    return Proxy(url.hostname, own_port, url.scheme == "https", headers)
