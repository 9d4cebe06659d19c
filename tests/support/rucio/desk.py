"""Tasks' first steps through the real engine, Redis and Rucio, one at a time and with no worker."""

import itertools
import time
from email.utils import parsedate_to_datetime

import msgspec

from actions.recurring.listeners import TellListeners
from plugins.data.tape.claims import Claims
from tests.support.cms_services import Block, File, register
from tests.support.rucio.grid import READERS, lay_out
from worker.api import DataRequest, Payload, Settings, SiteRequest, Submitter, TaskRequest, replace
from worker.engine import steps
from worker.engine.runner import run_step
from worker.model.base import DAY
from worker.services import Services
from worker.settings.loading import merge

AOD, TB = "/Muon/Run2024A-v1/AOD", 10**12


def days_left(rule):
    return round((parsedate_to_datetime(rule["expires_at"]).timestamp() - time.time()) / DAY)


class Desk:
    def __init__(self, cms, rucio, redis_url, home):
        self.cms, self.rucio = cms, rucio
        self._numbers = itertools.count()
        self._place = {"redis_url": redis_url, "home": str(home), "hooks": {"retry_s": 0.001}}
        lay_out(rucio.root)
        cms.readers = READERS
        self.configure()
        self.tell_listeners()

    def configure(self, recall=None, tables=None, **data):
        """By default, AOD is recalled."""
        data["recall"] = {"tiers": ["AOD"]} if recall is None else recall
        self.settings = merge(self.cms.settings(self.rucio), {"data": data, **(tables or {})})
        self.services = Services(msgspec.convert(self.settings | self._place, Settings), in_worker=True)

    def add(self, *places, dataset=AOD, size=TB):
        """Add a block of two files for each place: a storage node, or several in a tuple."""
        first = len(self.cms.blocks) + 1
        blocks = [
            Block(
                f"{dataset}#{n}",
                [File(f"/{n}a", {n: [1]}), File(f"/{n}b", {n: [2]})],
                dict.fromkeys([place] if isinstance(place, str) else place, "AVAILABLE"),
            )
            for n, place in enumerate(places, first)
        ]
        self.cms.blocks += blocks
        register(blocks, self.rucio, size // 2)

    def enqueue(self, dataset=AOD, user=None, sites=None, **data):
        user = user or self.rucio.user
        request = TaskRequest(
            name=f"260101_000000:{user}_crab_{next(self._numbers)}",
            user=Submitter(name=user),
            payload=Payload(job_type="Analysis", script="job.sh"),
            sites=SiteRequest(**sites or {}),
            data=DataRequest(**{"dataset": dataset, "splitting": "FileBased", "units_per_job": 1, **data}),
        )
        return self.services.commands.submit(request).name

    def submit(self, *arguments, **data):
        return self.step(self.enqueue(*arguments, **data))

    def step(self, task):
        """Run the step that the task waits to repeat, or its next. Return the record."""
        name, services = getattr(task, "name", task), self.services
        step = services.store.update(name, lambda record: steps.wake(record, services.settings)).step
        run_step(services, step.actions[0], name, step.turn)
        return services.store.get(name)

    def kill(self, task):
        """There is no pool, so the killer's own step is left out."""
        self.services.commands.kill(task.name)
        return self.services.store.update(task.name, lambda record: steps.end(record, record.kill))

    def tell_listeners(self):
        TellListeners().run(self.services, "tape_recall")

    @property
    def claims(self):
        return Claims(self.services, self.rucio.user)

    def age(self, task, days):
        claim = self.claims.get(task.name)
        self.claims.save(replace(claim, since=claim.since - days * DAY))

    def recalls(self):
        return self.rucio.rules(activity="Analysis TapeRecall")

    def pins(self):
        return self.rucio.rules(activity="Analysis Input")

    def change(self, rule, **options):
        self.rucio.call("PUT", f"rules/{rule['id']}", {"options": options})

    def content(self, rule):
        path = f"dids/{rule['scope']}/{rule['name'].replace('/', '%2F')}/dids"
        return sorted(child["name"].partition("#")[2] for child in self.rucio.call("GET", path))
