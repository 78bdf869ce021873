"""Credentials that the gateway adds to requests, and that a guest never holds."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NoReturn, Self

from agent_sandbox._errors import InvalidArgumentError
from agent_sandbox._policy import network

_PLACEHOLDER_PREFIX = "sandbox-secret-"
_HEADER = re.compile(r"[A-Za-z0-9_-]{1,128}")
_VALUE = re.compile(r"[!-~]([ -~]{0,16382}[!-~])?")
_HEADERS_OF_THE_PROTOCOL = {
    *("host", "connection", "content-length", "transfer-encoding", "upgrade", "te", "trailer"),
    *("expect", "range", "accept-encoding", "keep-alive", "proxy-authorization"),
}
_CREDENTIAL_NAME = re.compile(
    r"(^|_)(TOKEN|SECRET|CREDENTIALS?|PASSPHRASE|(API|ACCESS|SECRET|PRIVATE|AUTH)_?KEY)(_?[0-9]*)$"
    r"|PASSW(OR)?D$",
    re.IGNORECASE,
)
_CREDENTIAL_VALUE = re.compile(
    r"(?<![\w-])(sk-[\w-]{20}|[sr]k_(live|test)_\w{16}|gh[pousr]_\w{30}|github_pat_\w{20}"
    r"|glpat-[\w-]{20}|xox[abeprs]-[\w-]{10}|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35}|hf_[A-Za-z0-9]{30}"
    r"|eyJ[\w-]{8,2000}\.eyJ)|-----BEGIN [A-Z ]{0,20}PRIVATE KEY"
    rf"|://[^/\s:@]{{0,200}}:(?!{_PLACEHOLDER_PREFIX})[^/\s@]{{1,500}}@"
)


class Secret:
    """A value that the gateway puts into one header of requests to `hosts`, and nowhere else.

    `hosts` are spelled as in `Policy.network`, and grant no access by themselves.
    """

    __slots__ = ("_header", "_hosts", "_value")

    def __init__(self, value: str, hosts: Iterable[str], header: str = "Authorization") -> None:
        value = getattr(value, "get_secret_value", lambda: value)()
        if not isinstance(value, str) or not _VALUE.fullmatch(value):
            raise InvalidArgumentError(
                "A Secret's value must be a string that can stand in a header: printable ASCII, "
                "not empty, and with no space or line break around it."
            )
        listed = () if isinstance(hosts, str) or not isinstance(hosts, Iterable) else tuple(hosts)
        if not listed or not all(isinstance(host, str) for host in listed):
            raise InvalidArgumentError("A Secret's hosts must be a list, as ['api.example.com'].")
        try:
            for host in listed:
                network.parse_rule(host)
        except ValueError as error:
            problem = str(error).replace(value, "***") if len(value) > 3 else error
            raise InvalidArgumentError(f"In a Secret's hosts, {problem}.") from None
        if not isinstance(header, str) or not _HEADER.fullmatch(header):
            raise InvalidArgumentError("A Secret's header must be a name, such as 'X-Api-Key'.")
        if header.lower() in _HEADERS_OF_THE_PROTOCOL:
            raise InvalidArgumentError(f"The header {header} is HTTP's own, and takes no Secret.")
        self._value, self._hosts, self._header = value, listed, header

    @property
    def hosts(self) -> tuple[str, ...]:
        return self._hosts

    @property
    def header(self) -> str:
        return self._header

    def __repr__(self) -> str:
        return f"Secret(***, hosts={list(self.hosts)!r}, header={self.header!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Secret) and self.hosts == other.hosts and _same_key(self, other)

    def __hash__(self) -> int:
        return hash(self.hosts)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise InvalidArgumentError(
            "A Secret is never pickled, which would write its value out. Make the Policy in the "
            "process that uses it."
        )


class Secrets(Mapping[str, Secret]):
    """By the name of the variable. Unlike a dict, it is immutable and has a hash."""

    def __init__(
        self, secrets: Mapping[str, Secret] | None = None, withheld: Iterable[Secret] = ()
    ) -> None:
        self._secrets = dict(secrets or {})
        self.withheld = frozenset(withheld) - set(self._secrets.values())
        """Those that narrowing took away. Their hosts may still give them back."""

    def __getitem__(self, name: str) -> Secret:
        return self._secrets[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._secrets)

    def __len__(self) -> int:
        return len(self._secrets)

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) is True and self.withheld == getattr(other, "withheld", set())

    def __hash__(self) -> int:
        return hash(frozenset(self._secrets))

    def __repr__(self) -> str:
        return repr(self._secrets)


def placeholder(name: str) -> str:
    """It follows from the name alone, so that it still works in a fork or a loaded sandbox."""
    return _PLACEHOLDER_PREFIX + hashlib.sha256(name.encode()).hexdigest()[:24]


def looks_like_credential(name: str, value: str, known: Mapping[str, Secret]) -> bool:
    if any(len(secret._value) > 3 and secret._value in value for secret in every_known(known)):
        return True
    if not value or value.startswith(_PLACEHOLDER_PREFIX):
        return False
    return bool(_CREDENTIAL_NAME.search(name) or _CREDENTIAL_VALUE.search(value))


def intersection(outer: Mapping[str, Secret], inner: Mapping[str, Secret]) -> Secrets:
    common = {}
    for name in inner.keys() & outer.keys():
        a, b = outer[name], inner[name]
        if _same_key(a, b) and (hosts := network.intersection(a.hosts, b.hosts)):
            common[name] = Secret(b._value, hosts, b.header)
    return Secrets(common, every_known(outer) | every_known(inner))


def every_known(secrets: Mapping[str, Secret]) -> set[Secret]:
    return {*secrets.values(), *getattr(secrets, "withheld", ())}


def _same_key(a: Secret, b: Secret) -> bool:
    return a._value == b._value and a.header.lower() == b.header.lower()
