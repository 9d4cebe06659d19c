"""A real WebDAV server (WsgiDAV on Cheroot) on loopback, and a door that does as a test says."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from cheroot import wsgi
from cheroot.ssl.builtin import BuiltinSSLAdapter
from wsgidav.wsgidav_app import WsgiDAVApp


@contextmanager
def webdav_server(root, *, authority=None, meddle=None):
    """Yield its URL. With an authority it speaks TLS and wants a client certificate.

    `meddle(environ)` may return (status, headers) to answer a request in the server's place.
    """
    root.mkdir(parents=True, exist_ok=True)
    storage = WsgiDAVApp(
        {
            "provider_mapping": {"/": str(root)},
            "simple_dc": {"user_mapping": {"*": True}},
            "logging": {"enable": False},
            "verbose": 0,
        }
    )

    def application(environ, start_response):
        if answer := meddle and meddle(environ):
            start_response(*answer)
            return []
        return storage(environ, start_response)

    server = wsgi.Server(("127.0.0.1", 0), application, numthreads=4, timeout=60)
    server.error_log = lambda *_, **__: None
    if authority:
        identity = authority.server()
        server.ssl_adapter = BuiltinSSLAdapter(str(identity.certificate), str(identity.key))
        server.ssl_adapter.context = authority.server_context(identity)
    server.prepare()
    thread = threading.Thread(target=server.serve, daemon=True)
    thread.start()
    try:
        yield f"{'davs' if authority else 'dav'}://127.0.0.1:{server.bind_addr[1]}"
    finally:
        server.stop()
        thread.join()


def stored_files(root):
    return {f"/{path.relative_to(root)}": path.read_bytes() for path in root.rglob("*") if path.is_file()}


@contextmanager
def scripted_door(answer, authority=None):
    """Yield the URL of a server that calls `answer(request)`, for what no real one does on demand.

    `request.reply(status, headers, text)` answers without reading the body. Then the door hangs up.
    """

    class Request(BaseHTTPRequestHandler):
        def do_PUT(self):
            with suppress(OSError):
                answer(self)

        do_HEAD = do_MKCOL = do_DELETE = do_MOVE = do_PROPFIND = do_PUT

        def reply(self, status, headers=None, text=""):
            self.send_response_only(status)
            for name, value in {"Content-Length": len(text), **(headers or {})}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(text.encode())

        def redirect(self, url, query=""):
            self.reply(307, {"Location": url.replace("dav", "http", 1) + self.path + query})

    with ThreadingHTTPServer(("127.0.0.1", 0), Request) as door:
        if authority:
            context = authority.server_context(authority.server(), require_client=False)
            door.socket = context.wrap_socket(door.socket, server_side=True)
        threading.Thread(target=door.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"{'davs' if authority else 'dav'}://127.0.0.1:{door.server_port}"
        finally:
            door.shutdown()
