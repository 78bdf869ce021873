"""Decides, with no I/O, whether a request may leave and what of it does."""

import re
from dataclasses import dataclass

import h11

from agent_sandbox._gateway.access import Access, Blocked, check_name
from agent_sandbox._gateway.messages import Headers, end_to_end, values, without
from agent_sandbox._policy.network import authority

_HOST_HEADER = re.compile(r"(\[[^\]]*\]|[^:]*)(?::([0-9]{1,5}))?")
_FRAMING = re.compile(rb"content[-_]length|transfer[-_]encoding", re.IGNORECASE)
# Servers and frameworks that honour these would serve another request than the one we checked.
_OTHER_HOST = {b"x-forwarded-host", b"x-host", b"x-original-host", b"forwarded"}
_OTHER_REQUEST = {
    *(b"x-http-method-override", b"x-http-method", b"x-method-override"),
    *(b"x-original-url", b"x-rewrite-url"),
}
# A secret could not be found in a reply that is compressed, cut up or in another character set.
_DISGUISES = {b"accept-encoding", b"accept-charset", b"range", b"if-range", b"request-range"}


@dataclass
class Vetted:
    headers: Headers
    is_masked: bool


def vet(access: Access, host: str, port: int, request: h11.Request) -> Vetted:
    given = request.headers.raw_items()
    method, target = request.method.decode(), request.target.decode()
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

    headers = without(end_to_end(given), _OTHER_HOST)
    if not values(headers, b"host"):
        headers.insert(0, (b"Host", authority(host, port).encode()))
    is_guarded = is_masked or all(rule.is_partial for rule in rules)
    if is_guarded and without(given, _OTHER_REQUEST) != given:
        raise Blocked("it has a header that overrides its method or path")
    # A server that ignores a body goes on to read it as the next request, which nobody checked.
    if has_body := bool(framing) and values(given, b"content-length") != [b"0"]:
        if is_guarded and method.upper() in ("GET", "HEAD", "OPTIONS"):
            raise Blocked(f"a {method.upper()} request to that host may have no body")
        headers += [(b"Connection", b"close")] if is_guarded else []
    if is_masked:
        headers = [*without(headers, _DISGUISES), (b"Accept-Encoding", b"identity")]
    # Any other upgrade is ignored, as a server may do: h2c would carry requests past these checks.
    if [value.lower() for value in values(given, b"upgrade")] == [b"websocket"] and not has_body:
        if is_masked:
            raise Blocked("a host that is given a secret cannot be reached by WebSocket")
        if all(rule.method for rule in rules):
            raise Blocked("an entry with a method allows no WebSocket")
        headers += [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
    return Vetted(headers, is_masked)


def _check_host_header(named: str, host: str, port: int) -> None:
    match = _HOST_HEADER.fullmatch(named)
    check_name("Host header", match[1] if match else "", host)
    if match and match[2] and int(match[2]) != port:
        raise Blocked(f"its Host header names another port than {port}")
