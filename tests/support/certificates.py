"""A throw-away certificate authority, with server and client certificates and grid proxies."""

import ipaddress
import ssl
import subprocess
import tempfile
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.x509.oid import NameOID

PROXY_CERT_INFO = x509.ObjectIdentifier("1.3.6.1.5.5.7.1.14")
# ProxyCertInfo in DER, with the policies "inherit all" of RFC 3820 and "limited" of Globus.
FULL_PROXY = bytes.fromhex("300c300a06082b06010505071501")
LIMITED_PROXY = bytes.fromhex("300f300d060b2b060104019b5001010109")
YEAR_H = 365 * 24


@dataclass(frozen=True)
class Identity:
    certificate: Path
    key: Path
    dn: str
    """In the grid's form: /DC=test/CN=alice."""


class Authority:
    """Keeps its files in `folder`. `ca_file` is its certificate; `ca_folder` has the grid's layout."""

    def __init__(self, folder: Path, name: str = "Throw-away CA"):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self._key = _new_key()
        self._name = _name(name)
        certificate = _sign(self._name, self._key, self._name, self._key, YEAR_H, authority=True)
        self.ca_file = folder / "ca.pem"
        self.ca_file.write_bytes(_pem(certificate))
        self.ca_folder = folder / "certificates"
        self.ca_folder.mkdir(exist_ok=True)
        # Java's grid libraries look for the old hash.
        hashing = ["openssl", "x509", "-noout", "-hash", "-subject_hash_old", "-in", self.ca_file]
        for stem in subprocess.check_output(hashing, text=True).split():
            (self.ca_folder / f"{stem}.0").write_bytes(_pem(certificate))
            (self.ca_folder / f"{stem}.signing_policy").write_text(
                f"access_id_CA X509 '/DC=test/CN={name}'\npos_rights globus CA:sign\n"
                "cond_subjects globus '\"/DC=test/*\"'\n"
            )

    def server(self, *hosts: str) -> Identity:
        """By default for localhost and 127.0.0.1."""
        hosts = hosts or ("localhost", "127.0.0.1")
        names = [
            x509.IPAddress(ipaddress.ip_address(h)) if h[0].isdigit() else x509.DNSName(h) for h in hosts
        ]
        return self._issue(hosts[0], YEAR_H, x509.SubjectAlternativeName(names))

    def client(self, name: str, hours: float = YEAR_H) -> Identity:
        return self._issue(name, hours)

    def proxy(self, owner: Identity, hours: float = 168, *, limited: bool = False) -> Path:
        """Return a private file with an RFC 3820 proxy, its key and its chain. `owner` may be a proxy."""
        chain = x509.load_pem_x509_certificates(owner.certificate.read_bytes())
        signer = serialization.load_pem_private_key(
            owner.key.read_bytes(), None, unsafe_skip_rsa_key_validation=True
        )
        key = _new_key()
        serial = x509.NameAttribute(NameOID.COMMON_NAME, str(x509.random_serial_number() % 10**9))
        info = x509.UnrecognizedExtension(PROXY_CERT_INFO, LIMITED_PROXY if limited else FULL_PROXY)
        proxy = _sign(x509.Name([*chain[0].subject, serial]), key, chain[0].subject, signer, hours, info)
        return self._save(_pem(proxy) + _key_pem(key) + b"".join(map(_pem, chain)))

    def revoke(self, identity: Identity) -> None:
        """Write a revocation list into `ca_folder`, as fetch-crl does."""
        now = datetime.now(UTC)
        serial = x509.load_pem_x509_certificate(identity.certificate.read_bytes()).serial_number
        entry = x509.RevokedCertificateBuilder(serial, now).build()
        builder = x509.CertificateRevocationListBuilder(self._name, now, now + timedelta(days=1), [], [entry])
        for authority in self.ca_folder.glob("*.0"):
            authority.with_suffix(".r0").write_bytes(_pem(builder.sign(self._key, hashes.SHA256())))

    def server_context(self, server: Identity, *, require_client: bool = True) -> ssl.SSLContext:
        """For a stand-in's socket. Accepts proxies as client certificates."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(server.certificate, server.key)
        context.load_verify_locations(self.ca_file)
        context.verify_mode = ssl.CERT_REQUIRED if require_client else ssl.CERT_OPTIONAL
        context.verify_flags |= ssl.VERIFY_ALLOW_PROXY_CERTS
        return context

    def tls_settings(self, service: Identity) -> dict[str, str]:
        """The [tls] table of a TaskWorker that has this identity."""
        return {"certificate": str(service.certificate), "key": str(service.key), "ca": str(self.ca_folder)}

    def _issue(self, common_name, hours, extension=None):
        key = _new_key()
        certificate = _sign(_name(common_name), key, self._name, self._key, hours, extension)
        return Identity(
            self._save(_pem(certificate)), self._save(_key_pem(key)), f"/DC=test/CN={common_name}"
        )

    def _save(self, content):
        with tempfile.NamedTemporaryFile(dir=self.folder, suffix=".pem", delete=False) as file:
            file.write(content)
        return Path(file.name)


def _new_key():
    return rsa.generate_private_key(65537, 2048)


def _name(common_name):
    parts = ((NameOID.DOMAIN_COMPONENT, "test"), (NameOID.COMMON_NAME, common_name))
    return x509.Name([x509.NameAttribute(*part) for part in parts])


def _sign(subject, key, issuer, issuer_key, hours, extension=None, *, authority=False):
    now = datetime.now(UTC)
    end = now + timedelta(hours=hours)
    usage = x509.KeyUsage(True, False, not authority, False, False, authority, authority, False, False)
    builder = (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(min(now, end) - timedelta(minutes=10))
        .not_valid_after(end)
        .add_extension(x509.BasicConstraints(authority, None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()), False)
    )
    if extension is not None:
        builder = builder.add_extension(extension, critical=extension.oid == PROXY_CERT_INFO)
    return builder.sign(issuer_key, hashes.SHA256())


def _pem(certificate):
    return certificate.public_bytes(serialization.Encoding.PEM)


def _key_pem(key):
    return key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )
