"""A deployment for a test: its own Redis, real Celery workers and the command line, on a given pool."""

import itertools
import json
import os
import sys
import uuid
from contextlib import suppress
from pathlib import Path

from tests.support import forks
from tests.support.waiting import eventually
from worker.client.submit import Checked, enqueue
from worker.client.view import task_json, view_of
from worker.model.base import replace
from worker.planning import read_task, scratch_artifacts
from worker.services import Services
from worker.settings.loading import load_settings, merge
from worker.stack.children import RedisServer
from worker.stack.local import LOCAL_POOL_SETTINGS
from worker.store import heartbeats, workers

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "config/examples"
QUICK = {
    "retry_interval": [0.5, 0.5, 0.5, 0],
    "engine": {"processes": 2, "reconcile_interval_s": 1, "cleanup_interval_s": 2},
    "jobs": {"gather_s": 2},
    "schedds": {"look_interval_s": 1},
}


def clean_environment(**more):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("TASKWORKER_")}
    return {**inherited, "PYTHONPATH": str(ROOT), **{name: str(value) for name, value in more.items()}}


def as_variables(settings):
    return {
        f"TASKWORKER_{k.upper()}": v if isinstance(v, str) else json.dumps(v) for k, v in settings.items()
    }


def run_cli(*arguments, env, check=0, cwd=None):
    """Run `taskworker`. `check` is the exit status that it must have, or None for any."""
    command = [sys.executable, "-m", "worker", *map(str, arguments)]
    result = forks.run(command, env=env, cwd=cwd, timeout=280)
    assert "Traceback" not in result.stderr, result.stderr
    assert check is None or result.returncode == check, result.stdout + result.stderr
    return result


def write_task(folder, script="true", jobs=1, **sections):
    """Write a PrivateMC task whose jobs run a bash script. `sections` are merged into the task file."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "job.sh").write_text(f"#!/bin/bash\n{script}\n")
    task = {
        "General": {"requestName": f"t{uuid.uuid4().hex[:8]}"},
        "JobType": {"pluginName": "PrivateMC", "scriptExe": "job.sh", "maxMemoryMB": 200},
        "Data": {"splitting": "EventBased", "unitsPerJob": 1, "totalUnits": jobs},
    }
    (folder / "task.json").write_text(json.dumps(merge(task, sections)))
    return folder / "task.json"


class Service:
    def __init__(self, folder, pool, settings=None, environment=None):
        self.folder = folder
        self.pool = pool
        self.redis = RedisServer(folder / "redis")
        self.workers = []
        self._numbers = itertools.count()
        place = {"home": str(folder / "home"), "redis_url": self.redis.url}
        place |= {"collector": pool.collector, "condor_config": str(pool.client_config)}
        chosen = merge(merge(LOCAL_POOL_SETTINGS | place, QUICK), settings or {})
        self.env = clean_environment(**as_variables(chosen), **(environment or {}))
        self.settings = load_settings(self.env)
        self.services = Services(self.settings)
        self.store = self.services.store
        self.redis.wait_until(self.redis.answers)

    def start_worker(self, app="worker", wait=True, **environment):
        number = next(self._numbers)
        command = [sys.executable, "-m", "celery", "-A", app, "worker", "-n", f"w{number}@test"]
        command += ["--without-mingle", "--without-gossip"]
        log = self.folder / f"worker.{number}.log"
        worker = forks.ForkedChild("The worker", command, log, self.env | environment)
        self.workers.append(worker)
        if wait:
            worker.wait_until(
                lambda: workers.worker_id(worker.process.pid) in heartbeats.alive(self.services.redis)
            )
        return worker

    def kill_worker(self, worker):
        """SIGKILL a worker with all its processes."""
        worker.kill()

    def cli(self, *arguments, check=0):
        return run_cli(*arguments, env=self.env, check=check)

    def task(self, script="true", jobs=1, **sections):
        return write_task(self.folder / f"task{next(self._numbers)}", script, jobs, **sections)

    def submit(self, file, **changes):
        """Enqueue a task file with `changes` to its request, and return its name."""
        with scratch_artifacts() as (artifacts, folder):
            request = replace(read_task(Path(file), self.settings, artifacts), **changes)
            return enqueue(self.services, Checked(request, list(folder.glob("*")))).name

    def status(self, name):
        """What `taskworker status --json` prints."""
        return json.loads(json.dumps(task_json(view_of(self.services, name))))

    def job_states(self, name):
        return {job["id"]: job["state"] for job in self.status(name)["jobs"]}

    def until(self, name, condition, timeout=150):
        """Wait until the task's record meets a condition, and return it."""

        def met():
            record = self.store.get(name)
            return record and condition(record) and record

        return eventually(met, lambda: f"{self.store.get(name)}\n{self.store.log(name)[-3000:]}", timeout)

    def wait(self, name, timeout=240):
        """Wait until the task has ended, and return its status."""
        self.until(name, lambda record: record.ended, timeout)
        return self.status(name)

    def worker_log(self):
        return "".join(path.read_text() for path in sorted(self.folder.glob("worker.*.log")))

    def stop(self):
        for worker in self.workers:
            self.kill_worker(worker)
        with suppress(Exception):  # leave the shared pool's slots free
            for schedd in self.store.watched_schedds():
                for name in self.store.watched(schedd):
                    self.pool.act(schedd, "Remove", f'CRAB_ReqName =?= "{name}"')
        self.services.condor.close()
        self.redis.process.kill()
        self.redis.stop()
