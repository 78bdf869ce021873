"""The entries of `Policy.network`: how one is spelled, and what it covers."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import unquote

from agent_sandbox._policy.addresses import literal, reach_of

WEB_PORTS = (80, 443)
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "QUERY", "PROPFIND")
_ENTRY = re.compile(
    r"(?:(?P<method>[A-Za-z]+) +)?(?P<host>\[[^\]]*\]|[^\s:/]+)(?::(?P<port>[0-9]{1,6}))?"
    r"(?P<path>/\S*)?"
)
_NAME = re.compile(r"(?=.{1,253}\Z)([a-z0-9_][a-z0-9_-]{0,62}\.)*[a-z0-9_][a-z0-9_-]{0,62}")
# Resolvers read such a name as an address: 2130706433, 127.1, 0x7f.0.0.1.
_NUMERIC = re.compile(r"(.*\.)?([0-9]+|0x[0-9a-f]*)")
_PATH = re.compile(r"[\w.~!$&'()+,;=:@%/-]+", re.ASCII)
_LONGEST_CHECKED = 4096  # normalising takes quadratic time
_EXAMPLES = "'api.example.com', '*.example.com', 'db.example.com:5432' or 'GET example.com/v1/'"


@dataclass(frozen=True)
class Rule:
    host: str
    """A name in lower case, `*.` and a name, or an address."""
    port: int | None = None
    method: str | None = None
    path: str | None = None

    @property
    def ports(self) -> tuple[int, ...]:
        return WEB_PORTS if self.port is None else (self.port,)

    @property
    def is_plain_tcp(self) -> bool:
        return self.port is not None and self.method is None and self.path is None

    @property
    def is_partial(self) -> bool:
        """Whether it allows only some of the requests to its host."""
        return self.method is not None or self.path not in (None, "/")

    def names(self, host: str) -> bool:
        return host.endswith(self.host[1:]) if self.host[0] == "*" else host == self.host

    def reaches(self, host: str, port: int) -> bool:
        return port in self.ports and self.names(host)

    def allows(self, method: str, path: str) -> bool:
        if self.method not in (None, method):
            return False
        return self.path in (None, "/") or (_lies_under(path, self.path) and not _may_climb(path))

    def __str__(self) -> str:
        method = f"{self.method} " if self.method else ""
        return f"{method}{authority(self.host, self.port)}{self.path or ''}"


def authority(host: str, port: int | None = None) -> str:
    return (f"[{host}]" if ":" in host else host) + ("" if port is None else f":{port}")


def canonical_host(text: str) -> str | None:
    """The one spelling of a name or an address, or None if it is neither."""
    if (address := literal(text.removeprefix("[").removesuffix("]"))) is not None:
        return None if "%" in text else str(address)
    name = text.lower().removesuffix(".") if text.isascii() else ""
    return name if _NAME.fullmatch(name) and not _NUMERIC.fullmatch(name) else None


@lru_cache(maxsize=1024)
def parse_rule(entry: str) -> Rule:
    if "@" in entry.rpartition("://")[2].partition("/")[0]:
        raise ValueError("an entry holds a user or a password. Pass credentials as `secrets`")
    if "://" in entry:
        bare = re.sub(r"\w+://", "", entry, count=1).removesuffix("/")
        raise ValueError(f"{entry!r} has a scheme. Write {bare!r}")
    if (match := _ENTRY.fullmatch(entry.strip())) is None:
        raise ValueError(f"{entry!r} is not a host. Write it like {_EXAMPLES}, or '[::1]:80'")
    method, port, path = match["method"], match["port"], match["path"]
    host = _host_of(entry, match["host"])
    if method and method.upper() not in _METHODS:
        raise ValueError(f"{entry!r} has an unknown method. Use one of {', '.join(_METHODS)}")
    if port and not 0 < int(port) < 65536:
        raise ValueError(f"{entry!r} has a port that is not from 1 to 65535")
    if path and literal(host) and re.fullmatch(r"/[0-9]{1,3}", path):
        raise ValueError(f"{entry!r} is a range of addresses. List each address with its port")
    if path and (not _PATH.fullmatch(path) or _may_climb(path)):
        raise ValueError(
            f"{entry!r} has a path that is not a plain prefix. '/v1/' covers all beneath it; "
            "leave out '*', '?' and '..'"
        )
    return Rule(host, int(port) if port else None, method and method.upper(), path)


def _host_of(entry: str, text: str) -> str:
    star, name = ("*.", text[2:]) if text.startswith("*.") else ("", text)
    if "*" in name:
        raise ValueError(f"{entry!r}: a '*' stands only for subdomains, as in '*.example.com'")
    if not name.isascii():
        raise ValueError(f"{entry!r} is not ASCII. Write the name in its 'xn--' form")
    if (host := canonical_host(name)) is None or (star and literal(host)):
        raise ValueError(f"{entry!r} is not a host. Write it like {_EXAMPLES}")
    if (address := literal(host)) is not None and reach_of(address) == "forbidden":
        raise ValueError(f"{entry!r} is a link-local, metadata or reserved address: never allowed")
    return star + host


def intersection(outer: Iterable[str], inner: Iterable[str]) -> tuple[str, ...]:
    """Entries that allow just what both lists do."""
    pairs = [(parse_rule(a), parse_rule(b)) for b in inner for a in outer]
    return tuple(dict.fromkeys(str(rule) for a, b in pairs if (rule := _common(a, b))))


def _common(a: Rule, b: Rule) -> Rule | None:
    host = b.host if a.names(b.host) else a.host if b.names(a.host) else None
    methods, paths = {a.method, b.method} - {None}, sorted(filter(None, (a.path, b.path)), key=len)
    if host is None or not set(a.ports) & set(b.ports) or len(methods) > 1:
        return None
    if paths and not _lies_under(paths[-1], paths[0]):
        return None
    rule = Rule(host, a.port or b.port, a.method or b.method, paths[-1] if paths else None)
    if rule.is_plain_tcp and not (a.is_plain_tcp and b.is_plain_tcp):
        return Rule(host, rule.port, None, "/")
    return rule


def _lies_under(path: str, prefix: str | None) -> bool:
    return prefix is None or path == prefix or path.startswith(f"{prefix.removesuffix('/')}/")


def _may_climb(path: str) -> bool:
    """Whether any server might read `..` in it: some decode twice, or take `\\` and `;` apart."""
    for _ in range(4 if len(path) <= _LONGEST_CHECKED else 0):
        try:
            decoded = unicodedata.normalize("NFKC", unquote(path, errors="strict"))
        except UnicodeError:
            return True
        if decoded == path:
            visible = re.sub(r"[\0- \x7f]", "", path)
            return bool(re.search(r"[/\\]\.{2,}([/\\;?#]|\Z)|%u[0-9a-fA-F]{4}", visible))
        path = decoded
    return True
