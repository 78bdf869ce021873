"""Credentials that the gateway adds to requests, and that a guest never holds."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NoReturn, Self

from agent_sandbox._errors import InvalidArgumentError
from agent_sandbox._policy import network
from agent_sandbox._policy.errors import InvalidSecretError

_PLACEHOLDER_PREFIX = "sandbox-secret-"
_HEADER = re.compile(r"[A-Za-z0-9_-]{1,128}")
_VALUE = re.compile(r"[!-~]([ -~]{0,16382}[!-~])?")
# A shorter value would turn up in other text by chance.
_MIN_SEARCHED_CHARS = 4
_RESERVED_HEADERS = {
    "accept-encoding",
    "connection",
    "content-length",
    "expect",
    "host",
    "keep-alive",
    "proxy-authorization",
    "range",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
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
    """A credential that the sandbox's code can use but cannot read.

    The guest gets a placeholder. The gateway replaces it with the value in one header of requests
    to `hosts`, and masks the value in their replies. A secret is immutable, cannot be pickled, and
    never shows its value in a `repr` or an error.

    Args:
        value: The credential, in printable ASCII. pydantic's `SecretStr` is accepted too.
        hosts: Where it may be sent, written like the entries of `Policy.network`. They grant no
            access by themselves.
        header: The request header in which the placeholder is replaced.

    Raises:
        InvalidArgumentError: The value cannot go in a header, `hosts` is empty or has an invalid
            entry, or `header` is not a name or is one that HTTP itself uses, such as `Host`.

    The placeholder is replaced only in a request that goes by HTTPS, or to a loopback address. In
    the header it may follow `Bearer`, or be part of a Basic login. Anywhere else it is sent as it
    is, and the model is told why. So a secret cannot go into a URL, a body or a database's login,
    and cannot sign a request, as AWS's keys must.

    In a reply, the value is overwritten with `*`, also in its JSON, URL, HTML and base64 spellings.
    Those replies can therefore be neither compressed nor partial, and the end of an unfinished line
    arrives with the next chunk. Masking cannot stop an echo that is otherwise transformed or cut
    short.

    The value is in no guest, snapshot, save or log, and a serialised policy has lost it.
    """

    __slots__ = ("_header", "_hosts", "_value")

    def __init__(self, value: str, hosts: Iterable[str], header: str = "Authorization") -> None:
        self._value = _validate_value(value)
        self._hosts = _validate_hosts(hosts, self._value)
        self._header = _validate_header(header)

    @property
    def hosts(self) -> tuple[str, ...]:
        """The entries that say where the value may be sent."""
        return self._hosts

    @property
    def header(self) -> str:
        """The name of the request header that may carry the value."""
        return self._header

    def __repr__(self) -> str:
        return f"Secret(***, hosts={list(self.hosts)!r}, header={self.header!r})"

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Secret)
            and self.hosts == other.hosts
            and _same_credential(self, other)
        )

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
    """An immutable, hashable mapping from the names of environment variables to secrets."""

    def __init__(
        self, secrets: Mapping[str, Secret] | None = None, withheld: Iterable[Secret] = ()
    ) -> None:
        self._secrets = dict(secrets or {})
        self.withheld = frozenset(withheld) - set(self._secrets.values())
        """The secrets that narrowing removed. Their hosts may echo them, so they stay masked."""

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
    """Return what the guest sees in place of a secret.

    It depends only on the name, so that it still works in a fork or a loaded sandbox.
    """
    return _PLACEHOLDER_PREFIX + hashlib.sha256(name.encode()).hexdigest()[:24]


def looks_like_credential(name: str, value: str, known: Mapping[str, Secret]) -> bool:
    """Return whether an environment variable seems to hold a credential."""
    for secret in including_withheld(known):
        if len(secret._value) >= _MIN_SEARCHED_CHARS and secret._value in value:
            return True
    if not value or value.startswith(_PLACEHOLDER_PREFIX):
        return False
    return bool(_CREDENTIAL_NAME.search(name) or _CREDENTIAL_VALUE.search(value))


def intersection(outer: Mapping[str, Secret], inner: Mapping[str, Secret]) -> Secrets:
    """Return the secrets that both have, each for the hosts that both allow."""
    common = {}
    for name in inner.keys() & outer.keys():
        if not _same_credential(outer[name], inner[name]):
            continue
        hosts = network.intersection(outer[name].hosts, inner[name].hosts)
        if hosts:
            common[name] = Secret(inner[name]._value, hosts, inner[name].header)
    return Secrets(common, withheld=including_withheld(outer) | including_withheld(inner))


def including_withheld(secrets: Mapping[str, Secret]) -> set[Secret]:
    """Return the secrets, including those that narrowing withheld."""
    return {*secrets.values(), *getattr(secrets, "withheld", ())}


def _validate_value(value: object) -> str:
    if hasattr(value, "get_secret_value"):
        value = value.get_secret_value()
    if not isinstance(value, str) or not _VALUE.fullmatch(value):
        raise InvalidSecretError(
            "A Secret's value must be a string that can stand in a header: printable ASCII, "
            "not empty, and with no space or line break around it.",
            "value",
        )
    return value


def _validate_hosts(hosts: object, value: str) -> tuple[str, ...]:
    entries = tuple(hosts) if isinstance(hosts, Iterable) and not isinstance(hosts, str) else ()
    if not entries or not all(isinstance(entry, str) for entry in entries):
        message = "A Secret's hosts must be a list, as ['api.example.com']."
        raise InvalidSecretError(message, "hosts")
    try:
        for entry in entries:
            if network.parse_rule(entry).host == network.ANY_PUBLIC_HOST:
                raise ValueError("'*' would give the value to anyone. Name the hosts")
    except ValueError as error:
        problem = str(error)
        if len(value) >= _MIN_SEARCHED_CHARS:  # The entry is quoted, and may contain the value.
            problem = problem.replace(value, "***")
        raise InvalidSecretError(f"In a Secret's hosts, {problem}.", "hosts") from None
    return entries


def _validate_header(header: object) -> str:
    if not isinstance(header, str) or not _HEADER.fullmatch(header):
        raise InvalidSecretError("A Secret's header must be a name, such as 'X-Api-Key'.", "header")
    if header.lower() in _RESERVED_HEADERS:
        message = f"The header {header} is HTTP's own, and takes no Secret."
        raise InvalidSecretError(message, "header")
    return header


def _same_credential(a: Secret, b: Secret) -> bool:
    return a._value == b._value and a.header.lower() == b.header.lower()
