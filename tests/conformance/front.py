"""Plays CMSWEB's front end, and answers for the other CERN hosts that upstream has hard-coded."""

import hmac
import json
import ssl
import threading
import time
from http.client import HTTPConnection, HTTPSConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

from tests.conformance import dbs

KEY = b"shared between the front end and crabserver"
RELEASE, ARCH = "CMSSW_14_0_21", "el8_amd64_gcc12"
CALLS: list["Call"] = []
OTHER_TLS = {}
"""Host name to the TLS context that it is to have from now on."""
SCHEDD_AND_US, SCHEDD_ALONE, US_ALONE = 8080, 8081, 9443
SCHEDDMON = {"port": SCHEDD_AND_US}
"""Where /scheddmon leads."""


class Call(NamedTuple):
    """To crabserver."""

    login: str
    verb: str
    path: str
    body: str
    status: int
    error: str | None


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        subject = (self.connection.getpeercert() or {}).get("subject", ())
        login = next((value for [(name, value)] in subject if name == "commonName"), None)
        host, body = self.headers["Host"].split(":")[0], self.read_body()
        if host == "s3.cern.ch":
            self.close_connection = True
            self.relay(HTTPConnection("127.0.0.1", 5000), body, {"Host": "127.0.0.1:5000"})
        elif host == "cmssdt.cern.ch":
            release = f'<architecture name="{ARCH}"><project label="{RELEASE}"/></architecture>'
            self.reply(200, f"<projects>{release}</projects>".encode())
        elif not login:
            self.reply(403, b"No certificate")
        elif host == "cms-cric.cern.ch" and "/site/" in self.path:
            sites = {"desc": {"columns": ["type", "alias"]}, "result": [["psn", "T3_XX_Local"]]}
            self.reply(200, json.dumps(sites).encode())
        elif host == "cms-cric.cern.ch":
            self.reply(200, json.dumps({"result": [{"login": login, "id": 1}]}).encode())
        elif self.path.startswith("/dbs/"):
            self.reply(
                200, json.dumps(dbs.answer(self.path, body)).encode(), [("Content-Type", "application/json")]
            )
        elif self.path.startswith("/scheddmon/") and SCHEDDMON["port"] != US_ALONE:
            self.path = self.path.replace("/scheddmon/0199/", "/mon/")
            self.relay(HTTPConnection("127.0.0.1", SCHEDDMON["port"]), body, self.signed(login))
        elif self.path.startswith("/scheddmon/"):
            who = {"X-Proxy-Secret": KEY.decode(), "X-Client-DN": f"/DC=test/CN={login}"}
            self.relay(HTTPSConnection("tw.example.test", 9443, context=self.server.as_client), body, who)
        else:
            got = self.relay(HTTPConnection("127.0.0.1", 8270), body, self.signed(login))
            error = got.headers["X-Error-Info"] or got.headers["X-Error-Detail"]
            call = Call(login, self.command, self.path, body.decode()[:2000], got.status, error)
            CALLS.append(call)
            with open("calls.log", "a") as log:
                print(time.strftime("%T"), *call, file=log)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def signed(self, login):
        who = {"cms-authn-dn": f"/DC=test/CN={login}", "cms-authn-login": login}
        who |= {"cms-authz-operator": "group:crab3"} if login == "taskworker" else {}
        lengths = "".join(f"h{len(name):x}v{len(value):x}" for name, value in who.items())
        text = lengths + "#" + "".join(name + value for name, value in who.items())
        more = {"cms-auth-status": "OK", "X-Forwarded-For": "127.0.0.1"}
        return who | more | {"cms-authn-hmac": hmac.new(KEY, text.encode(), "sha1").hexdigest()}

    def read_body(self):
        if self.headers["Transfer-Encoding"]:
            self.reply(411, b"S3 wants a Content-Length")
            raise ConnectionError
        return self.rfile.read(int(self.headers["Content-Length"] or 0))

    def relay(self, backend, body, more):
        backend.request(self.command, self.path, body or None, dict(self.headers) | more)
        got = backend.getresponse()
        dropped = ("transfer-encoding", "connection", "content-length")
        self.reply(
            got.status,
            got.read(),
            [pair for pair in got.getheaders() if pair[0].lower() not in dropped],
            got.headers["Content-Length"] if self.command == "HEAD" else None,
        )
        backend.close()
        return got

    def reply(self, status, body, headers=(), length=None):
        self.send_response_only(status)
        for name, value in (*headers, ("Content-Length", length or len(body))):
            self.send_header(name, value)
        if self.close_connection:
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_): ...


def start(authority, service):
    Path("front.key").write_bytes(KEY)
    host = authority.server(*(f"{name}.cern.ch" for name in ("cmsweb", "s3", "cms-cric", "cmssdt")))
    tls = authority.server_context(host, require_client=False)
    tls.sni_callback = lambda sock, name, _: setattr(sock, "context", OTHER_TLS.get(name, tls))
    as_client = ssl.create_default_context(cafile=authority.ca_file)
    as_client.load_cert_chain(service.certificate, service.key)
    for port in (443, 8443):
        server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
        server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        server.as_client, server.handle_error = as_client, lambda *_: None
        threading.Thread(target=server.serve_forever, daemon=True).start()
