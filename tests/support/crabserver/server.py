"""The stand-in's two sockets: the REST interface, which wants a client certificate, and S3."""

import email
import email.policy
import hmac
import json
import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

import httpx

from tests.support.certificates import Authority
from tests.support.crabserver.rules import RestError, checked, execution_error, required
from tests.support.crabserver.table import Table
from worker.settings.core import CertificateSettings
from worker.settings.https import https_client


@dataclass(frozen=True)
class Login:
    name: str
    operator: bool


@dataclass
class Fault:
    """Runs `before` or `after` the next `times` calls that have all of `match` among their parameters."""

    match: dict
    before: Callable | None
    after: Callable | None
    times: int


class HangUp(Exception):
    """Close the connection without a reply."""


class StandIn:
    def __init__(self, authority: Authority, server, service):
        self.authority = authority
        self.service = service
        self.table = Table()
        self.objects: dict[str, bytes] = {}
        self.operators = {service.dn.rpartition("=")[2]}
        self.calls: list[tuple[str, str, dict]] = []
        self.broken_rules: list[str] = []
        """The calls that were answered with 4xx, but for a duplicate key, which a repeat must expect."""
        self.cache_status: int | None = None
        """If set, S3 answers everything with this."""
        self.alive = False
        self._identity = server
        self._faults: list[Fault] = []
        self._lock = threading.RLock()
        self._secret = secrets.token_bytes()
        self._ports = {_Rest: 0, _S3: 0}
        self._servers: list[ThreadingHTTPServer] = []

    @property
    def url(self) -> str:
        return f"https://localhost:{self._ports[_Rest]}/crabserver/test"

    def settings(self, **crabserver) -> dict:
        """The settings of a TaskWorker behind this server."""
        quick = {"poll_interval_s": 0.3, "report_interval_s": 0.2, "report_retry_s": 0.3}
        return {
            "tls": self.authority.tls_settings(self.service),
            "crabserver": {"url": self.url, "claim": True, **quick, **crabserver},
        }

    def start(self) -> None:
        """Also after `kill`, on the same ports and with the same database."""
        self.alive = True
        for handler, port in self._ports.items():
            server = _Server(("127.0.0.1", port), handler)
            server.stand_in = self
            server.tls = self.authority.server_context(self._identity, require_client=handler is _Rest)
            self._ports[handler] = server.server_port
            self._servers.append(server)
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()

    def kill(self) -> None:
        """Refuse new connections, and drop the open ones at their next request."""
        self.alive = False
        while self._servers:
            server = self._servers.pop()
            server.shutdown()
            server.server_close()

    def die(self) -> None:
        """As a fault: go down in the middle of the call."""
        self.kill()
        raise HangUp

    def between_calls(self):
        return self._lock

    def on(self, match: dict, *, before=None, after=None, times: int = 1) -> None:
        self._faults.append(Fault(match, before, after, times))

    def submit(self, record: dict, sandbox: bytes | None = b"sandbox", **columns) -> str:
        """Do what `crab submit` does."""
        with self._lock:
            name = self.table.insert(record, **columns)
            row = self.table.rows[name]
            if sandbox is not None:
                self.objects[f"{row['tm_username']}/sandboxes/{row['tm_user_sandbox']}"] = sandbox
            return name

    def command(self, name: str, what: str, **options) -> None:
        """Do what the owner's `crab kill`, `crab resubmit` ("resubmit2") or `crab proceed` does."""
        with self._lock:
            owner = Login(self.table.rows[name]["tm_username"], False)
            if what == "kill":
                self.table.delete_workflow(owner, name, **options)
            else:
                self.table.post_workflow(owner, what, name, **options)

    def row(self, name: str) -> dict:
        with self._lock:
            return dict(self.table.rows[name])

    def object_of(self, name: str, object_type: str) -> bytes | None:
        return self.objects.get(f"{_owner(name)}/{name}/{object_type}")

    def client(self, identity=None) -> httpx.Client:
        tls = self.authority.tls_settings(identity or self.service)
        client = https_client(CertificateSettings(**tls), 30)
        client.base_url = self.url
        return client

    def answer(self, verb: str, api: str, given: dict, login: Login):
        values = checked(verb, api, given)
        with self._lock:
            self.calls.append((verb, api, values))
            wanted = (
                f for f in self._faults if f.times and f.match.items() <= (values | {"api": api}).items()
            )
            fault = next(wanted, Fault({}, None, None, 1))
            fault.times -= 1
            if fault.before:
                fault.before()
            handler = self._cache if api == "cache" else getattr(self.table, f"{verb.lower()}_{api}")
            result = handler(login, **values)
            body = json.dumps(result if isinstance(result, dict) else {"result": result})
            if fault.after:
                fault.after()
            return body.encode()

    def signature(self, verb: str, key: str) -> str:
        return hmac.new(self._secret, f"{verb} {key}".encode(), "sha256").hexdigest()

    def _cache(self, login, **given):
        subresource, object_type = required(given, "subresource"), required(given, "objecttype")
        if object_type == "sandbox":
            owner = given.get("username", login.name)
            key = f"{owner}/sandboxes/{required(given, 'tarballname')}"
        else:
            owner = _owner(required(given, "taskname"))
            key = f"{owner}/{given['taskname']}/{object_type}"
        if not login.operator and login.name != owner:
            raise execution_error()
        bucket = f"https://localhost:{self._ports[_S3]}/crabcache"
        if subresource == "retrieve":
            if key not in self.objects:
                raise execution_error("Connection to S3 failed")
            return [self.objects[key].decode()]
        if subresource == "download":
            verb = "HEAD" if given.get("clientmethod") == "head_object" else "GET"
            return [f"{bucket}/{quote(key)}?Signature={self.signature(verb, key)}"]
        if object_type == "sandbox" and key in self.objects:
            return ["", {}]
        signature = self.signature("POST", key)
        return [bucket, {"key": key, "AWSAccessKeyId": "id", "policy": "e30=", "signature": signature}]


def _owner(task: str) -> str:
    return task.split(":")[1].split("_")[0]


class _Server(ThreadingHTTPServer):
    def finish_request(self, request, client_address):
        with suppress(OSError, HangUp), self.tls.wrap_socket(request, server_side=True) as secured:
            super().finish_request(secured, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not self.server.stand_in.alive:
            raise HangUp
        status, headers, content = self.respond(self.server.stand_in, urlsplit(self.path), body)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve

    def log_message(self, *_):
        pass


class _Rest(_Handler):
    def respond(self, stand_in, url, body):
        try:
            content = stand_in.answer(self.command, *self.parse(url, body), self.login(stand_in))
        except RestError as error:
            if error.http < 500 and error.code != 305:
                stand_in.broken_rules.append(f"{self.command} {self.path} {body[:200]}: {error}")
            headers = {
                "X-REST-Status": error.code,
                "X-Error-HTTP": error.http,
                "X-Error-ID": secrets.token_hex(),
                "X-Error-Detail": "Execution error" if error.http == 500 else "Request refused",
                "X-Error-Info": error.info and error.info[:200],
            }
            return error.http, {k: v for k, v in headers.items() if v}, b"<html>Error</html>"
        headers = {"X-REST-Status": 100, "Content-Type": "application/json", "Cache-Control": "max-age=3600"}
        return 200, headers, content

    def parse(self, url, body):
        prefix, _, api = url.path.rpartition("/")
        if prefix != "/crabserver/test":
            raise RestError(404, 206)
        if self.headers.get("Accept") not in ("*/*", "application/json"):
            raise RestError(406, 201)
        if self.command == "GET":
            return api, parse_qs(url.query, keep_blank_values=True)
        if url.query:
            raise RestError(405, 203)
        if self.headers.get_content_type() != "application/x-www-form-urlencoded":
            raise RestError(400, 301)
        return api, parse_qs(body.decode(), keep_blank_values=True)

    def login(self, stand_in):
        names = [
            value
            for part in self.connection.getpeercert()["subject"]
            for key, value in part
            if key == "commonName"
        ]
        if names[0] == "nobody":
            raise RestError(403, None)
        return Login(names[0], names[0] in stand_in.operators)


class _S3(_Handler):
    def respond(self, stand_in, url, body):
        if self.connection.getpeercert():
            stand_in.broken_rules.append("S3 was shown a client certificate")
        if stand_in.cache_status:
            return stand_in.cache_status, {}, b""
        if self.command == "POST":
            head = f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode()
            parts = email.message_from_bytes(head + body, policy=email.policy.HTTP).iter_parts()
            form = {
                p.get_param("name", header="Content-Disposition"): p.get_payload(decode=True) for p in parts
            }
            if list(form)[-1:] != ["file"] or not {"key", "AWSAccessKeyId", "policy", "signature"} <= set(
                form
            ):
                return 400, {}, b"<Error><Code>InvalidArgument</Code></Error>"
            key, signature = form["key"].decode(), form["signature"].decode()
        else:
            key, signature = unquote(url.path).removeprefix("/crabcache/"), url.query.partition("=")[2]
        if signature != stand_in.signature(self.command, key):
            return 403, {}, b"<Error><Code>SignatureDoesNotMatch</Code></Error>"
        if self.command == "POST":
            stand_in.objects[key] = form["file"]
            return 204, {}, b""
        if key not in stand_in.objects:
            return 404, {}, b"<Error><Code>NoSuchKey</Code></Error>"
        return 200, {}, stand_in.objects[key]
