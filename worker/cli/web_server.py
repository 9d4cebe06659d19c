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

from worker.contracts.frontend import FrontEnd, WebPlace
from worker.errors import Fail, Retry, SettingsError
from worker.logs import get_logger


class _Files(RequestHandler):
    def initialize(self, front_end: FrontEnd) -> None:
        self._front_end = front_end

    def set_default_headers(self) -> None:
        # A job's log is the user's text: no browser may take it for a page.
        self.set_header("X-Content-Type-Options", "nosniff")
        self.set_header("Content-Security-Policy", "default-src 'none'")
        self.set_header("Cache-Control", "no-store")

    async def get(self, path: str) -> None:
        try:
            file = await asyncio.to_thread(self._front_end.web_file, path)
            if file is None:
                if await asyncio.to_thread(self._front_end.web_file, f"{path}/") is None:
                    raise HTTPError(404)
                # A front end may show a folder's address without the final slash.
                return self.redirect(f"./{path.rpartition('/')[2]}/")
            self.set_header("Content-Type", file.content_type)
            while (chunk := await asyncio.to_thread(next, file.chunks, None)) is not None:
                self.write(chunk)
                await self.flush()
        except StreamClosedError:
            pass
        except (Retry, RedisError) as error:
            get_logger().warning("A web file cannot be served", path=path, error=str(error))
            raise HTTPError(503) from None


async def serve(front_end: FrontEnd, ready: Callable[[str], None]) -> None:
    """Run until SIGINT or SIGTERM."""
    where = front_end.web_place()
    tls = _tls(where, front_end.settings.tls.ca)
    application = Application([(r"(.*)", _Files, {"front_end": front_end})], log_function=lambda _: None)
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
    try:
        context.load_cert_chain(where.certificate, where.key)
        context.load_verify_locations(**{"capath" if Path(authorities).is_dir() else "cafile": authorities})
    except OSError as error:
        raise SettingsError(f"Settings: the web_certificate or tls.ca cannot be used: {error}") from None
    return context
