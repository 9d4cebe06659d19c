"""Users who submit, kill some tasks, and resubmit the others until they are complete."""

import itertools
import time
from collections import Counter
from contextlib import suppress

from tests.chaos.audit import Sent
from worker.api import Client
from worker.errors import Fail, Refuse
from worker.model.request import ResubmitRequest, Submitter
from worker.model.states import Status

PATIENCE = 10
"""Resubmits of one task, after which its failure stands."""

# Random kills rarely hit the milliseconds around the commit, so some tasks bring such a fault along.
AIMED = (
    *("crash-after-spool", "crash-after-submit", "crash-before-spool", "lost-after-spool"),
    *("lost-after-submit", "crash-after-DagmanSubmitter", "abort-before-spool"),
    "crash-after-DagmanResubmitter",
)
SCRIPTS = {
    "plain": "sleep 1",
    "resubmit": '[ $1 = 1 ] && grep -q "^CRAB_Attempt = 0" $_CONDOR_JOB_AD && exit 7; sleep 1',
    "kill": "sleep 10",
}


class Users:
    def __init__(self, service, rng, largest, aimed_share):
        self._service, self._rng = service, rng
        self._largest, self._aimed_share = largest, aimed_share
        self._aimed = itertools.cycle(AIMED)
        self._tries = itertools.count()
        self.sent = []
        self.resubmits = Counter()
        self.turned_away = 0

    @property
    def unfinished(self):
        return [task for task in self.sent if not task.status]

    def submit(self):
        rng, number = self._rng, len(self.sent)
        kind = rng.choices(list(SCRIPTS), (8, 1, 1))[0]
        jobs = rng.choice((1, 1, 2))
        if number % 10 == 5:
            jobs = rng.randint(1, max(self._largest // 5, 1))
        if number % 50 == 10:
            kind, jobs = "resubmit", self._largest
        fault = next(self._aimed) if rng.random() < self._aimed_share else "none"
        file = self._service.task(
            f"echo $1 >out.txt; {SCRIPTS[kind]}",
            jobs,
            General={"requestName": f"{kind}{next(self._tries)}_{fault}"},
            JobType={"outputFiles": ["out.txt"]},
        )
        try:
            name = self._service.submit(file, user=Submitter(name=f"user{rng.randrange(5)}"))
        except (Refuse, Fail):  # the store is full, or Redis is changing its master
            self.turned_away += 1
            return time.sleep(0.5)
        kill_at = time.time() + rng.choice((0, rng.uniform(0, 1), rng.uniform(0, 40)))
        self.sent.append(Sent(name, jobs, kill_at if kind == "kill" else None))

    def act(self):
        """Return whether some task has ended."""
        store, unfinished = self._service.store, self.unfinished
        records = {record.name: record for record in store.get_many(task.name for task in unfinished)}
        for task in unfinished:
            if record := records.get(task.name):
                with suppress(Refuse):  # it has been asked for already, or there is no room
                    self._act_on(task, record)
            elif task.name not in store.unreadable() and not store.get_many([task.name]):
                task.status = "GONE"
        return any(task.status for task in unfinished)

    def _act_on(self, task, record):
        commands = self._service.services.commands
        insists = not task.killed and self.resubmits[task.name] < PATIENCE
        if task.kill_at and not task.killed and time.time() > task.kill_at:
            commands.kill(task.name)
            task.killed = True
        elif insists and record.status is Status.SUBMITFAILED:
            commands.restart(task.name)
            self.resubmits[task.name] += 1
        elif insists and record.counts.get("failed") and not (record.resubmits or record.unsent_round):
            commands.resubmit(task.name, ResubmitRequest(memory_mb=300))
            self.resubmits[task.name] += 1
        elif record.ended:
            task.status = record.status.value
            task.kill_confirmed = record.events[-1].time if task.status == "KILLED" else None

    def fetch_outputs(self):
        with Client(self._service.settings, warn=lambda _: None) as client:
            for number, task in enumerate(self.sent):
                if task.status not in (None, "GONE"):
                    files = client.fetch(task.name, self._service.folder / f"outputs/{number}").files
                    task.outputs = {file.read_text().strip() for file in files}
