"""Facts that earlier releases stored only as a sentence are read as codes."""

import json

import pytest

from actions.recurring.proxies import _set_warning
from worker.contracts.storage import Write
from worker.engine import steps
from worker.engine.reruns import rerun_for
from worker.model.base import load
from worker.model.history import JobHistory
from worker.model.jobs import Node
from worker.model.record import Record, Round
from worker.model.request import Submitter, TaskRequest
from worker.model.waiting import Waiting, waiting_for
from worker.services import Services
from worker.settings import Settings

PARKED = {"command": "RESUBMIT", "turn": 1, "parked": True}


def stored(kind, version, **body):
    return load(json.dumps({"format": version, "body": body}).encode(), kind)


def record(version, **fields):
    return stored(Record, version, name="t", user="u", created=5, expires=9, **fields)


@pytest.mark.parametrize("version", [1, 2])
def test_a_task_that_followed_its_jobs_waits_for_nothing_else(version):
    following = record(version, step=PARKED, note="Following the jobs.")
    assert waiting_for(following) == []
    assert waiting_for(record(version, step=PARKED, note="On tape.")) == [(Waiting.ACTION, "On tape.")]
    woken = steps.wake(following, Settings())
    assert waiting_for(steps.retry_in(woken, 5, "Again.", Settings())) == [(Waiting.RETRY, "Again.")]


@pytest.mark.parametrize(
    ("version", "failure", "jobs_failed"),
    [
        (1, "2 of 3 job(s) failed; 2 with: exit code 1: x", True),
        (2, "2 of 3 job(s) failed, 1 of them by being killed; 1 with: x", True),
        (2, "DagmanResubmitter failed 3 time(s). The last error: 1 of 2 job(s) failed.", False),
        (3, "2 of 3 job(s) failed; 2 with: x", False),
    ],
)
def test_a_stored_failure_says_whether_it_sums_up_jobs(version, failure, jobs_failed):
    assert record(version, failure=failure).jobs_failed is jobs_failed


@pytest.mark.parametrize("version", [1, 2])
def test_a_renewal_replaces_or_removes_the_stored_proxy_warning(redis_url, version):
    services = Services(Settings(redis_url=redis_url))
    old = "The proxy of this task could not be renewed, and its jobs may fail from 2026-01-01 10:00 UTC. No."
    request = TaskRequest(name="t", user=Submitter(name="u"))
    services.store.create(Write(record(version, warnings=[old, "Another."]), request=request))
    _set_warning(services, "t", "In any words.")
    assert services.store.require("t").warnings == ("Another.", "In any words.")
    _set_warning(services, "t", "")
    assert services.store.require("t").warnings == ("Another.",)


@pytest.mark.parametrize(("note", "runs_again"), [("A hold of its DAG stopped it.", True), ("Other.", False)])
def test_a_stored_job_that_a_hold_stopped_runs_again(note, runs_again):
    node = stored(Node, 2, asked={}, state="failed", note=note)
    job = JobHistory("1", [(Round(number=0, plan="0" * 64, size=1), node)])
    assert (rerun_for(job, Settings()) is not None) is runs_again
