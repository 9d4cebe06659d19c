"""A real XRootD on loopback: a door that redirects to a data server. It takes proxies and tokens."""

import base64
import fcntl
import json
import os
import platform
import re
import shutil
import sqlite3
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from tests.support.certificates import Authority
from tests.support.webdav import stored_files
from worker.stack.children import Child, free_port

PACKAGES = ("xrootd-server", "xrootd-scitokens-plugins")
DAY = 86400
READY = rb"-- xrootd \S+ initialization completed"
# XRootD has no setting for its address, but Debian's build takes a bound socket as it would from systemd.
ON_LOOPBACK = """
import os, socket, sys
listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
os.set_inheritable(os.dup2(listener.fileno(), 3), True)
os.environ.update(LISTEN_FDS="1", LISTEN_PID=str(os.getpid()))
os.execvp(sys.argv[2], sys.argv[2:])
"""
# If a checksum is ready before XRootD 5.5 has finished putting the request aside, the whole server may stop
# answering (xrootd/xrootd#2602). Its own routine is that quick for a small file, so this one takes its time.
UNHURRIED_ADLER32 = """#!{python} -IS
import sys, time, zlib
time.sleep(0.5)
print(format(zlib.adler32(open("{disk}" + sys.argv[1], "rb").read()), "08x"))
"""


def programs():
    """Return a tree with XRootD and the libraries that this machine lacks.

    Installing the packages would need root and add system services, so they are unpacked into a cache.
    """
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "crab-taskworker"
    tree = cache / f"xrootd-{platform.freedesktop_os_release()['VERSION_CODENAME']}"
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "xrootd.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not tree.exists():
            with tempfile.TemporaryDirectory(dir=cache) as work:
                _unpack(Path(work)).rename(tree)
    return tree


def _unpack(work):
    for name in ("lists/partial", "archives/partial", "tree"):
        (work / name).mkdir(parents=True)
    options = (f"Dir::State::Lists={work}/lists", f"Dir::Cache={work}", "Debug::NoLocking=1")
    apt = ["apt-get", "-qq", *(f"-o={option}" for option in (*options, "APT::Sandbox::User=root"))]
    subprocess.run([*apt, "update"], check=True)
    download = ["install", "--download-only", "--reinstall", "--no-install-recommends"]
    subprocess.run([*apt, *download, *PACKAGES], check=True)
    for package in work.glob("archives/*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, work / "tree"], check=True)
    return work / "tree"


class Site:
    """`user` may write in /store/user/<user> and /store/temp/user.

    `url` is the door's, and `disk_url` the data server's.
    """

    def __init__(self, folder, checksums, authority=None, user="alice"):
        self.folder = folder
        self.disk = folder / "files"
        self.authority = authority or Authority(folder / "ca")
        self.trust = {"X509_CERT_DIR": str(self.authority.ca_folder)}
        self.ports = {"door": free_port(), "disk": free_port()}
        self.url, self.disk_url = (f"davs://localhost:{port}" for port in self.ports.values())
        self._issuer = f"https://localhost:{self.ports['door']}"
        self._key = rsa.generate_private_key(65537, 2048)
        (self.disk / "store/user").mkdir(parents=True)
        self._trust_issuer()
        self._configure(checksums, user)

    def proxy(self, user="alice", hours=168):
        return str(self.authority.proxy(self.authority.client(user), hours))

    def token(self, user="alice", hours=24):
        end = int(time.time() + hours * 3600)
        claims = {"wlcg.ver": "1.0", "iss": self._issuer, "aud": "site", "sub": user, "jti": "1"}
        claims |= {"iat": end - 2 * DAY, "nbf": end - 2 * DAY, "exp": end}
        claims["scope"] = f"storage.read:/store storage.modify:/store/user/{user}"
        text = ".".join(_base64(json.dumps(part).encode()) for part in ({"alg": "RS256", "kid": "1"}, claims))
        return f"{text}.{_base64(self._key.sign(text.encode(), padding.PKCS1v15(), hashes.SHA256()))}"

    def files(self):
        return stored_files(self.disk)

    def empty(self):
        shutil.rmtree(self.disk / "store/user")
        (self.disk / "store/user").mkdir()

    def start(self, name):
        tree, port = programs(), str(self.ports[name])
        environment = {
            "PATH": f"{tree}/usr/bin:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": f"{tree}/usr/lib/{sysconfig.get_config_var('MULTIARCH')}",
            "XDG_CACHE_HOME": str(self.folder),
        }
        # It will not run as root. In a user namespace it has another id, and still owns the test's files.
        command = [
            sys.executable,
            "-c",
            ON_LOOPBACK,
            port,
            "unshare",
            "--map-user=65534",
            "--map-group=65534",
        ]
        command += ["xrootd", "-n", name, "-p", port, "-I", "v4", "-c", str(self.folder / "config")]
        return Child(f"XRootD's {name}", command, self.folder / f"{name}.log", environment)

    def _trust_issuer(self):
        """With the key in the cache of SciTokens, nobody calls the issuer."""
        modulus = self._key.public_key().public_numbers().n.to_bytes(256)
        key = {"kty": "RSA", "alg": "RS256", "kid": "1", "e": "AQAB", "n": _base64(modulus)}
        end = int(time.time()) + DAY
        entry = json.dumps({"jwks": {"keys": [key]}, "expires": end, "next_update": end})
        (self.folder / "scitokens").mkdir()
        with closing(sqlite3.connect(self.folder / "scitokens/scitokens_cpp.sqllite")) as cache, cache:
            cache.execute("create table keycache (issuer text primary key, keys text)")
            cache.execute("insert into keycache values (?, ?)", (self._issuer, entry))

    def _configure(self, checksums, user):
        host, folder = self.authority.server(), self.folder
        target = f"localhost:{self.ports['disk']}"
        (folder / "gridmap").write_text(f'"/DC=test/CN={user}" {user}\n')
        (folder / "access").write_text(f"u {user} /store/user/{user} a /store/temp/user a /store lr\n")
        (folder / "issuers").write_text(
            f"[Global]\naudience = site\n[Issuer test]\nissuer = {self._issuer}\nbase_path = /\n"
        )
        (folder / "adler32").write_text(UNHURRIED_ADLER32.format(python=sys.executable, disk=self.disk))
        (folder / "adler32").chmod(0o755)
        (folder / "config").write_text(
            f"""
            all.export /store
            all.adminpath {folder}
            all.pidpath {folder}
            oss.localroot {self.disk}
            if named door
                xrootd.redirect {target} /store
                xrootd.redirect {target} dirlist mkdir mv rm rmdir stat
            fi
            {f"xrootd.chksum max 32 adler32 {folder}/adler32" if checksums else ""}

            xrd.tls {host.certificate} {host.key}
            xrd.tlsca certdir {self.authority.ca_folder}
            xrd.protocol XrdHttp libXrdHttp.so
            http.desthttps yes

            ofs.authorize
            acc.authdb {folder}/access
            http.gridmap {folder}/gridmap
            http.header2cgi Authorization authz
            ofs.authlib ++ libXrdAccSciTokens.so config={folder}/issuers
            """
        )


@contextmanager
def xrootd_site(*, checksums=True, authority=None, user="alice"):
    # Its Unix sockets need a shorter path than pytest's.
    with tempfile.TemporaryDirectory(prefix="xrootd.") as folder, ExitStack() as stack:
        site = Site(Path(folder), checksums, authority, user)
        servers = [site.start(name) for name in site.ports]
        for server in servers:
            stack.callback(server.stop)
        for server in servers:
            server.wait_until(lambda log=server.log: re.search(READY, log.read_bytes()))
        yield site


def _base64(data):
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


if __name__ == "__main__":
    programs()
