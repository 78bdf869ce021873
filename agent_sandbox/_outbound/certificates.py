"""The certificate authorities that the host trusts. These functions block to read its files."""

import os
import ssl

import certifi

_BUNDLE_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
# A Python from conda or uv has a bundle of its own, which lacks what a company has added here.
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",  # Debian, Ubuntu, Alpine and Arch
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",  # Fedora, Red Hat and Amazon Linux
    "/etc/ssl/ca-bundle.pem",  # SUSE
)


class UnreadableCertificates(Exception):
    """A bundle is missing or damaged. The message names no path, since a guest may read it."""


def bundles() -> tuple[str, ...]:
    """Return the bundle that the environment names, or else the system's and Python's."""
    configured = _configured_bundle()
    if configured:
        return (configured,)
    candidates = (*_SYSTEM_BUNDLES, ssl.get_default_verify_paths().cafile)
    found = [os.path.realpath(path) for path in candidates if path and os.path.isfile(path)]
    return tuple(dict.fromkeys(found)) or (certifi.where(),)


def client_context(paths: tuple[str, ...], folder: str | None) -> ssl.SSLContext:
    """Return a TLS context that trusts those bundles, and a folder of hashed certificates."""
    # From Python 3.13, `create_default_context` refuses the certificates of many a TLS proxy.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["http/1.1"])
    try:
        for path in paths:
            if os.path.isdir(path):
                context.load_verify_locations(capath=path)
            else:
                context.load_verify_locations(path, folder or None)
    except OSError:
        names = ", ".join(_BUNDLE_VARIABLES)
        raise UnreadableCertificates(
            f"the host's certificates cannot be read (see {names})"
        ) from None
    return context


def download_context() -> ssl.SSLContext:
    """Return a TLS context for the library's own downloads, which also trusts certifi's bundle."""
    paths = bundles()
    if not os.environ.get("SSL_CERT_FILE"):
        paths += (certifi.where(),)
    context = client_context(paths, os.environ.get("SSL_CERT_DIR"))
    if os.name == "nt" and not _configured_bundle():
        context.load_default_certs()  # Windows keeps them in a store, not in a file.
    return context


def _configured_bundle() -> str | None:
    return next(filter(None, map(os.environ.get, _BUNDLE_VARIABLES)), None)
