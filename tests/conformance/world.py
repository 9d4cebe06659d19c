"""Starts all servers and the product."""

import json
import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
from contextlib import ExitStack, closing
from pathlib import Path

from tests.conformance import front, schedd_web
from tests.conformance.upstream import VENV
from tests.support.certificates import Authority
from tests.support.cms_services import Block, File, cms_services
from tests.support.myproxy import Grid
from tests.support.waiting import eventually
from tests.support.webdav import webdav_server
from worker.settings.loading import load_settings
from worker.store import heartbeats
from worker.store.connection import connect

HERE, WORK, CVMFS = Path(__file__).parent, Path.cwd(), Path("/cvmfs/cms.cern.ch")
CRABSERVER = "https://cmsweb.cern.ch:8443/crabserver/prod"
DATASET, STORAGE_SITE = "/Toy/Run2024A-v1/MINIAOD", "T2_XX_Store"
AT_CERN, ELSEWHERE = "crab3@vocms0199.cern.ch", "crab3@two.test"
OURS, OLD = "crab-tw-new", "crab-tw-old"
TASKWORKER = [sys.executable, "-m", "worker"]
_VOMS_PROXY_INIT = f"""#!{sys.executable} -I
import os, pathlib, sys
sys.path.insert(0, "{HERE.parents[1]}")
from plugins.credentials.voms import add_identified_proxy
add_identified_proxy(pathlib.Path(os.environ["X509_USER_PROXY"]))
os.execv("/usr/bin/voms-proxy-init", sys.argv)
"""
"""For the old worker. Debian's voms-proxy-init cannot extend a proxy as it comes from MyProxy."""


def _listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _toml(table, path=()):
    plain = "".join(
        f"{json.dumps(k)} = {json.dumps(v)}\n" for k, v in table.items() if not isinstance(v, dict)
    )
    inner = "".join(_toml(v, (*path, k)) for k, v in table.items() if isinstance(v, dict))
    return (f"[{'.'.join(path)}]\n" if path else "") + plain + inner


def _spawn(name, command, env):
    with open(f"{name}.log", "a") as log:
        return subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


class World:
    def __init__(self, checkouts: Path):
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "Start this with `make conformance`."
        self.checkouts = checkouts
        self.grid = Grid(WORK / "grid")
        self.authority, service = self.grid.authority, self.grid.service
        self.public = Authority(WORK / "public", "Public CA")
        """Trusted by the system, but no authority of the grid."""
        self.system_ca = str(WORK / "system-ca.pem")
        Path(self.system_ca).write_text(self.authority.ca_file.read_text() + self.public.ca_file.read_text())
        self._keep, self._one_publisher = ExitStack(), threading.Lock()
        self._upstream_env = os.environ | {
            "PATH": f"{VENV}/bin:/usr/bin",
            "PYTHONPATH": self.python_path("CRABServer", "WMCore"),
            "PWD": str(WORK),
            "USER": "crab",
            "AWS_CA_BUNDLE": self.system_ca,
            "X509_CERT_DIR": str(self.authority.ca_folder),
            "X509_USER_CERT": str(service.certificate),
            "X509_USER_KEY": str(service.key),
        }
        front.start(self.authority, service)
        tables = checkouts / "CRABServer/src/python/Databases"
        serve = [VENV / "bin/python", HERE / "with_upstream/serve.py", tables, service.dn]
        _spawn("crabserver", serve, self._upstream_env)
        self._install_cmssw()
        self._start_product(*self._start_grid())
        self._pool, self._old_worker = next((WORK / "tw").rglob("client_config")).parent, None
        _spawn("httpd", schedd_web.command(self.authority, self._pool / "web"), os.environ)
        ports = 8270, front.US_ALONE, front.SCHEDD_AND_US
        eventually(lambda: all(map(_listening, ports)), f"the servers; see the logs in {WORK}")

    def python_path(self, *names: str) -> str:
        return ":".join(f"{self.checkouts}/{name}/src/python" for name in names)

    def row(self, request: str) -> dict:
        """Return the task's row, straight from crabserver's database."""
        with closing(sqlite3.connect(WORK / "tasks.db", 30)) as db:
            db.row_factory = sqlite3.Row
            found = db.execute(
                "SELECT * FROM tasks WHERE tm_taskname LIKE ?", [f"%_crab_{request}"]
            ).fetchone()
        return dict(found or {})

    def publish(self) -> str:
        """Run the Publisher once, and return all that it has logged so far."""
        with self._one_publisher:
            command = [VENV / "bin/python", HERE / "with_upstream/publish.py"]
            _spawn("publisher", command, self._upstream_env).wait(600)
            return Path("publisher.log").read_text()

    def taskworker(self, *words: str) -> None:
        subprocess.run([*TASKWORKER, *words], check=True, capture_output=True)

    def restart_workers(self, **crabserver) -> None:
        """Change settings of [crabserver]. `taskworker up` starts its worker again when that has stopped."""
        self._settings["crabserver"] |= crabserver
        Path("taskworker.toml").write_text(_toml(self._settings))
        redis = connect(load_settings())
        [old] = heartbeats.alive(redis)
        os.kill(int(old.rpartition(":")[2]), signal.SIGTERM)
        eventually(lambda: (now := heartbeats.alive(redis)) and old not in now, "the new worker")

    def start_old_worker(self, *, is_canary: bool) -> None:
        self.stop_old_worker()
        (WORK / "old-bin").mkdir(exist_ok=True)
        (WORK / "old-bin/voms-proxy-init").write_text(_VOMS_PROXY_INIT)
        (WORK / "old-bin/voms-proxy-init").chmod(0o755)
        env = self._upstream_env | {
            "PATH": f"{WORK}/old-bin:{self._upstream_env['PATH']}",
            "OLD_NAME": OLD,
            "OLD_IS_CANARY": str(is_canary),
            "OLD_SCHEDD": AT_CERN,
            "CONDOR_CONFIG": str(self._pool / "client_config"),
            "CURL_CA_BUNDLE": self.system_ca,
            "X509_VOMS_DIR": str(self.grid.voms.folder / "vomsdir"),
            "VOMS_USERCONF": str(self.grid.voms.folder / "vomses"),
        }
        command = [VENV / "bin/python", HERE / "with_upstream/old_worker.py"]
        self._old_worker = _spawn("old-worker", command, env)
        eventually(lambda: self._old_worker.poll() is not None or self._old_worker_cycles(), "the old worker")
        assert self._old_worker.poll() is None, Path("old-worker.log").read_text()

    def _old_worker_cycles(self) -> bool:
        logs = Path("old-worker/logs/processes").glob(f"proc.c3id_master.pid_{self._old_worker.pid}.txt")
        return any("Master Worker status" in log.read_text() for log in logs)

    def stop_old_worker(self) -> None:
        if self._old_worker:
            self._old_worker.terminate()
            self._old_worker.wait(150)

    def _install_cmssw(self):
        shutil.copytree(HERE / "cmssw", CVMFS)
        (CVMFS / "cmsset_default.sh").write_text(f"export PATH={CVMFS}:$PATH\n")
        (CVMFS / "rucio").mkdir()
        (CVMFS / "rucio/setup-py3.sh").touch()  # The client then does without Rucio.
        (CVMFS / "scram").symlink_to("scramv1")
        for tool in ("handle_random_seeds", "handle_nEvents", "enable_lazy_download"):
            (CVMFS / f"cmssw_{tool}.py").symlink_to("edm_pset_tweak.py")

    def _start_grid(self):
        myproxy, authority = self.grid.myproxy, self.authority
        myproxy.identity, myproxy.port = authority.server("myproxy.cern.ch"), 7512
        with (myproxy.folder / "config").open("a") as config:
            config.write('authorized_renewers "*"\n')
        myproxy.start()
        threading.Thread(target=self.grid.voms.serve_forever, daemon=True).start()
        cms = self._keep.enter_context(cms_services(authority.server_context(authority.server())))
        cms.readers = [(site, site) for site in ("T3_XX_Local", "T2_XX_Small", STORAGE_SITE)]
        files = [
            File(f"/store/data/Toy/f{n}.root", {1: [*range(10 * n - 9, 10 * n + 1)]}) for n in (1, 2, 3, 4)
        ]
        cms.blocks.append(Block(f"{DATASET}#1", files, {"T3_XX_Local": "AVAILABLE"}))
        return cms, self._keep.enter_context(webdav_server(WORK / "storage"))

    def _start_product(self, cms, storage):
        host = self.authority.server("tw.example.test")
        self._settings = {
            **cms.settings(),
            **self.grid.settings(myproxy_server="myproxy.cern.ch", subjects={"root": "/DC=test/CN=alice"}),
            "name": OURS,
            "engine": {"processes": 2},
            # A job that outgrows its memory waits for as long as a check needs to see it.
            "jobs": {"gather_s": 3600},
            "stageout": {"endpoints": {STORAGE_SITE: storage}},
            "crabserver": {
                "url": CRABSERVER,
                "claim": True,
                "poll_interval_s": 2,
                "recovery_interval_s": 10,
                "web_url": "https://tw.example.test:9443",
                "web_port": 9443,
                "web_certificate": str(host.certificate),
                "web_key": str(host.key),
                "web_secret_file": str(WORK / "front.key"),
                "web_readers": [self.grid.service.dn],  # the Publisher and doctor
            },
        }
        Path("taskworker.toml").write_text(_toml(self._settings))
        os.environ.update(TASKWORKER_HOME=str(WORK / "tw"), TASKWORKER_CONFIG=str(WORK / "taskworker.toml"))
        self.env = env = os.environ | {"SSL_CERT_FILE": self.system_ca}
        up = _spawn("up", [*TASKWORKER, "up"], env)
        eventually(lambda: (WORK / "tw/env").exists() or up.poll() is not None, "taskworker up")
        assert up.poll() is None, Path("up.log").read_text()
        _spawn("web", [*TASKWORKER, "web"], env)
