"""Works out who asks `taskworker web` for a file, and whether they may read it."""

import hmac
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

from cryptography import x509
from tornado.httputil import HTTPServerRequest

from worker.contracts.frontend import WebPlace
from worker.errors import SettingsError
from worker.logs import get_logger

SECRET_HEADER, SUBJECT_HEADER = "X-Proxy-Secret", "X-Client-DN"

_MIN_SECRET = 16
_PROXY_INFO = "1.3.6.1.5.5.7.1.14"


class Readers:
    def __init__(self, where: WebPlace, authorities: str | None) -> None:
        if not (where.certificate or where.secret_file):
            raise SettingsError(
                "Settings: `taskworker web` needs web_certificate or web_secret_file, to know who asks. "
                "Without them, every user and job of this machine could read all tasks' logs."
            )
        self._authorities = Path(authorities) if where.certificate and authorities else None
        self._secret = _read_secret(Path(where.secret_file)) if where.secret_file else None
        self._listed = {_comparable(subject) for subject in where.readers}

    def who_asks(self, request: HTTPServerRequest) -> str | None:
        """Return the subject of the client's own certificate, in the grid's form: /DC=org/CN=Name."""
        # Tornado has read the bytes of a header as Latin-1.
        given = request.headers.get(SECRET_HEADER, "").encode("latin-1")
        if self._secret and hmac.compare_digest(given, self._secret):
            return request.headers.get(SUBJECT_HEADER, "").encode("latin-1").decode(errors="replace") or None
        return _certified(request.connection, self._authorities) if self._authorities else None

    def admit(self, subject: str, owner: str | None) -> bool:
        asker = _comparable(subject)
        return asker in self._listed or (owner is not None and asker == _comparable(owner))


def _read_secret(file: Path) -> bytes:
    try:
        secret = file.read_bytes().removeprefix(b"\xef\xbb\xbf").strip()
    except OSError as error:
        raise SettingsError(f"Settings: web_secret_file cannot be read: {error}") from None
    if len(secret) < _MIN_SECRET or len(secret.splitlines()) > 1:
        raise SettingsError(
            f"Settings: web_secret_file must hold one line of at least {_MIN_SECRET} characters. "
            "`openssl rand -hex 32` makes one."
        )
    return secret


def _certified(connection: Any, authorities: Path) -> str | None:
    """Return the subject of the first certificate that is not a proxy: a proxy's maker chooses its CN."""
    # Python before 3.13 has the chain only on this inner object.
    for link in connection.stream.socket._sslobj.get_verified_chain() or ():
        certificate = x509.load_pem_x509_certificate(link.public_bytes().encode())
        if all(extension.oid.dotted_string != _PROXY_INFO for extension in certificate.extensions):
            if _is_revoked(certificate, authorities):
                return None
            return "".join(f"/{part.rfc4514_attribute_name}={part.value!s}" for part in certificate.subject)
    return None


def _is_revoked(certificate: x509.Certificate, authorities: Path) -> bool:
    """Check the CRLs ourselves. OpenSSL rejects all users of a CA without a CRL, and never rereads one."""
    lists = (_revoked_in(file, file.stat().st_mtime_ns) for file in authorities.glob("*.r[0-9]"))
    return any(issuer == certificate.issuer and certificate.serial_number in its for issuer, its in lists)


@lru_cache(maxsize=1024)
def _revoked_in(file: Path, _changed: int) -> tuple[x509.Name | None, frozenset[int]]:
    try:
        revocations = x509.load_pem_x509_crl(file.read_bytes())
    except (OSError, ValueError) as error:
        get_logger().warning("A revocation list cannot be read", file=str(file), error=str(error))
        return None, frozenset()
    return revocations.issuer, frozenset(entry.serial_number for entry in revocations)


def _comparable(subject: str) -> bytes:
    """Programs differ in how they write accents, and in what they call the parts other than CN."""
    plain = re.sub(rb"\\x([0-9A-Fa-f]{2})", lambda code: bytes([int(code[1], 16)]), subject.strip().encode())
    return re.sub(rb"/(?!CN=)[\w.]+=", b"/=", plain)
