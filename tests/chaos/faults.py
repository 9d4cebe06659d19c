"""The faults of processes, queues and records. Each acts on the run's own, and says if it found a victim."""

import signal
import time
from contextlib import suppress

import psutil

from tests.chaos.orders import OURS
from worker.cli.repair import rebuild
from worker.condor.dags import PACKED_JOBS
from worker.condor.processes import CallFailed
from worker.errors import TaskWorkerError
from worker.store import keys

# kombu keeps a list for each priority.
QUEUES = ["celery\x06\x166", "celery\x06\x163", "celery"]
LIVE_DAGS = f'{OURS} && CRAB_DAGType =?= "BASE" && JobStatus == 2'
_RUNNING_JOBS = f'{OURS} && CRAB_DAGType =?= "Job" && JobStatus == 2'


class Faults:
    KINDS = (
        *("kill_child", "kill_worker", "kill_redis", "kill_schedd", "kill_dagman", "freeze_schedd"),
        *("drop_message", "repeat_message", "lose_master", "fill_store", "damage_record"),
        *("hold_dag", "shut_down", "remove_dag", "remove_job", "evict_job"),
    )

    def __init__(self, service, sentinels, store, rng, start_worker):
        self._service, self._pool, self._sentinels = service, service.pool, sentinels
        self._store, self._rng = store, rng
        self._start_worker = start_worker
        self._mends = []
        """When to end a fault, what it has struck, and how."""

    @property
    def are_mended(self):
        return not self._mends

    def strike(self, kind):
        with suppress(CallFailed, TaskWorkerError):
            return getattr(self, kind)()

    def mend(self):
        """A mend that fails, since another fault is in its way, is tried again."""
        for when, what, mend in list(self._mends):
            if when < time.monotonic() and not self._is_struck(f"frozen {what}"):
                with suppress(CallFailed, TaskWorkerError):
                    mend()
                    self._mends.remove((when, what, mend))

    def _later(self, shortest_s, longest_s, what, mend):
        self._mends.append((time.monotonic() + self._rng.uniform(shortest_s, longest_s), what, mend))
        return True

    def _is_struck(self, what):
        return any(struck == what for _, struck, _ in self._mends)

    # Processes and messages.

    def _a_worker(self):
        return self._rng.choice([worker for worker in self._service.workers if worker.process.poll() is None])

    def kill_child(self):
        """A process of the worker's pool, or its housekeeper."""
        children = psutil.Process(self._a_worker().process.pid).children()
        return bool(children) and _send(self._rng.choice(children), signal.SIGKILL)

    def kill_worker(self):
        self._service.kill_worker(self._a_worker())
        self._start_worker()
        return True

    def kill_redis(self):
        """It is back before the Sentinels replace it."""
        return self._kill_master(0, 0.5)

    def lose_master(self):
        return self._kill_master(10, 20)

    def _kill_master(self, *away_s):
        if self._is_struck("Redis"):
            return False
        old = self._sentinels.kill_master(wait=False)
        return self._later(*away_s, "Redis", lambda: self._sentinels.bring_back(old))

    def kill_schedd(self):
        return _send(self._pool.schedd_process(self._rng.choice(self._pool.schedds)), signal.SIGKILL)

    def freeze_schedd(self):
        name = self._rng.choice(self._pool.schedds)
        schedd = self._pool.schedd_process(name)
        self._later(2, 14, f"frozen {name}", lambda: _send(schedd, signal.SIGCONT))
        return _send(schedd, signal.SIGSTOP)

    def kill_dagman(self):
        dagmans = self._pool.processes("condor_dagman")
        return bool(dagmans) and _send(self._rng.choice(dagmans), signal.SIGKILL)

    def drop_message(self):
        return self._service.services.redis.brpop(QUEUES, timeout=2) is not None

    def repeat_message(self):
        redis = self._service.services.redis
        taken = redis.brpop(QUEUES, timeout=2)
        return taken is not None and bool(redis.rpush(taken[0], taken[1], taken[1], taken[1]))

    # What is stored.

    def fill_store(self):
        if self._is_struck("store"):
            return False
        return self._fill("store", self._store.with_name("ballast"))

    def _fill(self, what, ballast):
        fill(ballast)
        return self._later(5, 20, what, ballast.unlink)

    def damage_record(self):
        """Cut it short, until an operator repairs it."""
        services = self._service.services
        names = services.store.names(status=self._rng.choice(("SUBMITTED", None)))
        if not names or self._is_struck("record"):
            return False
        name = self._rng.choice(names)
        with services.redis.pipeline() as pipeline:
            pipeline.hset(keys.task(name), "record", b'{"format": 2, "body": {"name"')
            pipeline.hincrby(keys.task(name), "revision")  # or a write that is under way would mend it
            pipeline.execute()

        def repair():
            if name in services.store.unreadable():
                rebuild(services, name)

        services.store.get_many([name])
        return self._later(3, 15, "record", repair)

    # Operators at a schedd.

    def _victim(self, constraint):
        """Return a schedd and a constraint. DAGs are drawn by their size, so that the busy ones are hit."""
        awake = [name for name in self._pool.schedds if not self._is_struck(f"frozen {name}")]
        if ads := self._pool.queue(constraint, ["ClusterId", "DAG_NodesTotal"], awake):
            [ad] = self._rng.choices(ads, [ad.get("DAG_NodesTotal") or 1 for ad in ads])
            return ad["schedd"], f"ClusterId == {ad['ClusterId']}"
        return None

    def _hold(self, schedd, dags):
        held = f"({dags}) && JobStatus == 5 && HoldReasonCode == 1"
        self._later(3, 15, schedd, lambda: self._pool.act(schedd, "Release", held))
        return bool(self._pool.act(schedd, "Hold", f"({dags}) && JobStatus == 2"))

    def hold_dag(self):
        victim = self._victim(LIVE_DAGS)
        return bool(victim) and self._hold(*victim)

    def shut_down(self):
        """As CRAB's operators do before an outage: all of a schedd's DAGMans are killed, and jobs run on."""
        if not (victim := self._victim(LIVE_DAGS)):
            return False
        self._pool.edit(victim[0], LIVE_DAGS, "HoldKillSig", '"SIGKILL"')
        return self._hold(victim[0], f'{OURS} && HoldKillSig =?= "SIGKILL"')

    def remove_dag(self):
        victim = self._victim(LIVE_DAGS)
        return bool(victim and self._pool.act(victim[0], "Remove", victim[1]))

    def remove_job(self):
        victim = self._victim(_RUNNING_JOBS)
        return bool(victim and self._pool.act(victim[0], "Remove", victim[1]))

    def evict_job(self):
        victim = self._victim(f"{_RUNNING_JOBS} && isString({PACKED_JOBS})") or self._victim(_RUNNING_JOBS)
        return bool(victim and self._pool.act(victim[0], "Vacate", victim[1]))


def fill(ballast):
    with suppress(OSError), ballast.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(1 << 20))


def _send(process, number):
    with suppress(psutil.NoSuchProcess):
        process.send_signal(number)
        return True
    return False
