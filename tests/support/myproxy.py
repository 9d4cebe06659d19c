"""Debian's real myproxy-server, and a stand-in for a VOMS server that the real voms-proxy-init talks to."""

import hashlib
import os
import signal
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer
from urllib.parse import parse_qs, urlsplit

import psutil

from tests.support.certificates import Authority

XML = '<?xml version="1.0" encoding="UTF-8"?>'
ERROR = "<error><code>{}</code><message>{}</message></error>"


def iam_error(number, message, *, old_format=False):
    """IAM (commit e998e43) answers 200. The C client gets the old format, but not for the usage policy."""
    if not old_format:
        return "200 OK", f"{XML}<voms>{ERROR.format(number, message)}</voms>"
    error = f"<error><item><number>{number}</number><message>{message}</message></item></error>"
    return "200 OK", f"{XML}<vomsans><version>3</version>{error}<ac>QQ==\n</ac></vomsans>"


def tool_environment(authority, **more):
    return {
        "PATH": f"{os.environ['PATH']}:/usr/sbin",
        "HOME": str(authority.folder),
        "X509_CERT_DIR": str(authority.ca_folder),
        **{name: str(value) for name, value in more.items()},
    }


class MyProxyServer:
    def __init__(self, folder, authority):
        self.folder = folder
        self.authority = authority
        self.identity = authority.server()
        (folder / "stored").mkdir(mode=0o700, parents=True)
        (folder / "config").write_text(
            'accepted_credentials "*"\nauthorized_retrievers "*"\ntrusted_retrievers "*"\n'
            'default_trusted_retrievers "none"\n'
        )
        self.port = 0
        self._pid = None

    def start(self):
        """It can only run as a daemon. After a stop it comes back on the same port."""
        host = self.identity
        environment = tool_environment(
            self.authority, X509_USER_CERT=host.certificate, X509_USER_KEY=host.key
        )
        files = ["-c", "config", "-s", "stored", "-P", "pid", "-z", "port"]
        files[1::2] = [self.folder / name for name in files[1::2]]
        command = ["myproxy-server", "-l", "127.0.0.1", "-p", str(self.port), *files]
        # On a socket as its standard input, it would think that inetd had started it.
        subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, check=True, timeout=60)
        self._pid = int((self.folder / "pid").read_text())
        self.port = int((self.folder / "port").read_text())

    def stop(self):
        if self._pid is None:
            return
        os.kill(self._pid, signal.SIGKILL)
        with suppress(psutil.NoSuchProcess):
            while psutil.Process(self._pid).status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.01)
        self._pid = None

    def delegate(self, user, retriever, hours=720, proxy_hours=168, name_of=None):
        """Store a credential as `crab submit` does: under the hash of the DN, for the service to fetch."""
        name = hashlib.sha1((name_of or user).dn.encode()).hexdigest()
        subprocess.run(
            [
                *("myproxy-init", "-s", "localhost", "-p", str(self.port), "-n", "-l", name),
                *("-x", "-Z", retriever.dn, "-c", str(hours), "-t", str(proxy_hours)),
            ],
            env=tool_environment(self.authority, X509_USER_CERT=user.certificate, X509_USER_KEY=user.key),
            check=True,
            capture_output=True,
        )


class VomsServer(ThreadingTCPServer):
    """Speaks VOMS's REST protocol for the VO cms. The attributes are signed by voms-proxy-fake."""

    daemon_threads = True

    def __init__(self, folder, authority):
        super().__init__(("127.0.0.1", 0), _VomsHandler)
        self.folder = folder
        self.authority = authority
        self.identity = authority.server()
        self.port = self.server_address[1]
        self.members = {}
        self.max_hours = 192
        self.as_iam = None
        """If set, every request gets this status and body, as from Indigo IAM behind its web server."""
        self.socket = authority.server_context(self.identity).wrap_socket(self.socket, server_side=True)
        (folder / "vomsdir/cms").mkdir(parents=True)
        (folder / "vomsdir/cms/localhost.lsc").write_text(f"{self.identity.dn}\n/DC=test/CN=Throw-away CA\n")
        (folder / "vomses").write_text(f'"cms" "localhost" "{self.port}" "{self.identity.dn}" "cms"\n')

    def enrol(self, user, *fqans):
        self.members[user.dn.rpartition("=")[2]] = (user, fqans)

    def sign(self, user, fqans, hours, *output):
        """`output` is -out and a file for a whole proxy, or -separate and a file for the attributes."""
        spelt = [f"{fqan}{'' if 'Role=' in fqan else '/Role=NULL'}/Capability=NULL" for fqan in fqans]
        subprocess.run(
            [
                *("voms-proxy-fake", "-q", "-rfc", "-newformat", "-voms", "cms"),
                *("-uri", f"localhost:{self.port}", "-hours", "200", "-vomslife", str(hours)),
                *("-cert", user.certificate, "-key", user.key),
                *("-hostcert", self.identity.certificate, "-hostkey", self.identity.key),
                *(word for fqan in spelt for word in ("-fqan", fqan)),
                *output,
            ],
            env=tool_environment(self.authority),
            check=True,
            capture_output=True,
        )


class _VomsHandler(BaseRequestHandler):
    def handle(self):
        # The C client begins with GSI's "0", for no delegation.
        asked = (self.request.recv(1 << 16).removeprefix(b"0") or self.request.recv(1 << 16)).decode()
        if self.server.as_iam:
            status, body = self.server.as_iam if asked.startswith("GET") else ("400 Bad Request", "<html>")
            answer = f"HTTP/1.1 {status}\r\n\r\n{body}"
        elif asked.startswith("GET"):
            status, content = self.generate(parse_qs(urlsplit(asked.split()[1]).query))
            answer = f"HTTP/1.1 {status}\r\n\r\n{XML}<voms>{content}</voms>"
        else:  # after most refusals the client tries the older protocol
            error = "<item><number>1001</number><message>cms: Unable to satisfy the request!</message></item>"
            answer = f"{XML}<vomsans><version>3</version><error>{error}</error></vomsans>"
        self.request.sendall(answer.encode())
        # voms-proxy-init reads until TLS is shut down in good order.
        with suppress(OSError):
            self.request.unwrap()

    def generate(self, query):
        names = [value for part in self.request.getpeercert()["subject"] for _, value in part]
        user, fqans = self.server.members.get(names[1], (None, ()))
        asked = query["fqans"][0]
        if user is None:
            return "403 Forbidden", ERROR.format("NoSuchUser", "cms: User unknown to this VO.")
        if asked not in fqans:
            return "400 Bad Request", ERROR.format("BadRequest", "cms: Unable to satisfy the request!")
        granted = [asked, *(fqan for fqan in fqans if fqan != asked and "Role=" not in fqan)]
        hours = min(int(query["lifetime"][0]) // 3600, self.server.max_hours)
        signed = self.server.folder / f"attributes.{threading.get_ident()}"
        self.server.sign(user, granted, hours, "-separate", signed)
        lines = signed.read_text().splitlines(keepends=True)[1:-1]
        return "200 OK", f"<ac>{''.join(lines)}</ac>"


class Grid:
    """An authority, the TaskWorker's certificate, and both servers."""

    def __init__(self, folder):
        self.authority = Authority(folder / "ca")
        self.service = self.authority.client("taskworker")
        self.myproxy = MyProxyServer(folder / "myproxy", self.authority)
        self.voms = VomsServer(folder / "voms", self.authority)

    def member(self, name, *fqans, **delegation):
        """Return a user who is in the VO and has delegated a credential."""
        user = self.authority.client(name)
        self.voms.enrol(user, "/cms", *fqans)
        self.myproxy.delegate(user, self.service, **delegation)
        return user

    def settings(self, **credentials):
        return {
            "tls": self.authority.tls_settings(self.service),
            "credentials": {
                "plugin": "myproxy",
                "myproxy_server": f"localhost:{self.myproxy.port}",
                "vomses": str(self.voms.folder / "vomses"),
                "voms_folder": str(self.voms.folder / "vomsdir"),
                **credentials,
            },
        }


@contextmanager
def running_grid(folder):
    grid = Grid(folder)
    with grid.voms:
        threading.Thread(target=grid.voms.serve_forever, args=(0.05,), daemon=True).start()
        try:
            grid.myproxy.start()
            yield grid
        finally:
            grid.myproxy.stop()
            grid.voms.shutdown()
