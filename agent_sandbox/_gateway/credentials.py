"""Puts each secret's value in place of its placeholder, in its own header, for its own hosts."""

import base64
import binascii
from collections.abc import Mapping
from dataclasses import dataclass, field

from agent_sandbox._gateway.masking import spellings
from agent_sandbox._gateway.messages import Headers
from agent_sandbox._gateway.reports import Attempt
from agent_sandbox._policy import Secret
from agent_sandbox._policy.addresses import is_loopback
from agent_sandbox._policy.network import parse_rule
from agent_sandbox._policy.secrets import every_known, placeholder


@dataclass
class Signed:
    headers: Headers = field(repr=False)
    hidden: set[bytes] = field(repr=False)
    """What must not come back in the reply."""
    names: list[str] = field(default_factory=list)


class Credentials:
    def __init__(self, secrets: Mapping[str, Secret]) -> None:
        self._secrets = secrets
        self._hidden = {
            text for secret in every_known(secrets) for text in spellings(secret._value)
        }

    def sign(self, headers: Headers, request: Attempt, *, over_tls: bool) -> Signed:
        signed = Signed(list(headers), set(self._hidden))
        for name, secret in self._secrets.items():
            stand_in = placeholder(name).encode()
            for index, (header, value) in enumerate(signed.headers):
                if (real := _swapped(value, stand_in, secret._value.encode())) == value:
                    continue
                if problem := _why_not(secret, header, request, over_tls):
                    request.reports.tell(f"{name} was not sent with {request}: {problem}.")
                    continue
                signed.headers[index] = header, real
                signed.names.append(name)
                if _basic_login(value) is not None:
                    signed.hidden.add(real.split()[1].rstrip(b"="))
                break
        return signed


def _why_not(secret: Secret, header: bytes, request: Attempt, over_tls: bool) -> str | None:
    path = (request.path or "").partition("?")[0]
    if not any(
        rule.reaches(request.host, request.port or 0) and rule.allows(request.method or "", path)
        for rule in map(parse_rule, secret.hosts)
    ):
        return f"it is only for {', '.join(secret.hosts[:5])}"
    if header.decode().lower() != secret.header.lower():
        return f"it works only in the {secret.header} header"
    return None if over_tls or is_loopback(request.host) else "it is sent only over HTTPS"


def _swapped(value: bytes, stand_in: bytes, secret: bytes) -> bytes:
    if (login := _basic_login(value)) is not None and stand_in in login:
        return b"Basic " + base64.b64encode(login.replace(stand_in, secret, 1))
    return value.replace(stand_in, secret, 1)


def _basic_login(value: bytes) -> bytes | None:
    scheme, _, encoded = value.partition(b" ")
    try:
        return (
            base64.b64decode(encoded.strip(), validate=True) if scheme.lower() == b"basic" else None
        )
    except binascii.Error:
        return None
