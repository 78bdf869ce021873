"""A certificate authority for one sandbox, with which the gateway terminates the guest's TLS."""

import hashlib
import os
import ssl
import tempfile
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from agent_sandbox._policy.addresses import parse_ip

_PEM = serialization.Encoding.PEM
_MAX_HOSTS = 64
_SIGNS_CERTIFICATES = x509.KeyUsage(
    key_cert_sign=True,
    crl_sign=True,
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    encipher_only=False,
    decipher_only=False,
)


class CertificateAuthority:
    """Signs certificates with keys that stay in this process's memory.

    Creating one blocks briefly, and so does `context_for`.
    """

    def __init__(self, seed: bytes | None = None) -> None:
        """Authorities with one secret `seed` are the same to a client, in any process."""
        secret = hashlib.sha256(seed or os.urandom(32)).digest()
        # With one byte fewer, the number is always below the curve's order.
        self._key = ec.derive_private_key(int.from_bytes(secret[1:]), ec.SECP256R1())
        self._server_key = ec.generate_private_key(ec.SECP256R1())
        self._name = _name(f"agent-microvm gateway {hashlib.sha256(secret).hexdigest()[:16]}")
        self.certificate = self._sign(
            self._name,
            self._key,
            critical=[x509.BasicConstraints(ca=True, path_length=0), _SIGNS_CERTIFICATES],
            others=[],
        ).decode()
        self.context_for = lru_cache(_MAX_HOSTS)(self._context_for)

    def _context_for(self, host: str, alias: str) -> ssl.SSLContext:
        """Return a server's TLS context, with a certificate for both names."""
        names = [_alternative_name(name) for name in {host, alias}]
        uses = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
        certificate = self._sign(
            _name("agent-microvm gateway"),
            self._server_key,
            critical=[x509.BasicConstraints(ca=False, path_length=None)],
            others=[x509.SubjectAlternativeName(names), uses],
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.options |= ssl.OP_NO_RENEGOTIATION
        context.num_tickets = 0
        context.set_alpn_protocols(["http/1.1"])
        # Python loads a key only from a file, so the file gets it encrypted.
        password = os.urandom(32).hex().encode()
        encryption = serialization.BestAvailableEncryption(password)
        key = self._server_key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, encryption)
        with tempfile.TemporaryDirectory() as folder:
            chain = Path(folder, "chain")
            chain.write_bytes(certificate + key)
            context.load_cert_chain(chain, password=password)
        return context

    def _sign(
        self,
        subject: x509.Name,
        key: ec.EllipticCurvePrivateKey,
        critical: list[x509.ExtensionType],
        others: list[x509.ExtensionType],
    ) -> bytes:
        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            issuer_name=self._name,
            subject_name=subject,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - timedelta(days=1),
            not_valid_after=now + timedelta(days=365),
        )
        identifiers = (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        )
        for extension in (*critical, *others, *identifiers):
            builder = builder.add_extension(extension, critical=extension in critical)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM)


def _alternative_name(host: str) -> x509.GeneralName:
    address = parse_ip(host)
    return x509.DNSName(host) if address is None else x509.IPAddress(address)


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])
