"""One run: users submit, kill and resubmit, while faults strike in a seeded order."""

import itertools
import random
import time
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from redis import RedisError

from tests.chaos.audit import ATTRIBUTES, Findings, audit
from tests.chaos.faults import OURS, Faults
from tests.chaos.users import Users
from tests.support.sentinel import Sentinels
from tests.support.service import Service
from tests.support.small_disk import small_disk

IN_FLIGHT = 40
STORE_MB = 200
SETTLING_S = 300
"""How long tasks may go without any of them ending before they count as stuck."""
SETTINGS = {
    "retry_interval": [2, 5, 10, 0],
    "engine": {
        "processes": 3,
        "lease_s": 8,
        "grace_s": 8,
        "reconcile_interval_s": 1,
        "cleanup_interval_s": 5,
    },
    "schedds": {
        "max_dags": 15,
        "call_deadline_s": 8,
        "look_interval_s": 2,
        "start_timeout_s": 10,
        "rest_s": 10,
    },
}


@dataclass(frozen=True)
class Report:
    findings: Findings
    statuses: Counter
    faults: Counter
    resubmits: int
    turned_away: int
    jobs_run: int
    restarted_by_htcondor: int
    seconds: int


class Chaos:
    def __init__(
        self, folder, pool, *, seed, app="tests.support.faulty_worker", aimed_share=0.1, largest=200
    ):
        self._app = app
        self._fault_rng = random.Random(-seed)
        self._homes = (folder / f"host{number}" for number in itertools.count())
        with ExitStack() as servers:
            store = servers.enter_context(small_disk(folder / "disk", STORE_MB))
            sentinels = servers.enter_context(Sentinels(folder / "sentinels"))
            place = {"artifacts_url": str(store), "redis_url": sentinels.url}
            self.service = Service(folder, pool, SETTINGS | place)
            servers.callback(self.service.stop)
            self._servers = servers.pop_all()
        self._users = Users(self.service, random.Random(seed), largest, aimed_share)
        self._faults = Faults(self.service, sentinels, store, self._fault_rng, self._start_worker)
        self._struck = Counter()

    def _start_worker(self):
        marks = str(self.service.folder / "faults")
        self.service.start_worker(
            self._app, wait=False, TASKWORKER_HOME=str(next(self._homes)), FAULT_MARKS=marks
        )

    def run(self, tasks, faults, progress=lambda text: None):
        started = last_end = time.monotonic()
        users, next_fault = self._users, started + 5
        rounds_of_faults = (self._fault_rng.sample(Faults.KINDS, len(Faults.KINDS)) for _ in range(faults))
        to_strike = list(itertools.chain.from_iterable(rounds_of_faults))[:faults]
        with self._servers:
            while users.unfinished or len(users.sent) < tasks or not self._faults.are_mended:
                # As systemd would: Celery gives up if a child is killed while it starts.
                while sum(worker.process.poll() is None for worker in self.service.workers) < 2:
                    self._start_worker()
                with suppress(RedisError):
                    self._faults.mend()
                    if len(users.sent) < tasks and len(users.unfinished) < IN_FLIGHT:
                        users.submit()
                    if users.act():
                        last_end = time.monotonic()
                    # Faults keep pace with the tasks, so that they are spread over the whole run.
                    behind = faults - len(to_strike) < faults * len(users.sent) / tasks
                    if to_strike and behind and time.monotonic() > next_fault:
                        self._strike(to_strike)
                        next_fault = time.monotonic() + 2
                        progress(f"{len(users.sent)} sent, {self._struck.total()} faults")
                if time.monotonic() - last_end > SETTLING_S:
                    break
                time.sleep(0.2)
            return self._report(started)

    def _strike(self, to_strike):
        """One that finds no victim lets the next go first."""
        if self._faults.strike(to_strike[0]):
            self._struck[to_strike.pop(0)] += 1
        else:
            to_strike.insert(1, to_strike.pop(0))

    def _report(self, started):
        pool, users = self.service.pool, self._users
        pool.wait_for_schedds()
        swept_by = time.monotonic() + 60
        while time.monotonic() < swept_by and pool.queue(
            f"{OURS} && (JobStatus <= 2 || HoldReasonCode =?= 16 && JobStatus == 5)", ["ClusterId"]
        ):
            time.sleep(1)
        users.fetch_outputs()
        names = {task.name for task in users.sent}
        ads = [ad for ad in pool.ever(OURS, ATTRIBUTES) if ad["CRAB_ReqName"] in names]
        runs = [ad for ad in ads if ad["CRAB_DAGType"] == "Job" and ad.get("JobStartDate")]
        self._struck["aimed_at_the_commit"] = len(list((self.service.folder / "faults").glob("*")))
        return Report(
            audit(users.sent, ads),
            Counter(task.status for task in users.sent),
            self._struck,
            users.resubmits.total(),
            users.turned_away,
            len(runs),
            sum(ad.get("NumJobStarts", 0) > 1 for ad in runs),
            round(time.monotonic() - started),
        )
