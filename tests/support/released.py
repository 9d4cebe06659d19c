"""Runs an earlier release itself, from this repository's history, on a test's Redis and pool."""

import io
import json
import subprocess
import sys
import tarfile
import tomllib

from tests.support.service import QUICK, ROOT, as_variables, clean_environment, run_cli
from worker.stack.children import Child
from worker.store import workers

FORMATS = {"dd6e964": 1, "9e53611": 2}
"""Each release, and the format of its records."""
PACKAGES = ("worker", "actions", "plugins")


def unpack(commit, folder):
    """Write the release's code, and the metadata by which it finds its own entry points."""
    command = ["git", "archive", commit, "pyproject.toml", *PACKAGES]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, (
        f"This test runs the commit {commit}, and so needs a clone with its whole history: "
        f"try `git fetch --unshallow`. git says: {archive.stderr.decode()}"
    )
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(folder)
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    info = folder / f"crab_taskworker-{project['version']}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    groups = (
        f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in points.items())
        for group, points in project["entry-points"].items()
    )
    (info / "entry_points.txt").write_text("".join(groups))


class Released:
    """The release's worker and command line, beside a Service that has no worker yet."""

    def __init__(self, service, commit, more_settings=None):
        self._service, self.format = service, FORMATS[commit]
        self.folder = service.folder / commit
        unpack(commit, self.folder)
        places = ("home", "redis_url", "collector", "condor_config")
        settings = {name: getattr(service.settings, name) for name in places} | QUICK
        settings |= {"sites": {"local_pool": True}, "schedds": {"look_interval_s": 1}}
        settings |= more_settings or {}
        if self.format > 1:
            settings["jobs"] = {**settings["jobs"], "retry_delay_s": 0}
        self._env = clean_environment(**as_variables(settings), PYTHONPATH=self.folder)

    def start_worker(self):
        command = [
            "env",
            "--chdir",
            str(self.folder),
            sys.executable,
            "-m",
            "celery",
            "-A",
            "worker",
            "worker",
        ]
        command += ["-n", "old@test", "--without-mingle", "--without-gossip"]
        worker = Child("The old worker", command, self._service.folder / "worker.old.log", self._env)
        self._service.workers.append(worker)
        redis = self._service.services.redis
        worker.wait_until(lambda: redis.zscore("tw:workers", workers.worker_id(worker.process.pid)))
        return worker

    def cli(self, *arguments, check=0):
        return run_cli(*arguments, env=self._env, check=check, cwd=self.folder)

    def submit(self, file):
        return self.cli("submit", file).stdout.strip()

    def status(self, name):
        return json.loads(self.cli("status", name, "--json").stdout)
