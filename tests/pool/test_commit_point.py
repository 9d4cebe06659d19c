"""Whatever happens to the worker during submit, commit and spool, exactly one DAG runs."""

import os
import signal

import pytest

from tests.support.faults import FAULTY, struck, submit_with
from tests.support.gate import Gate
from tests.support.waiting import eventually
from worker.model.states import Status

SHORT_LEASE = {"lease_s": 3, "grace_s": 3}


def faulty_service(deploy, **engine):
    service = deploy(
        {"engine": SHORT_LEASE | engine, "schedds": {"start_timeout_s": 4, "rest_after": 99}}, worker=False
    )
    service.start_worker(FAULTY)
    return service


def assert_ran_once(pool, name):
    eventually(lambda: not pool.live(name), "strays to be swept")
    assert len([dag for dag in pool.dags(name) if dag["NumJobStarts"]]) == 1, name
    eventually(lambda: pool.nodes(name), "the job to reach the history")
    assert [(node["ExitCode"], node["NumJobStarts"]) for node in pool.nodes(name)] == [(0, 1)], name


def test_a_crash_or_a_lost_reply_at_any_point_gives_one_dag(deploy, pool, tmp_path):
    service = faulty_service(deploy, processes=3)
    (tmp_path / "large").write_bytes(os.urandom(40 << 20))
    faults = [
        *("crash-after-Splitter", "crash-before-submit", "crash-after-submit", "crash-before-spool"),
        *("crash-after-spool", "crash-after-DagmanSubmitter", "lost-after-submit", "lost-after-spool"),
        *("abort-before-submit", "abort-before-spool", "skip-instead-of-spool"),
    ]
    names = [submit_with(service, fault) for fault in faults]
    names.append(submit_with(service, "crash-during-spool", inputFiles=[str(tmp_path / "large")]))
    for name in names:
        assert service.wait(name)["status"] == "COMPLETED", name
        assert len(struck(service, name)) == 1, name
        assert_ran_once(pool, name)
    strays = {name.rpartition("_")[2]: len(pool.dags(name)) - 1 for name in names}
    assert strays["crash-before-submit"] == strays["crash-after-DagmanSubmitter"] == 0
    assert (
        strays["crash-after-submit"] == strays["crash-before-spool"] == strays["skip-instead-of-spool"] == 1
    )


def test_a_stalled_worker_that_wakes_after_its_lease_has_passed_on_starts_nothing(deploy, pool):
    service, gate = faulty_service(deploy, processes=6), Gate(pool)
    points = ("before-submit", "after-submit", "before-spool", "after-spool")
    names = [submit_with(service, f"stall-{point}", gate.wait) for point in points]
    for name in names:
        service.until(name, lambda record: record.status is Status.SUBMITTED)
    for name in names:
        os.kill(struck(service, name)[0], signal.SIGCONT)
    gate.open(len(names))
    for name in names:
        assert service.wait(name)["status"] == "COMPLETED"
        assert_ran_once(pool, name)


def test_a_kill_at_any_point_of_a_submission_is_final(deploy, pool):
    service = faulty_service(deploy, processes=7, lease_s=600)
    points = ("after-Splitter", "before-submit", "after-submit", "before-spool", "after-spool")
    names = [submit_with(service, f"stall-{point}", "sleep 600") for point in points]
    for name in names:
        eventually(lambda name=name: struck(service, name), name)
        service.services.commands.kill(name)
    for name in names:
        assert service.wait(name)["status"] == "KILLED"
    confirmed = {name: len(pool.nodes(name)) for name in names}
    for name in names:
        os.kill(struck(service, name)[0], signal.SIGCONT)
    assert (
        service.wait(service.submit(service.task()))["status"] == "COMPLETED"
    )  # they have long woken by now
    for name in names:
        eventually(lambda name=name: not pool.live(name), name)
        assert len(pool.nodes(name)) == confirmed[name]
        assert service.status(name)["status"] == "KILLED"


@pytest.mark.long
def test_a_task_that_keeps_killing_its_worker_fails_and_holds_up_no_other(deploy, pool):
    service = faulty_service(deploy, max_crashes=3, step_time_limit_s=15)
    poison = submit_with(service, "alwayscrash-after-submit")
    committed = submit_with(service, "alwayscrash-before-spool")
    aborting = submit_with(service, "alwaysabort-before-submit")
    hanging = submit_with(service, "hang-before-submit")
    healthy = service.submit(service.task())

    assert service.wait(healthy)["status"] == "COMPLETED"
    assert service.wait(hanging)["status"] == "COMPLETED"
    for name, ending in ((poison, "SUBMITFAILED"), (committed, "FAILED")):
        status = service.wait(name)
        assert status["status"] == ending
        assert "DagmanSubmitter was started 3 times" in status["failure"]
    assert len(struck(service, poison)) == 3
    assert "the HTCondor bindings died" in service.wait(aborting)["failure"]
    for name in (poison, committed, aborting):
        eventually(lambda name=name: not pool.live(name), "strays to be swept")
        assert pool.nodes(name) == []
