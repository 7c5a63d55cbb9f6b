"""A certificate authority made on the spot, and its certificate for the loopback address."""

import datetime
import ipaddress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_PEM = serialization.Encoding.PEM


def write_certificates(directory):
    """Writes ``public.crt`` and ``private.key`` for a server, and ``ca.crt`` for its clients."""
    authority_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)

    def issue(name, public_key, extensions):
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={n}") for n in ("authority", name))
        builder = x509.CertificateBuilder(
            issuer, subject, public_key, x509.random_serial_number(), now - day, now + day
        )
        for extension in [  # Python 3.13 insists on the identifiers
            x509.SubjectKeyIdentifier.from_public_key(public_key),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()),
            *extensions,
        ]:
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        return builder.sign(authority_key, hashes.SHA256()).public_bytes(_PEM)

    signs_certificates = x509.KeyUsage(*[False] * 5, True, *[False] * 3)
    powers = [x509.BasicConstraints(ca=True, path_length=0), signs_certificates]
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    (directory / "ca.crt").write_bytes(issue("authority", authority_key.public_key(), powers))
    (directory / "public.crt").write_bytes(issue("loopback", key.public_key(), [address]))
    (directory / "private.key").write_bytes(
        key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
