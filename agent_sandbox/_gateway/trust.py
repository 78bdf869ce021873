"""The certificate authorities that the host trusts. These functions block to read its files."""

import os
import re
import ssl
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import certifi

from agent_sandbox._gateway.access import Unreachable

_BUNDLE_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----([\s\w+/=]+)-----END CERTIFICATE-----")


def verifying_context() -> ssl.SSLContext:
    """Return a client's TLS context that trusts what the host does."""
    return _context(_bundle(), os.environ.get("SSL_CERT_DIR"))


def extra_certificates() -> str:
    """Return, as PEM, the authorities that the host trusts and an image does not.

    The guest needs them where its TLS passes through unread, and its own client verifies.
    """
    return _read_extra_certificates(_bundle())


def _bundle() -> str:
    for variable in _BUNDLE_VARIABLES:
        path = os.environ.get(variable)
        if path:
            return path
    return ssl.get_default_verify_paths().cafile or certifi.where()


@lru_cache(maxsize=4)
def _context(bundle: str, folder: str | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["http/1.1"])
    try:
        if os.path.isdir(bundle):
            context.load_verify_locations(capath=bundle)
        else:
            context.load_verify_locations(bundle, folder or None)
    except OSError:
        names = ", ".join(_BUNDLE_VARIABLES)
        raise Unreachable(f"the host's certificates cannot be read (see {names})") from None
    return context


@lru_cache(maxsize=4)
def _read_extra_certificates(bundle: str) -> str:
    known = _certificates(certifi.where())
    return "".join(f"{pem}\n" for body, pem in _certificates(bundle).items() if body not in known)


def _certificates(path: str) -> dict[str, str]:
    """Return a bundle's PEM blocks, keyed by their base64 without white space."""
    with suppress(OSError):
        found = _CERTIFICATE.finditer(Path(path).read_text(errors="replace"))
        return {"".join(match[1].split()): match[0] for match in found}
    return {}
