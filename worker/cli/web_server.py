"""Serves a front end's web folders over HTTP or HTTPS, to each task's owner and to the listed readers."""

import asyncio
import hmac
import re
import signal
import ssl
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

from cryptography import x509
from redis import RedisError
from tornado.httpserver import HTTPServer
from tornado.httputil import HTTPServerRequest
from tornado.iostream import StreamClosedError
from tornado.web import Application, HTTPError, RequestHandler

from worker.contracts.frontend import FrontEnd, WebPlace
from worker.errors import Fail, SettingsError, TaskWorkerError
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


class _Files(RequestHandler):
    def initialize(self, front_end: FrontEnd, readers: Readers) -> None:
        self._front_end, self._readers = front_end, readers

    def set_default_headers(self) -> None:
        # A job's log is the user's text: no browser may take it for a page.
        self.set_header("X-Content-Type-Options", "nosniff")
        self.set_header("Content-Security-Policy", "default-src 'none'")
        self.set_header("Cache-Control", "no-store")

    async def get(self, path: str) -> None:
        subject = self._readers.who_asks(self.request)
        if subject is None:
            return self._refuse(f"Send a valid certificate, or {SECRET_HEADER} and {SUBJECT_HEADER}.")
        try:
            exact = await asyncio.to_thread(self._front_end.web_file, path)
            file = exact or await asyncio.to_thread(self._front_end.web_file, f"{path}/")
            if file is None:
                raise HTTPError(404)
            if not self._readers.admit(subject, file.owner):
                return self._refuse(f"{subject} did not submit this task, and is not among the web_readers.")
            if exact is None:
                # A front end may show a folder's address without the final slash.
                return self.redirect(f"./{path.rpartition('/')[2]}/")
            self.set_header("Content-Type", file.content_type)
            while (chunk := await asyncio.to_thread(next, file.chunks, None)) is not None:
                self.write(chunk)
                await self.flush()
        except StreamClosedError:
            pass
        except (TaskWorkerError, RedisError) as error:
            get_logger().warning("A web file cannot be served", path=path, error=str(error))
            raise HTTPError(503) from None

    def _refuse(self, reason: str) -> None:
        self.set_status(403)
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        self.write(f"{reason}\n")


async def serve(front_end: FrontEnd, ready: Callable[[str], None]) -> None:
    """Run until SIGINT or SIGTERM."""
    where = front_end.web_place()
    tls = _tls(where, front_end.settings.tls.ca)
    given = {"front_end": front_end, "readers": Readers(where, front_end.settings.tls.ca)}
    application = Application([(r"(.*)", _Files, given)], log_function=lambda _: None)
    server = HTTPServer(application, ssl_options=tls, max_body_size=1024, idle_connection_timeout=60)
    place = f"{where.address}:{where.port}"
    try:
        server.listen(where.port, where.address)
    except OSError as error:
        raise Fail(f"Cannot listen on {place}: {error.strerror}.") from None
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    ready(f"{'https' if tls else 'http'}://{place}")
    await stop.wait()
    server.stop()


def _tls(where: WebPlace, authorities: str | None) -> ssl.SSLContext | None:
    if not where.certificate:
        return None
    if not authorities:
        raise SettingsError("Settings: a web_certificate needs tls.ca, to know whom to admit.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.CERT_REQUIRED
    context.verify_flags |= ssl.VERIFY_ALLOW_PROXY_CERTS
    # A resumed TLS session has no certificate chain, and the chain tells whose proxy it is.
    context.options |= ssl.OP_NO_TICKET
    context.num_tickets = 0
    try:
        context.load_cert_chain(where.certificate, where.key)
        context.load_verify_locations(**{"capath" if Path(authorities).is_dir() else "cafile": authorities})
    except OSError as error:
        raise SettingsError(f"Settings: the web_certificate or tls.ca cannot be used: {error}") from None
    return context
