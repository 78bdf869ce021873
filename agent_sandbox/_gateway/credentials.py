"""Replaces a secret's placeholder with its value, only in its header and for its hosts."""

import base64
import binascii
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from agent_sandbox._gateway.masking import spellings
from agent_sandbox._gateway.reports import Attempt
from agent_sandbox._policy import Secret
from agent_sandbox._policy.addresses import is_loopback
from agent_sandbox._policy.network import parse_rule
from agent_sandbox._policy.secrets import including_withheld, placeholder

if TYPE_CHECKING:
    from agent_sandbox._gateway.messages import Headers

_MAX_HOSTS_SHOWN = 5
# Each value adds to the time that masking takes.
_MAX_OLD_VALUES = 64


@dataclass
class Injected:
    """A request's headers, once the secrets are in them."""

    headers: "Headers" = field(repr=False)
    hidden: set[bytes] = field(repr=False)
    """What must not come back in the reply."""
    names: list[str] = field(default_factory=list)
    """The names of the secrets that were put in."""


class Credentials:
    def __init__(self, secrets: Mapping[str, Secret]) -> None:
        self._spellings: dict[str, set[bytes]] = {}
        """For each value, the oldest first."""
        self._hidden_in_open_replies: WeakValueDictionary[int, set[bytes]] = WeakValueDictionary()
        self.set_values(secrets)

    def set_values(self, secrets: Mapping[str, Secret]) -> None:
        """Send these from the next request on. The earlier values stay masked."""
        self._secrets = secrets
        values = {secret._value for secret in including_withheld(secrets)}
        for value in values:
            self._spellings.pop(value, None)
            self._spellings[value] = spellings(value)
        while len(self._spellings) > len(values) + _MAX_OLD_VALUES:
            del self._spellings[next(iter(self._spellings))]
        self._hidden: set[bytes] = set().union(*self._spellings.values())
        # A reply that began earlier, such as a stream of a server's log, may echo a new value.
        for hidden in self._hidden_in_open_replies.values():
            hidden.update(self._hidden)

    def inject(self, headers: "Headers", request: Attempt, *, over_tls: bool) -> Injected:
        """Put each secret in at most once. Where one may not go, the model is told why."""
        injected = Injected(list(headers), set(self._hidden))
        self._hidden_in_open_replies[id(injected.hidden)] = injected.hidden
        for name, secret in self._secrets.items():
            stand_in = placeholder(name).encode()
            for index, (header, value) in enumerate(injected.headers):
                real_value = _substitute(value, stand_in, secret._value.encode())
                if real_value == value:
                    continue
                problem = _refusal_reason(secret, header, request, over_tls)
                if problem is not None:
                    request.reports.add_note(f"{name} was not sent with {request}: {problem}.")
                    continue
                injected.headers[index] = header, real_value
                injected.names.append(name)
                if _basic_login(value) is not None:
                    encoded_login = real_value.split()[1]
                    injected.hidden.add(encoded_login.rstrip(b"="))
                break
        return injected


def _refusal_reason(secret: Secret, header: bytes, request: Attempt, over_tls: bool) -> str | None:
    path = (request.path or "").partition("?")[0]
    if not any(
        rule.matches_destination(request.host, request.port or 0)
        and rule.allows(request.method or "", path)
        for rule in map(parse_rule, secret.hosts)
    ):
        return f"it is only for {', '.join(secret.hosts[:_MAX_HOSTS_SHOWN])}"
    if header.decode().lower() != secret.header.lower():
        return f"it works only in the {secret.header} header"
    if not over_tls and not is_loopback(request.host):
        return "it is sent only over HTTPS"
    return None


def _substitute(value: bytes, stand_in: bytes, secret: bytes) -> bytes:
    login = _basic_login(value)
    if login is not None and stand_in in login:
        return b"Basic " + base64.b64encode(login.replace(stand_in, secret, 1))
    return value.replace(stand_in, secret, 1)


def _basic_login(value: bytes) -> bytes | None:
    """Return the decoded `user:password` of a Basic header, or None for any other value."""
    scheme, _, encoded = value.partition(b" ")
    if scheme.lower() != b"basic":
        return None
    try:
        return base64.b64decode(encoded.strip(), validate=True)
    except binascii.Error:
        return None
