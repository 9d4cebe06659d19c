"""Installs Rucio's server, and starts one for all the processes of a pytest run."""

import fcntl
import hashlib
import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.support.certificates import Authority

HERE = Path(__file__).parent
CONSTRAINTS = HERE / "constraints.txt"
# With no memcached at that address, and none of root's well-known logins.
CONFIGURATION = """
[common]
loglevel = WARNING
mailtemplatedir = {folder}
[database]
default = sqlite:///{folder}/rucio.db?timeout=60
[cache]
url = {folder}/no-memcached
[api]
endpoints = accounts, auth, dids, locks, ping, replicas, requests, rses, rules, scopes
[policy]
package = cmslike
[conveyor]
scheme = mock
transfertool = mock
[bootstrap]
x509_identity = CN=service,DC=test
userpass_identity =
gss_identity =
ssh_identity =
"""
MAILS = ("approval_request", "approved_user", "approved_admin", "denied_user", "denied_admin")


@contextmanager
def _locked(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def environment():
    """Return a cached virtual environment with the server, which needs older libraries than we do."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "crab-taskworker"
    made_of = f"{sys.base_prefix} {sys.version}".encode() + CONSTRAINTS.read_bytes()
    venv = cache / f"rucio-{hashlib.sha256(made_of).hexdigest()[:12]}"
    with _locked(cache / "rucio.lock"):
        if not (venv / "installed").exists():
            subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
            pip = [
                venv / "bin/python",
                "-I",
                "-m",
                "pip",
                "install",
                "--quiet",
                "--disable-pip-version-check",
            ]
            subprocess.run([*pip, "--constraint", CONSTRAINTS, "rucio", "gunicorn"], check=True)
            (venv / "installed").touch()
    return venv


class RucioServer:
    """The first process to ask for `folder` starts the server. It ends with the process `owner`."""

    def __init__(self, folder, owner):
        self.folder = folder
        self.log = folder / "rucio.log"
        self.trusted = folder / "trusted"
        """The authorities of all the processes."""
        self.authority = Authority(folder / f"authority-{os.getpid()}", f"Rucio tests {os.getpid()}")
        self.service = self.authority.client("service")
        with _locked(folder / "lock"):
            shutil.copytree(self.authority.ca_folder, self.trusted, dirs_exist_ok=True)
            if not (folder / "port").exists():
                (folder / "port").write_text(str(self._start(owner)))
        self.url = f"https://127.0.0.1:{(folder / 'port').read_text()}"

    def _start(self, owner):
        """Calls queue at the socket until the server is ready, and fail if it dies."""
        (self.folder / "rucio.cfg").write_text(CONFIGURATION.format(folder=self.folder))
        for mail in MAILS:
            (self.folder / f"rule_{mail}.tmpl").touch()
        host = self.authority.server()
        program = [environment() / "bin/python", HERE / "server/serve.py"]
        with socket.create_server(("127.0.0.1", 0)) as listener, self.log.open("ab") as log:
            subprocess.Popen(
                [*program, str(listener.fileno()), str(owner), host.certificate, host.key, self.trusted],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                env={"RUCIO_CONFIG": str(self.folder / "rucio.cfg"), "HOME": str(self.folder)},
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
            return listener.getsockname()[1]
