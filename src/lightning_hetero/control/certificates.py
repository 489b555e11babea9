"""Derives TLS certificates from a shared secret, so that machines need to exchange nothing else."""

import hashlib
import hmac
import ipaddress
from collections.abc import Iterable
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

_AUTHORITY = x509.Name.from_rfc4514_string("CN=lightning-hetero authority")
_MACHINE = x509.Name.from_rfc4514_string("CN=lightning-hetero machine")
_ROUNDS = 100_000  # An eavesdropper can test guesses at the secret offline.


class Credentials(NamedTuple):
    """One machine's TLS files, as PEM text."""

    authority: str
    certificate: str
    key: str


def issue(secret: bytes, hosts: Iterable[str] = ("localhost",)) -> Credentials:
    """Make a certificate for ``hosts`` (names or IP addresses) that every holder of ``secret`` trusts."""
    authority_key = ec.derive_private_key(int.from_bytes(_stretched(secret)) + 1, ec.SECP256R1())
    own_key = ec.generate_private_key(ec.SECP256R1())

    def sign(name: x509.Name, key: ec.EllipticCurvePrivateKey, extension: x509.ExtensionType) -> str:
        # The certificate is valid at any date, since the machines' clocks may be wrong.
        dates = datetime(1970, 1, 1), datetime(9999, 1, 1)
        builder = x509.CertificateBuilder(_AUTHORITY, name, key.public_key(), x509.random_serial_number(), *dates)
        signed = builder.add_extension(extension, critical=False).sign(authority_key, SHA256())
        return signed.public_bytes(Encoding.PEM).decode()

    return Credentials(
        sign(_AUTHORITY, authority_key, x509.BasicConstraints(ca=True, path_length=0)),
        sign(_MACHINE, own_key, x509.SubjectAlternativeName(list(map(_subject_name, hosts)))),
        own_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode(),
    )


def port_key(secret: bytes) -> str:
    """Return the key with which holders of ``secret`` sign their first bytes to the coordinator's port."""
    return hmac.digest(_stretched(secret), b"port", "sha256").hex()


@lru_cache(maxsize=1)
def _stretched(secret: bytes) -> bytes:
    return hashlib.pbkdf2_hmac("sha256", secret, b"lightning-hetero authority", _ROUNDS, dklen=31)


def _subject_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.encode("idna").decode())
