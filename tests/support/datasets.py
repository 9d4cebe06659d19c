"""A task without servers: the real discovery and splitter, with a record in memory and pretended job ends."""

import json

import msgspec
import structlog

from actions.inputs import DataDiscovery
from actions.splitter import Splitter
from worker.contracts.actions import Context, Done, round_for
from worker.contracts.registry import SPLITTERS
from worker.model.base import replace
from worker.model.dataset import DATASET, Dataset
from worker.model.jobs import Attempt, JobState, Plan
from worker.model.ledger import Ledger, lumi_report
from worker.model.record import Record
from worker.model.request import DataRequest, Payload, SiteRequest, Submitter, TaskRequest
from worker.services import Services
from worker.settings import Settings
from worker.store.ledger import evidence_of

NAME = "260101_000000:alice_crab_split"


def offline_services(home, **settings):
    return Services(msgspec.convert({"home": str(home), **settings}, Settings), offline=True)


def entry(lfn, lumis, events=100, **more):
    """One file of a local catalogue. `lumis` maps runs to lumis, or is the lumis of run 1."""
    runs = lumis if isinstance(lumis, dict) else {1: lumis}
    return {"lfn": lfn, "events": events, "lumis": {str(run): list(runs[run]) for run in runs}, **more}


def expanded(lumis):
    """Ranges as a list of (run, lumi), keeping any repeats."""
    return [(int(run), n) for run in lumis for first, last in lumis[run] for n in range(first, last + 1)]


class OfflineTask:
    """`files` is a catalogue, as a list or as bytes. Other keywords are fields of DataRequest."""

    def __init__(self, services, files=None, *, job_type="Analysis", sites=None, jobs=(), **data):
        artifacts = services.artifacts.of(NAME)
        if files is not None:
            data["catalog"] = artifacts.put(files if isinstance(files, bytes) else json.dumps(files).encode())
        request = TaskRequest(
            name=NAME,
            user=Submitter(name="alice"),
            payload=Payload(job_type=job_type),
            sites=SiteRequest(**sites or {}),
            data=DataRequest(**data),
            jobs=jobs,
        )
        self.record = Record(name=NAME, user="alice", created=0, expires=0)
        self._nodes = {}
        self.context = Context(request, self, artifacts, services, structlog.get_logger())
        for action in (DataDiscovery(), Splitter()):
            if action.applies(request, services.settings):
                self._apply(action.run(self.context))

    def nodes(self, numbers):
        return {number: self._nodes[number] for number in numbers}

    @property
    def plan(self):
        """That of the latest round."""
        return self.context.artifacts.load(self.record.rounds[-1].plan, Plan)

    @property
    def jobs(self):
        return self.plan.jobs

    @property
    def dataset(self):
        return self.context.artifacts.load(self.record.artifacts[DATASET], Dataset)

    @property
    def warnings(self):
        return "\n".join(self.record.warnings)

    def end(self, job_id, state=JobState.FINISHED, memory_mb=None, **said):
        nodes = next(nodes for nodes in self._nodes.values() if job_id in nodes)
        put = self.context.artifacts.put
        report = {key: said.pop(key) for key in ("skipped", "inputs", "outputs", "returned") if key in said}
        stored = {
            "result": put(b""),
            "report": put(json.dumps({"lumis": said.get("lumis"), **report}).encode()),
        }
        attempt = Attempt(retry=0, exit_code=int(state is not JobState.FINISHED), **stored | said)
        asked = replace(nodes[job_id].asked, memory_mb=memory_mb or nodes[job_id].asked.memory_mb)
        nodes[job_id] = replace(nodes[job_id], state=state, attempts=(attempt,), asked=asked)

    def next_stage(self):
        context = self.context
        algorithm = context.services.plugin(SPLITTERS, context.request.data.splitting)
        stage = algorithm.next_stage(context, context.histories())
        if stage:
            self._apply(Done("", new_round=round_for(context, stage.plan, stage.reason)))
            self.record = replace(self.record, excused=self.record.excused + stage.excused)
        return stage

    def report(self):
        return lumi_report(self.ledger())

    def ledger(self):
        context = self.context
        return Ledger([evidence_of(self.record, context.request, context.histories(), context.artifacts)])

    def _apply(self, done):
        self.record = done.applied_to(self.record)
        if done.new_round:
            self._nodes[done.new_round[0].number] = done.new_round[1]
