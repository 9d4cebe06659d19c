"""One run: users submit, kill, mend and fetch, while faults strike in a seeded order."""

import errno
import itertools
import random
import time
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from redis import RedisError

from tests.chaos.audit import ATTRIBUTES, Findings, audit_jobs, for_each_job, run_of
from tests.chaos.data_audit import audit_storage
from tests.chaos.data_faults import DataFaults
from tests.chaos.lasting import LastingFaults
from tests.chaos.orders import OURS, SITE
from tests.chaos.spool import Ambush, root_of
from tests.chaos.users import Users
from tests.support.sentinel import Sentinels
from tests.support.service import Service
from tests.support.small_disk import small_disk
from tests.support.webdav import webdav_server
from worker.settings.loading import merge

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
    "monitoring": {"silence_s": 12},
    "jobs": {"max_held_min": 0.25},
    "limits": {"max_round_jobs": 15},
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
    outcomes: Counter
    faults: Counter
    counts: Counter
    seconds: int


def draw_faults(rng, count, kinds=DataFaults.KINDS):
    """Each kind comes once before any comes again."""
    rounds = (rng.sample(kinds, len(kinds)) for _ in range(count))
    return list(itertools.chain.from_iterable(rounds))[:count]


class Chaos:
    def __init__(self, folder, pool, *, seed, settings=None, **worker_environment):
        self._environment = worker_environment
        self._homes = (folder / f"host{number}" for number in itertools.count())
        self._storage, self._findings, self._struck = folder / "storage", Findings(), Counter()
        with ExitStack() as servers:
            store = servers.enter_context(small_disk(folder / "disk", STORE_MB))
            sentinels = servers.enter_context(Sentinels(folder / "sentinels"))
            site = servers.enter_context(webdav_server(self._storage))
            place = {"artifacts_url": str(store), "redis_url": sentinels.url}
            place["stageout"] = {"endpoints": {SITE: site}}
            self.service = Service(folder, pool, merge(SETTINGS | place, settings or {}))
            servers.callback(self.service.stop)
            self._users = Users(self.service, self._storage, random.Random(seed), self._findings)
            servers.enter_context(self._users.client)
            self._ambush = servers.enter_context(Ambush(pool))
            self._servers = servers.pop_all()
        self._lasting = LastingFaults(self.service, sentinels, store, self._findings, self._keep_two_workers)
        self._faults = DataFaults(
            self._users,
            self._ambush,
            self.service,
            sentinels,
            store,
            random.Random(-seed),
            self._start_worker,
        )

    def _start_worker(self):
        own = {"TASKWORKER_HOME": str(next(self._homes)), "FAULT_MARKS": str(self.service.folder / "faults")}
        self.service.start_worker("tests.support.faulty_worker", wait=False, **own, **self._environment)

    def _keep_two_workers(self):
        """As systemd would: Celery gives up if a child is killed while it starts."""
        while sum(worker.process.poll() is None for worker in self.service.workers) < 2:
            self._start_worker()

    def run(self, groups, faults, progress=lambda text: None, lasting=()):
        """`groups` are those of orders.draw, and `faults` the kinds in the order in which they strike.

        The `lasting` faults come first, one at a time.
        """
        users, to_strike, to_submit = self._users, list(faults), [list(group) for group in groups]
        tasks, misses = sum(map(len, groups)), 0
        with self._servers:
            self._lasting.strike_each(lasting, progress)
            started = last_end = next_fault = time.monotonic()
            while users.unfinished or to_submit or to_strike or not self._faults.are_mended:
                self._keep_two_workers()
                with suppress(RedisError):
                    self._faults.mend()
                    if to_submit and len(users.unfinished) < IN_FLIGHT:
                        users.submit(to_submit[0])
                        to_submit = [group for group in to_submit if group]
                    if users.act():
                        last_end = time.monotonic()
                    # Faults keep pace with the tasks, so that they are spread over the whole run.
                    done = (2 * len(users.sent) - len(users.unfinished)) / (2 * tasks)
                    is_behind = len(faults) - len(to_strike) < len(faults) * (done * 1.25 + 0.05)
                    if to_strike and is_behind and time.monotonic() > next_fault:
                        if kind := self._strike(to_strike):
                            next_fault = time.monotonic() + 1
                            progress(f"{len(users.sent)} sent, {len(users.unfinished)} under way: {kind}")
                        misses = 0 if kind or users.unfinished or to_submit else misses + 1
                if time.monotonic() - last_end > SETTLING_S or (
                    misses > len(faults) and self._faults.are_mended
                ):
                    break
                time.sleep(0.2)
            return self._report(started)

    def _strike(self, to_strike):
        """Return the kind. One that finds no victim lets the next few go first."""
        kind = to_strike[0]
        if self._faults.strike(kind):
            self._struck[to_strike.pop(0)] += 1
            return kind
        to_strike.insert(4, to_strike.pop(0))
        return None

    def _report(self, started):
        pool, users, findings = self.service.pool, self._users, self._findings
        pool.wait_for_schedds()
        swept_by = time.monotonic() + 60
        while time.monotonic() < swept_by and pool.queue(
            f"{OURS} && (JobStatus <= 2 || HoldReasonCode =?= 16 && JobStatus == 5)", ["ClusterId"]
        ):
            time.sleep(1)
        self._lasting.expect_no_problem_of_workers()
        users.audit_again()
        audit_storage(self._storage, findings)
        names = {name for sent in users.sent for name in sent.names}
        ads = [ad for ad in pool.ever(OURS, ATTRIBUTES) if ad["CRAB_ReqName"] in names]
        root = root_of(pool)
        ads = [each for ad in ads for each in for_each_job(ad, root)]
        runs = [ad for ad in ads if ad["CRAB_DAGType"] == "Job" and ad.get("JobStartDate")]
        undone = self._faults.undone | {run_of(ad) for ad in runs if self._lost_its_files(ad)}
        audit_jobs(users.sent, ads, undone, findings)

        self._struck["aimed_at_the_commit"] = len(list((self.service.folder / "faults").glob("*")))
        counts = users.counts + Counter(f"{kind} refused" for kind in self._faults.refused)
        counts += Counter(f"tasks that skip {s.order.skips}" for s in users.sent if s.order.skips != "never")
        counts["inputs"] = sum(len(sent.order.inputs(sent.label)) for sent in users.sent)
        counts["jobs run"] = len(runs)
        counts["jobs run in packs"] = sum("pack" in ad for ad in runs)
        counts["jobs restarted in place"] = sum(ad.get("NumJobStarts", 0) > 1 for ad in runs)
        counts["jobs held by a full spool"] = sum(map(_met_a_full_spool, runs))
        counts["runs that were allowed again"] = len(undone & {*map(run_of, runs)})
        outcomes = Counter(sent.outcome for sent in users.sent)
        return Report(findings, outcomes, self._struck, counts, round(time.monotonic() - started))

    def _lost_its_files(self, ad):
        return (ad["Iwd"], ad.get("pack") or run_of(ad).job) in self._ambush.struck or _met_a_full_spool(ad)


def _met_a_full_spool(ad):
    return errno.ENOSPC in (ad.get("HoldReasonSubCode"), ad.get("LastHoldReasonSubCode"))
