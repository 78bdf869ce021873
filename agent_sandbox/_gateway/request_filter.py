"""Decides, with no I/O, whether an HTTP request may leave the host, and with which headers."""

import re
from dataclasses import dataclass

import h11

from agent_sandbox._gateway.access import Access, Blocked, check_name
from agent_sandbox._gateway.messages import Headers, end_to_end, values, without
from agent_sandbox._policy.network import host_and_port

_HOST_HEADER = re.compile(r"(\[[^\]]*\]|[^:]*)(?::([0-9]{1,5}))?")
_FRAMING = re.compile(rb"content[-_]length|transfer[-_]encoding", re.IGNORECASE)
# Servers and frameworks that honour these would serve another request than the one we checked.
_HOST_OVERRIDES = {b"x-forwarded-host", b"x-host", b"x-original-host", b"forwarded"}
_REQUEST_OVERRIDES = {
    b"x-http-method",
    b"x-http-method-override",
    b"x-method-override",
    b"x-original-url",
    b"x-rewrite-url",
}
# A secret could not be found in a reply that is compressed, cut up or in another character set.
_DEFEAT_MASKING = {b"accept-encoding", b"accept-charset", b"range", b"if-range", b"request-range"}


@dataclass
class FilteredRequest:
    headers: Headers
    is_masked: bool
    """Whether secrets must be masked in its reply."""


def filter_request(access: Access, host: str, port: int, request: h11.Request) -> FilteredRequest:
    """Return the headers to forward, or raise `Blocked`."""
    given = request.headers.raw_items()
    method = request.method.decode()
    target = request.target.decode()
    if method.upper() in ("CONNECT", "TRACE", "TRACK"):
        raise Blocked("that method is never allowed")
    if not target.startswith("/") or "#" in target:
        raise Blocked("only a path can be requested")
    framing = [name for name, _ in given if _FRAMING.fullmatch(name)]
    if len(framing) > 1 or b"_" in b"".join(framing):
        raise Blocked("its length is ambiguous")
    for named in values(given, b"host"):
        _check_host_header(named.decode("latin-1"), host, port)
    rules = access.rules_for_request(host, port, method, target.partition("?")[0])
    is_masked = access.may_know_a_secret(host, port)

    headers = without(end_to_end(given), _HOST_OVERRIDES)
    if not values(headers, b"host"):
        headers.insert(0, (b"Host", host_and_port(host, port).encode()))
    is_restricted = is_masked or all(rule.is_partial for rule in rules)
    if is_restricted and without(given, _REQUEST_OVERRIDES) != given:
        raise Blocked("it has a header that overrides its method or path")
    # A server that ignores a body goes on to read it as the next request, which nobody checked.
    has_body = bool(framing) and values(given, b"content-length") != [b"0"]
    if has_body and is_restricted:
        if method.upper() in ("GET", "HEAD", "OPTIONS"):
            raise Blocked(f"a {method.upper()} request to that host may have no body")
        headers.append((b"Connection", b"close"))
    if is_masked:
        headers = without(headers, _DEFEAT_MASKING)
        headers.append((b"Accept-Encoding", b"identity"))
    # Any other upgrade is ignored, as a server may do: h2c would carry requests past these checks.
    upgrades = [value.lower() for value in values(given, b"upgrade")]
    if upgrades == [b"websocket"] and not has_body:
        if is_masked:
            raise Blocked("a host that is given a secret cannot be reached by WebSocket")
        if all(rule.method for rule in rules):
            raise Blocked("an entry with a method allows no WebSocket")
        headers += [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
    return FilteredRequest(headers, is_masked)


def _check_host_header(named: str, host: str, port: int) -> None:
    match = _HOST_HEADER.fullmatch(named)
    check_name("Host header", match[1] if match else "", host)
    if match and match[2] and int(match[2]) != port:
        raise Blocked(f"its Host header names another port than {port}")
