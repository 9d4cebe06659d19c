"""Serves a front end's web folders over HTTP or HTTPS."""

import asyncio
import signal
import ssl
from collections.abc import Callable
from pathlib import Path

from redis import RedisError
from tornado.httpserver import HTTPServer
from tornado.iostream import StreamClosedError
from tornado.web import Application, HTTPError, RequestHandler

from worker.cli.web_readers import SECRET_HEADER, SUBJECT_HEADER, Readers
from worker.contracts.frontend import FrontEnd, WebPlace
from worker.errors import Fail, SettingsError, TaskWorkerError
from worker.logs import get_logger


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
