"""Users who submit, kill some tasks, mend most others, and fetch the outputs whenever a task has ended."""

import itertools
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

from tests.chaos.data_audit import OutputFile, audit_data
from tests.chaos.orders import Order
from worker.api import Client
from worker.errors import Fail, Refuse, TaskWorkerError
from worker.model.request import Submitter
from worker.model.states import Status
from worker.results.outputs import IN_THE_STORE

PATIENCE = 10
"""Resubmits and recoveries of one task, after which its failure stands."""
REFUSALS_S = 60
"""A user gives up after being refused for so long. No fault lasts as long."""


@dataclass
class Sent:
    """A task whose submission returned a name, with its recoveries."""

    order: Order
    label: str
    names: list
    kill_at: float | None
    outcome: str | None = None
    """Once its user has done with it: "whole", "incomplete", "purged" or "gone"."""
    mendings: int = 0
    refused_since: float | None = None
    last_refusal: str = ""
    is_unverified: bool = False
    is_purge_asked: bool = False
    audited: tuple = ()
    """The revisions of the records when the data was last audited."""
    is_whole: bool = False
    fetched: set = field(default_factory=set)
    """The runs that made its outputs."""
    kills: dict = field(default_factory=lambda: defaultdict(set))
    resubmits: dict = field(default_factory=lambda: defaultdict(set))
    """By task: when a kill was confirmed, and when a resubmit was asked for."""

    def reopen(self):
        self.outcome, self.refused_since, self.audited = None, None, ()

    def was_killed(self, name, at):
        """HTCondor's times are whole seconds."""
        asked = self.resubmits[name]
        return any(kill < at and not any(kill < t < at + 1 for t in asked) for kill in self.kills[name])


class Users:
    def __init__(self, service, storage, rng, findings):
        self._service, self._storage, self._rng, self._findings = service, storage, rng, findings
        self._tries = itertools.count()
        self.client = Client(service.settings, warn=lambda _: None)
        self.sent = []
        self.counts = Counter()

    @property
    def unfinished(self):
        return [sent for sent in self.sent if not sent.outcome]

    def submit(self, group):
        """Take the orders that are accepted out of `group`. Their names ask for the same second."""
        stamp = time.strftime("%y%m%d_%H%M%S", time.gmtime())
        while group:
            order = group[0]
            label = f"{order.split_by}{next(self._tries)}"
            user = "user0" if order.stored else f"user{self._rng.randrange(5)}"
            asked = f"{stamp}:{user}_crab_{label}_{order.aimed}"
            file = order.write(self._service, label)
            try:
                name = self._service.submit(file, name=asked, user=Submitter(name=user))
            except (Refuse, Fail) as error:  # the store is full, or Redis is changing its master
                self.counts["submissions turned away"] += 1
                print(f"Turned away: {error}")
                return time.sleep(0.5)
            self.counts["names moved to a later second"] += name != asked
            kill_at = None if order.kill_after_s is None else time.time() + order.kill_after_s
            self.sent.append(Sent(group.pop(0), label, [name], kill_at))

    def act(self):
        """Return whether some user has done with a task."""
        store, unfinished = self._service.store, self.unfinished
        records = {record.name: record for record in store.get_many(n for s in unfinished for n in s.names)}
        for sent in unfinished:
            absent = [name for name in sent.names if name not in records]
            if not absent:
                with suppress(TaskWorkerError):  # it has been asked for already, or a fault is in the way
                    self._act_on(sent, [records[name] for name in sent.names])
            elif not store.exists(absent[0]):
                sent.outcome = "purged" if sent.is_purge_asked else "gone"
        return any(sent.outcome for sent in unfinished)

    def _act_on(self, sent, records):
        for record in records:
            if record.status is Status.KILLED and record.ended:
                sent.kills[record.name].add(record.events[-1].time)
        if records[-1].recovered_as:
            sent.names.append(records[-1].recovered_as)
            self.counts["recoveries"] += 1
        elif sent.kill_at and time.time() > sent.kill_at:
            self.client.kill(sent.names[0])
            sent.kill_at = None
        elif not all(record.ended and not record.files_on_their_way for record in records):
            last = records[-1]
            is_news = last.counts.get("failed") and not (last.ended or last.resubmits or last.unsent_round)
            if is_news and sent.order.mends_by == "resubmit" and self._insists(sent):
                self.resubmit(sent, last.name, memory_mb=300)
                sent.mendings += 1
        elif not (sent.is_unverified or sent.kill_at) and self._audit(sent, records):
            if sent.is_whole or not self._insists(sent):
                sent.outcome = "whole" if sent.is_whole else "incomplete"
            else:
                self._mend(sent)

    def _insists(self, sent):
        order, patience = sent.order, PATIENCE if sent.order.must_complete else 1
        is_tired = sent.refused_since and time.time() > sent.refused_since + REFUSALS_S
        return order.mends_by and order.kill_after_s is None and sent.mendings < patience and not is_tired

    def _mend(self, sent):
        """The first command that is not refused will do."""
        commands = [lambda name=name: self.resubmit(sent, name, memory_mb=300) for name in sent.names[::-1]]
        if sent.order.mends_by == "recover":
            commands.insert(0, lambda: self.client.recover(sent.names[-1]))
        for command in commands:
            try:
                command()
            except Refuse as refusal:
                sent.refused_since, sent.last_refusal = sent.refused_since or time.time(), str(refusal)
            else:
                sent.mendings, sent.refused_since = sent.mendings + 1, None
                return

    def resubmit(self, sent, name, job_ids=None, **options):
        sent.resubmits[name].add(now := time.time())
        try:
            self.client.resubmit(name, job_ids, **options)
        except Refuse:
            sent.resubmits[name].remove(now)
            raise
        self.counts["resubmits"] += 1

    def _audit(self, sent, records):
        """Fetch into the task's one folder, and count. Return False if the task has changed meanwhile."""
        revisions = tuple(record.revision for record in records)
        if revisions == sent.audited:
            return True
        folder = self._service.folder / "outputs" / sent.label
        for name in self._rng.sample(sent.names, len(sent.names)):
            self.client.fetch(name, folder)
        outputs = self.client.outputs(sent.names[0])
        if revisions != tuple(self._service.store.require(name).revision for name in sent.names):
            return False
        stored = [self.at_storage(output) for output in outputs.outputs if output.location != IN_THE_STORE]
        files = [OutputFile.read(path) for path in (*folder.rglob("*"), *stored) if path.is_file()]
        completed, had_jobs = records[0].status is Status.COMPLETED, any(r.rounds for r in records)
        audit_data(sent, files, outputs, self._findings, completed=completed, had_jobs=had_jobs)
        sent.audited, sent.is_whole, sent.fetched = revisions, outputs.complete, {file.run for file in files}
        self.counts[f"audits of {'whole' if outputs.complete else 'incomplete'} data"] += 1
        return True

    def audit_again(self):
        """At the end, since a later task or fault may have changed what an earlier one had."""
        for sent in self.sent:
            if sent.outcome in ("whole", "incomplete"):
                sent.audited, was_whole = (), sent.is_whole
                while not self._audit(sent, [self._service.store.require(name) for name in sent.names]):
                    pass
                if was_whole and not sent.is_whole:
                    self._findings.lost.append((sent.names[0], "its data was whole, and no longer is"))

    def at_storage(self, output):
        return self._storage / output.location[output.location.index("/store/") + 1 :]
