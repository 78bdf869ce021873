"""Finds the proxy that the host's environment names."""

import urllib.request
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import unquote, urlsplit

ProxyKind = Literal["http", "https", "socks5"]

# Desktops write `socks`. The proxy resolves the name whichever of the three is written.
_KINDS: dict[str, ProxyKind] = {
    "http": "http",
    "https": "https",
    "socks": "socks5",
    "socks5": "socks5",
    "socks5h": "socks5",
}
_DEFAULT_PORTS = {"http": 80, "https": 443, "socks5": 1080}


class UnusableProxy(Exception):
    """The proxy setting is wrong. The message never quotes it, since it may hold a password."""


@dataclass(frozen=True)
class Proxy:
    kind: ProxyKind
    host: str
    port: int
    login: tuple[str, str] | None = field(repr=False)


def configured_proxy(scheme: str, authority: str) -> Proxy | None:
    """Return the proxy for a scheme and a `host:port`, or None if that is reached directly."""
    configured = urllib.request.getproxies()
    chosen = scheme if configured.get(scheme) else "all"
    address = configured.get(chosen)
    if not address or urllib.request.proxy_bypass(authority):
        return None
    return parse_proxy(address, f"{chosen.upper()}_PROXY")


def parse_proxy(address: str, setting: str) -> Proxy:
    """Read a proxy's URL. `setting` says where it came from."""
    try:
        url = urlsplit(address if "://" in address else f"http://{address}")
        port = url.port
    except ValueError:
        raise UnusableProxy(f"the host's proxy setting is not a URL (see {setting})") from None
    kind = _KINDS.get(url.scheme)
    if kind is None or not url.hostname:
        raise UnusableProxy(f"the host's proxy is not an HTTP, HTTPS or SOCKS5 one (see {setting})")
    login = (unquote(url.username), unquote(url.password or "")) if url.username else None
    return Proxy(kind, url.hostname, port or _DEFAULT_PORTS[kind], login)
