"""Parses the entries of `Policy.network` into rules, and matches requests against them."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import unquote

from agent_sandbox._policy.addresses import classify_address, parse_ip

WEB_PORTS = (80, 443)
ANY_PUBLIC_HOST = "*"
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "QUERY", "PROPFIND")
_ENTRY = re.compile(
    r"(?:(?P<method>[A-Za-z]+) +)?(?P<host>\[[^\]]*\]|[^\s:/]+)(?::(?P<port>[0-9]{1,6}))?"
    r"(?P<path>/\S*)?"
)
_NAME = re.compile(r"(?=.{1,253}\Z)([a-z0-9_][a-z0-9_-]{0,62}\.)*[a-z0-9_][a-z0-9_-]{0,62}")
# Resolvers read such a name as an address: 2130706433, 127.1, 0x7f.0.0.1.
_NUMERIC = re.compile(r"(.*\.)?([0-9]+|0x[0-9a-f]*)")
_PATH = re.compile(r"[\w.~!$&'()+,;=:@%/-]+", re.ASCII)
_TRAVERSAL = re.compile(r"[/\\]\.{2,}([/\\;?#]|\Z)|%u[0-9a-fA-F]{4}")
_MAX_PATH_CHARS = 4096  # Unicode normalization takes quadratic time.
_MAX_DECODING_ROUNDS = 4
_EXAMPLES = "'api.example.com', '*.example.com', 'db.example.com:5432' or 'GET example.com/v1/'"


@dataclass(frozen=True)
class Rule:
    """One parsed entry. A part that the entry leaves out is None."""

    host: str
    """A name in lower case, `*.` and a name, an address, or `*`."""
    port: int | None = None
    method: str | None = None
    path: str | None = None

    @property
    def ports(self) -> tuple[int, ...]:
        return WEB_PORTS if self.port is None else (self.port,)

    @property
    def is_plain_tcp(self) -> bool:
        """Whether it allows any protocol on its port, and not only HTTP."""
        return self.port is not None and self.method is None and self.path is None

    @property
    def is_partial(self) -> bool:
        """Whether it allows only some of the requests to its host."""
        return self.method is not None or self.path not in (None, "/")

    def matches_host(self, host: str) -> bool:
        if self.host == ANY_PUBLIC_HOST:
            # A name's addresses are checked when it is dialled.
            address = parse_ip(host)
            return address is None or classify_address(address) == "public"
        if self.host.startswith("*"):
            return host.endswith(self.host[1:])
        return host == self.host

    def matches_destination(self, host: str, port: int) -> bool:
        return port in self.ports and self.matches_host(host)

    def allows(self, method: str, path: str) -> bool:
        if self.method not in (None, method):
            return False
        if self.path in (None, "/"):
            return True
        return _is_under(path, self.path) and not _may_traverse(path)

    def __str__(self) -> str:
        method = f"{self.method} " if self.method else ""
        return f"{method}{host_and_port(self.host, self.port)}{self.path or ''}"


def host_and_port(host: str, port: int | None = None) -> str:
    """Format them as a URL does, with an IPv6 address in brackets."""
    if ":" in host:
        host = f"[{host}]"
    return host if port is None else f"{host}:{port}"


def canonical_host(text: str) -> str | None:
    """Return the canonical spelling of a name or an address, or None if it is neither."""
    address = parse_ip(text.removeprefix("[").removesuffix("]"))
    if address is not None:
        has_zone = "%" in text
        return None if has_zone else str(address)
    if not text.isascii():
        return None
    name = text.lower().removesuffix(".")
    return name if _NAME.fullmatch(name) and not _NUMERIC.fullmatch(name) else None


@lru_cache(maxsize=1024)
def parse_rule(entry: str) -> Rule:
    """Parse an entry, or raise a ValueError that says how to correct it."""
    without_scheme = entry.rpartition("://")[2]
    if "@" in without_scheme.partition("/")[0]:
        raise ValueError("an entry holds a user or a password. Pass credentials as `secrets`")
    if "://" in entry:
        bare = re.sub(r"\w+://", "", entry, count=1).removesuffix("/")
        raise ValueError(f"{entry!r} has a scheme. Write {bare!r}")
    match = _ENTRY.fullmatch(entry.strip())
    if match is None:
        raise ValueError(f"{entry!r} is not a host. Write it like {_EXAMPLES}, or '[::1]:80'")
    host = _parse_host(entry, match["host"])
    method = match["method"].upper() if match["method"] else None
    port = int(match["port"]) if match["port"] else None
    path = match["path"]
    if method and method not in _METHODS:
        raise ValueError(f"{entry!r} has an unknown method. Use one of {', '.join(_METHODS)}")
    if port is not None and not 0 < port < 65536:
        raise ValueError(f"{entry!r} has a port that is not from 1 to 65535")
    if path and parse_ip(host) and re.fullmatch(r"/[0-9]{1,3}", path):
        raise ValueError(f"{entry!r} is a range of addresses. List each address with its port")
    if path and (not _PATH.fullmatch(path) or _may_traverse(path)):
        raise ValueError(
            f"{entry!r} has a path that is not a plain prefix. '/v1/' covers all beneath it; "
            "leave out '*', '?' and '..'"
        )
    return Rule(host, port, method, path)


def _parse_host(entry: str, text: str) -> str:
    if text == ANY_PUBLIC_HOST:
        return text
    is_wildcard = text.startswith("*.")
    name = text.removeprefix("*.")
    if "*" in name:
        raise ValueError(f"{entry!r}: a '*' stands alone, or for subdomains, as in '*.example.com'")
    if not name.isascii():
        raise ValueError(f"{entry!r} is not ASCII. Write the name in its 'xn--' form")
    host = canonical_host(name)
    if host is None or (is_wildcard and parse_ip(host)):
        raise ValueError(f"{entry!r} is not a host. Write it like {_EXAMPLES}")
    address = parse_ip(host)
    if address is not None and classify_address(address) == "forbidden":
        raise ValueError(f"{entry!r} is a link-local, metadata or reserved address: never allowed")
    return f"*.{host}" if is_wildcard else host


def intersection(
    outer: Iterable[str], inner: Iterable[str], private_hosts: Collection[str] = ()
) -> tuple[str, ...]:
    """Return entries that allow exactly what both lists do. `*` allows no private host."""
    common = []
    for b in map(parse_rule, inner):
        for a in map(parse_rule, outer):
            rule = _intersect(a, b)
            if rule is None:
                continue
            is_named_by_star = ANY_PUBLIC_HOST in {a.host, b.host} - {rule.host}
            if not (is_named_by_star and any(map(rule.matches_host, private_hosts))):
                common.append(str(rule))
    return tuple(dict.fromkeys(common))


def has_star(entries: Iterable[str]) -> bool:
    return any(parse_rule(entry).host == ANY_PUBLIC_HOST for entry in entries)


def _intersect(a: Rule, b: Rule) -> Rule | None:
    if a.matches_host(b.host):
        host = b.host
    elif b.matches_host(a.host):
        host = a.host
    else:
        return None
    if set(a.ports).isdisjoint(b.ports):
        return None
    if a.method and b.method and a.method != b.method:
        return None
    paths = sorted((path for path in (a.path, b.path) if path), key=len)
    if paths and not _is_under(paths[-1], paths[0]):
        return None
    longest_path = paths[-1] if paths else None
    rule = Rule(host, a.port or b.port, a.method or b.method, longest_path)
    if rule.is_plain_tcp and not (a.is_plain_tcp and b.is_plain_tcp):
        return Rule(host, rule.port, path="/")  # The path keeps the rule to HTTP.
    return rule


def _is_under(path: str, prefix: str | None) -> bool:
    return prefix is None or path == prefix or path.startswith(f"{prefix.removesuffix('/')}/")


def _may_traverse(path: str) -> bool:
    """Return whether any server might read `..` in the path. If in doubt, return True.

    Some servers decode a path more than once, or treat `\\` and `;` as separators.
    """
    if len(path) > _MAX_PATH_CHARS:
        return True
    for _ in range(_MAX_DECODING_ROUNDS):
        try:
            decoded = unicodedata.normalize("NFKC", unquote(path, errors="strict"))
        except UnicodeError:
            return True
        if decoded == path:
            visible = re.sub(r"[\0- \x7f]", "", path)
            return bool(_TRAVERSAL.search(visible))
        path = decoded
    return True
