"""Works around a bug of voms-clients 2.1.0~rc3, which Debian 12 has."""

from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

PEM = serialization.Encoding.PEM


def add_identified_proxy(path: Path) -> None:
    """Replace the proxy with a child proxy that has the same lifetime and rights, and a key identifier.

    voms-clients 2.1.0~rc3, which Debian 12 has, cannot sign with a proxy that lacks a subject key identifier,
    and MyProxy's proxies all lack one. It then leaves the file unchanged, and reports success.
    """
    content = path.read_bytes()
    chain = x509.load_pem_x509_certificates(content)
    signer = serialization.load_pem_private_key(content, None)
    assert isinstance(signer, rsa.RSAPrivateKey), "myproxy-logon makes RSA keys"
    key = rsa.generate_private_key(65537, signer.key_size)
    parent, serial = chain[0], x509.random_serial_number() % 2**31 + 1
    number = x509.RelativeDistinguishedName([x509.NameAttribute(x509.NameOID.COMMON_NAME, str(serial))])
    builder = x509.CertificateBuilder(
        issuer_name=parent.subject,
        subject_name=x509.Name([*parent.subject.rdns, number]),
        public_key=key.public_key(),
        serial_number=serial,
        not_valid_before=parent.not_valid_before_utc,
        not_valid_after=parent.not_valid_after_utc,
        extensions=[item for item in parent.extensions if item.critical],
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    key_text = key.private_bytes(
        PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    )
    certificate = builder.sign(signer, hashes.SHA256())
    path.write_bytes(
        certificate.public_bytes(PEM) + key_text + b"".join(older.public_bytes(PEM) for older in chain)
    )
