"""A TaskWorker behind the stand-in with real Redis but no workers, so a test orders the events."""

import time

from plugins.crabserver.poll import PollCrabserver
from plugins.crabserver.report import ReportToCrabserver
from plugins.crabserver.store import CRABSERVER, cursor_of
from tests.support.crabserver import sample
from worker.contracts.registry import FRONTENDS
from worker.engine import steps
from worker.model.base import replace
from worker.model.jobs import Attempt, JobState, Node, Resources
from worker.model.record import Round, RoundState
from worker.model.states import Status
from worker.reading import convert
from worker.services import Services
from worker.settings import Settings
from worker.settings.loading import merge
from worker.store.tasks import Write

SCHEDD = "crab3@schedd01.example.org"


def record_named(name: str, **changes) -> dict:
    plain = {"tm_taskname": f"261214_091502:testuser1_crab_{name}", "tm_publication": "F"}
    plain["tm_publish_name"] = f"{name}-{'0' * 32}"  # No two tasks may share a folder.
    return sample("private_mc_eventbased", **plain | changes)


class Desk:
    def __init__(self, settings: dict):
        pauses = {"crabserver": {"report_retry_s": 0.001, "recovery_interval_s": 0.001}}
        self.services = Services(convert(merge(settings, pauses), Settings), in_worker=True)
        self.store = self.services.store
        self.front_end = self.services.plugin(FRONTENDS, CRABSERVER)

    def poll(self) -> None:
        time.sleep(0.005)  # past the pauses above
        PollCrabserver().run(self.services, "")

    def report(self) -> None:
        time.sleep(0.005)
        ReportToCrabserver().run(self.services, "")

    def poll_and_report(self) -> None:
        self.poll()
        self.report()

    def cursor(self, name: str):
        return cursor_of(self.store.get(name))

    def spool(
        self, name: str, states=(JobState.RUNNING, JobState.FAILED, JobState.FAILED), schedd=SCHEDD
    ) -> None:
        """Leave the record as the chain does once its DAG runs."""
        failed = (Attempt(retry=0, exit_code=9, message="It broke."),)
        nodes = {
            str(number): Node(asked=Resources(), state=state, attempts=failed * (state is JobState.FAILED))
            for number, state in enumerate(states, 1)
        }
        round_ = Round(
            number=0,
            plan="0" * 64,
            size=len(nodes),
            state=RoundState.STARTED,
            schedd=schedd,
            cluster=41,
            token="t",
        )
        self.store.update(name, lambda record: replace(record, status=Status.QUEUED))
        self.store.update(
            name, lambda record: Write(replace(record, status=Status.SUBMITTED, rounds=(round_,)), {0: nodes})
        )

    def end(self, name: str, status: Status, failure: str | None = None, **cause: bool) -> None:
        self.store.update(name, lambda record: steps.end(record, status).with_failure(failure, **cause))

    def warn(self, name: str, *warnings: str) -> None:
        self.store.update(name, lambda record: record.with_warnings(warnings))
