"""The authority that tools trust. It is made anew in each application process, and never stored."""

import ssl
import tempfile
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import lru_cache
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

_PEM = serialization.Encoding.PEM
_ISSUER = x509.Name.from_rfc4514_string("CN=Tool sandbox proxy")
_SUBJECT = x509.Name.from_rfc4514_string("O=Tool sandbox proxy")
# The key lives no longer than its process, so no date has to limit it, and no clock can spoil it.
_VALID = datetime(2020, 1, 1, tzinfo=UTC), datetime(2120, 1, 1, tzinfo=UTC)
_USAGES = """digital_signature content_commitment key_encipherment data_encipherment key_agreement
    key_cert_sign crl_sign encipher_only decipher_only""".split()


@dataclass(frozen=True, slots=True)
class Authority:
    certificate: bytes
    key: bytes = field(repr=False)


def new_authority() -> Authority:
    key = ec.generate_private_key(ec.SECP256R1())
    builder = _builder(_ISSUER, key, key, "key_cert_sign")
    builder = builder.add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
    return Authority(builder.sign(key, hashes.SHA256()).public_bytes(_PEM), _private(key))


@lru_cache(maxsize=1024)
def server_context(authority: Authority, name: str) -> ssl.SSLContext:
    """With which the proxy answers a tool as the host `name`."""
    signer = serialization.load_pem_private_key(authority.key, None)
    if not isinstance(signer, ec.EllipticCurvePrivateKey):
        raise TypeError("The authority's key is of another kind.")
    key = ec.generate_private_key(ec.SECP256R1())
    certificate = (
        _builder(_SUBJECT, key, signer, "digital_signature")
        .add_extension(x509.SubjectAlternativeName([_general_name(name)]), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(signer, hashes.SHA256())
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    context.num_tickets = 0  # a worker does not live long enough to use one
    with tempfile.TemporaryFile(buffering=0) as file:  # `ssl` reads keys from files alone
        file.write(certificate.public_bytes(_PEM) + _private(key))
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context


def _builder(
    subject: x509.Name,
    key: ec.EllipticCurvePrivateKey,
    signer: ec.EllipticCurvePrivateKey,
    usage: str,
) -> x509.CertificateBuilder:
    """With the extensions that Python demands."""
    public, serial = key.public_key(), x509.random_serial_number()
    signed_by = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
    return (
        x509.CertificateBuilder(_ISSUER, subject, public, serial, *_VALID)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
        .add_extension(signed_by, critical=False)
        .add_extension(x509.KeyUsage(**{each: each == usage for each in _USAGES}), critical=True)
    )


def _general_name(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(name))
    except ValueError:
        return x509.DNSName(name)


def _private(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
