"""The certificate authorities that the host trusts. These functions block to read its files."""

import os
import re
import ssl
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import certifi

from agent_sandbox._gateway.access import Unreachable
from agent_sandbox._outbound import certificates

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----([\s\w+/=]+)-----END CERTIFICATE-----")


def verifying_context() -> ssl.SSLContext:
    """Return a client's TLS context that trusts what the host does."""
    return _context(certificates.bundles(), os.environ.get("SSL_CERT_DIR"))


def extra_certificates() -> str:
    """Return, as PEM, the authorities that the host trusts and an image does not.

    The guest needs them where its TLS passes through unread, and its own client verifies.
    """
    return _read_extra_certificates(certificates.bundles())


@lru_cache(maxsize=4)
def _context(bundles: tuple[str, ...], folder: str | None) -> ssl.SSLContext:
    try:
        return certificates.client_context(bundles, folder)
    except certificates.UnreadableCertificates as error:
        raise Unreachable(str(error)) from None


@lru_cache(maxsize=4)
def _read_extra_certificates(bundles: tuple[str, ...]) -> str:
    known = _certificates(certifi.where())
    trusted: dict[str, str] = {}
    for bundle in bundles:
        trusted |= _certificates(bundle)
    return "".join(f"{pem}\n" for body, pem in trusted.items() if body not in known)


def _certificates(path: str) -> dict[str, str]:
    """Return a bundle's PEM blocks, keyed by their base64 without white space."""
    with suppress(OSError):
        found = _CERTIFICATE.finditer(Path(path).read_text(errors="replace"))
        return {"".join(match[1].split()): match[0] for match in found}
    return {}
