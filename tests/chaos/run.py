"""One run: users submit, kill and resubmit, while faults strike in a seeded order."""

import itertools
import random
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from tests.chaos.audit import ATTRIBUTES, Findings, Sent, audit
from tests.chaos.faults import Faults
from tests.support.service import Service
from worker.errors import Refuse
from worker.model.request import ResubmitRequest, Submitter

IN_FLIGHT = 70
SETTLING_S = 300
"""How long tasks may go without any of them ending before they count as stuck."""

# Random kills rarely hit the milliseconds around the commit, so some tasks bring such a fault along.
AIMED = (
    *(
        "crash-after-spool",
        "crash-after-submit",
        "crash-before-spool",
        "lost-after-spool",
        "lost-after-submit",
    ),
    *("crash-after-DagmanSubmitter", "abort-before-spool", "crash-after-DagmanResubmitter"),
)
SCRIPTS = {
    "plain": "sleep 1",
    "resubmit": '[ $1 = 1 ] && grep -q "^CRAB_Attempt = 0" $_CONDOR_JOB_AD && exit 7; sleep 1',
    "kill": "sleep 10",
}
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
        "max_dags": 25,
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
    jobs_run: int
    restarted_by_htcondor: int
    seconds: int


class Chaos:
    def __init__(self, folder, pool, *, seed, app="tests.support.faulty_worker", aimed_share=0.06):
        self._app = app
        self._aimed_share = aimed_share
        self._rng = random.Random(seed)
        self._fault_rng = random.Random(seed + 1)
        self._aimed = itertools.cycle(AIMED)
        self._homes = (folder / f"host{number}" for number in itertools.count())
        self.service = Service(folder, pool, SETTINGS | {"artifacts_url": str(folder / "artifacts")})
        self._faults = Faults(self.service, self._fault_rng, self._start_worker)
        self._sent = []
        self._struck = Counter()
        self._resubmits = 0

    def _start_worker(self):
        marks = str(self.service.folder / "faults")
        self.service.start_worker(
            self._app, wait=False, TASKWORKER_HOME=str(next(self._homes)), FAULT_MARKS=marks
        )

    def run(self, tasks, faults, progress=lambda text: None):
        started = last_end = time.monotonic()
        self._start_worker()
        self._start_worker()
        rounds_of_faults = (self._fault_rng.sample(Faults.KINDS, len(Faults.KINDS)) for _ in range(faults))
        to_strike = list(itertools.chain.from_iterable(rounds_of_faults))[:faults]
        next_fault = time.monotonic() + 5
        try:
            while (unfinished := [task for task in self._sent if not task.status]) or len(self._sent) < tasks:
                if len(self._sent) < tasks and len(unfinished) < IN_FLIGHT:
                    self._submit()
                if self._act_as_users(unfinished):
                    last_end = time.monotonic()
                # Faults keep pace with the tasks, so that they are spread over the whole run.
                behind = faults - len(to_strike) < faults * len(self._sent) / tasks
                if to_strike and behind and time.monotonic() > next_fault:
                    kind = to_strike.pop(0)
                    if getattr(self._faults, kind)():
                        self._struck[kind] += 1
                    else:
                        to_strike.insert(1, kind)
                    next_fault = time.monotonic() + 2
                    progress(
                        f"{len(self._sent)} sent, {len(unfinished)} unfinished, {self._struck.total()} faults"
                    )
                self._faults.thaw()
                # As systemd would: Celery gives up if a child is killed while it starts.
                if sum(worker.process.poll() is None for worker in self.service.workers) < 2:
                    self._start_worker()
                if time.monotonic() - last_end > SETTLING_S:
                    break
                time.sleep(0.1)
            self._faults.thaw(everything=True)
            return self._report(started)
        finally:
            self._faults.thaw(everything=True)
            self.service.stop()

    def _submit(self):
        rng = self._rng
        kind = rng.choices(list(SCRIPTS), (8, 1, 1))[0]
        jobs = rng.choice((1, 1, 2))
        fault = next(self._aimed) if rng.random() < self._aimed_share else "none"
        file = self.service.task(
            SCRIPTS[kind], jobs, General={"requestName": f"{kind}{len(self._sent)}_{fault}"}
        )
        name = self.service.submit(file, user=Submitter(name=f"user{rng.randrange(5)}"))
        kill_at = (
            time.time() + rng.choice((0, rng.uniform(0, 1), rng.uniform(0, 40))) if kind == "kill" else None
        )
        self._sent.append(Sent(name, jobs, kill_at))

    def _act_as_users(self, unfinished):
        """Return whether some task has ended."""
        commands = self.service.services.commands
        records = {record.name: record for record in self.service.store.get_many(t.name for t in unfinished)}
        for task in unfinished:
            record = records.get(task.name)
            if record is None:
                task.status = "GONE"
            elif task.kill_at and not task.killed and time.time() > task.kill_at:
                commands.kill(task.name)
                task.killed = True
            elif "_resubmit" in task.name and len(record.rounds) == 1 and record.counts.get("failed"):
                with suppress(Refuse):  # it has been asked for already
                    commands.resubmit(task.name, ResubmitRequest(job_ids=("1",), memory_mb=300))
                    self._resubmits += 1
            elif record.ended:
                task.status = record.status.value
                task.kill_confirmed = record.events[-1].time if task.status == "KILLED" else None
        return any(task.status for task in unfinished)

    def _report(self, started):
        pool = self.service.pool
        pool.wait_for_schedds()
        ours = 'regexp("_crab_(plain|resubmit|kill)[0-9]", CRAB_ReqName)'
        swept_by = time.monotonic() + 60
        while time.monotonic() < swept_by and pool.queue(
            f"{ours} && (JobStatus <= 2 || HoldReasonCode =?= 16 && JobStatus == 5)", ["ClusterId"]
        ):
            time.sleep(1)
        names = {task.name for task in self._sent}
        ads = [ad for ad in pool.ever(ours, ATTRIBUTES) if ad["CRAB_ReqName"] in names]
        runs = [ad for ad in ads if ad["CRAB_DAGType"] == "Job" and ad.get("JobStartDate")]
        self._struck["aimed_at_the_commit"] = len(list((self.service.folder / "faults").glob("*")))
        return Report(
            audit(self._sent, ads),
            Counter(task.status for task in self._sent),
            self._struck,
            self._resubmits,
            len(runs),
            sum(ad.get("NumJobStarts", 0) > 1 for ad in runs),
            round(time.monotonic() - started),
        )
