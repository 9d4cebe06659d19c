"""Choosing schedds, failing over, waiting for room, and DAGs that somebody else submitted."""

import json
import os
import signal
import time

import pytest

from tests.support.pool import ONE, TWO
from tests.support.waiting import eventually
from worker.model.request import Submitter

IDLE = {"TestStayIdle": True}
BOTH = f"{ONE},{TWO}"


def submitted(service, name):
    return service.until(name, lambda record: record.status == "SUBMITTED" or record.ended)


def foreign_dag(pool, schedd, name, more=""):
    return pool.submit(
        schedd,
        f"universe = scheduler\nexecutable = /bin/sleep\narguments = 600\ntransfer_executable = false\n"
        f'MY.Iwd = "/tmp"\nMY.Requirements = true\n'
        f'MY.CRAB_ReqName = "{name}"\nMY.CRAB_DAGType = "BASE"\n{more}\n',
    )


@pytest.mark.long
def test_a_task_moves_on_when_a_schedd_has_used_up_its_tries_and_that_schedd_rests(deploy, pool):
    settings = {"weights": {ONE: 1e9, TWO: 1e-9}, "rest_s": 600, "rest_after": 5}
    service = deploy({"schedds": settings, "contact": "help@example.org"})
    moved = service.submit(service.task(Ads=IDLE | {"TestRefusedAt": ONE}))
    record = submitted(service, moved)
    assert [dag["schedd"] for dag in pool.dags(moved)] == [TWO]
    assert len(record.schedd_errors[ONE]) == 5

    assert service.services.stats.get(ONE).rest_until is None
    submitted(service, service.submit(service.task(Ads=IDLE | {"TestRefusedAt": ONE})))

    spared = service.submit(service.task(Ads=IDLE))
    assert submitted(service, spared).schedd == TWO
    assert f"{ONE} is resting after 10 failures" in service.store.log(spared)
    stats = {row["name"]: row for row in json.loads(service.cli("schedds", "--json").stdout)}
    assert (stats[ONE]["failures"], stats[ONE]["successes"], stats[ONE]["recent"]) == (10, 0, "-" * 10)
    assert "takes no more today" in stats[ONE]["last_error"]
    assert (stats[TWO]["successes"], stats[TWO]["last_cluster"]) == (3, pool.dags(spared)[0]["ClusterId"])
    assert "resting" in service.cli("schedds").stdout

    service.services.redis.hset(f"tw:stats:{ONE}", "rest_until", time.time())
    probe = service.submit(service.task(Ads=IDLE))
    assert submitted(service, probe).schedd == ONE
    assert "probes it" in service.store.log(probe)
    assert service.services.stats.get(ONE).rest_until is None

    refused = service.submit(service.task(Ads={"TestRefusedAt": BOTH}))
    status = service.wait(refused)
    assert status["status"] == "SUBMITFAILED"
    for part in (
        "10 tries on 2 schedd(s)",
        "help@example.org",
        f"{ONE}: ",
        f"{TWO}: ",
        "takes no more today",
    ):
        assert part in status["failure"]
    assert pool.queue(f'CRAB_ReqName =?= "{refused}"') == []
    shown = service.cli("status", refused).stdout
    assert f"taskworker resubmit {refused}" in shown and "Failures:" not in shown
    assert "starts again" in service.cli("resubmit", refused, "--wait", check=1).stdout
    assert service.store.log(refused).count("could not be submitted") == 2


def test_users_choices_and_draining_are_honoured(deploy, pool):
    service = deploy()
    choice = {"scheddName": TWO, "collector": "127.0.0.1"}
    pinned = [service.submit(service.task(Ads=IDLE, Debug=choice)) for _ in range(4)]
    assert {submitted(service, name).schedd for name in pinned} == {TWO}

    service.cli("schedds", "drain", TWO)
    free = [service.submit(service.task(Ads=IDLE)) for _ in range(4)]
    waiting = service.submit(service.task(Ads=IDLE, Debug=choice))
    assert {submitted(service, name).schedd for name in free} == {ONE}
    service.until(waiting, lambda record: f"{TWO} is drained" in record.note)
    service.cli("schedds", "resume", TWO)
    assert submitted(service, waiting).schedd == TWO

    unknown = service.wait(service.submit(service.task(Debug={"scheddName": "crab3@three.test"})))
    assert unknown["status"] == "SUBMITREFUSED" and ONE in unknown["failure"]
    assert (
        "not among those allowed"
        in service.cli("submit", service.task(Debug={"collector": "other.test"}), check=2).stderr
    )
    assert service.services.stats.get(ONE).failures == service.services.stats.get(TWO).failures == 0


def test_when_there_is_no_room_users_alternate_and_nobody_fails(deploy, pool):
    service = deploy({"schedds": {"max_dags": 2}})
    task = service.task(Ads=IDLE)
    many = [service.submit(task, user=Submitter(name="busy")) for _ in range(20)]
    eventually(lambda: service.store.sizes(["tw:waiting"]) == [16])
    late = service.submit(task, user=Submitter(name="late"))
    assert "Waiting for room at a schedd" in service.until(late, lambda record: record.note).note
    seated = eventually(lambda: len(names := service.store.names(status="SUBMITTED")) == 4 and names)
    assert sum(len(pool.live(name)) for name in many) == 4

    for name in seated[:2]:
        service.services.commands.kill(name)
    submitted(service, late)
    eventually(lambda: len(service.store.names(status="SUBMITTED")) == 4)
    assert len(service.store.names(user="busy", status="QUEUED")) == 15
    assert sum(len(pool.live(name)) for name in (*many, late)) == 4
    listed = json.loads(service.cli("list", "--user", "busy", "--state", "killed", "--json").stdout)
    assert {row["name"] for row in listed} == set(seated[:2])


def test_a_dag_that_the_record_does_not_know_is_never_doubled(deploy, pool):
    service = deploy({"schedds": {"weights": {ONE: 1, TWO: 0}}})
    running, held, over = (f"261225_000000:testuser_crab_{int(time.time())}{kind}" for kind in "rho")
    cluster = foreign_dag(pool, TWO, running)
    foreign_dag(pool, ONE, held, "hold = true")
    foreign_dag(pool, ONE, over, "leave_in_queue = true")
    pool.act(ONE, "Remove", f'CRAB_ReqName =?= "{over}"')
    for name in (running, over):
        service.submit(service.task(), name=name)

    round_ = submitted(service, running).rounds[0]
    assert (round_.schedd, round_.cluster) == (TWO, cluster)
    stopped = service.wait(over)
    assert stopped["status"] == "SUBMITFAILED" and "it is removed" in stopped["failure"]
    # Only now: a try that has to wait for another task's call to the schedd does retire its token.
    service.submit(service.task(), name=held)
    waits = service.until(held, lambda record: "It is held" in record.note)
    assert service.until(held, lambda record: record.lease > waits.lease + 1).retired_tokens == ()
    pool.act(ONE, "Release", f'CRAB_ReqName =?= "{held}"')
    assert submitted(service, held).rounds[0].adopted
    assert [len(pool.dags(name)) for name in (running, held, over)] == [1, 1, 1]

    service.cli("kill", running, "--wait")
    assert pool.live(running) == []


def test_a_silent_schedd_costs_one_deadline_and_a_kill_waits_for_it(deploy, pool):
    service = deploy({"schedds": {"call_deadline_s": 4, "weights": {ONE: 1e9, TWO: 1e-9}}})
    doomed = service.submit(service.task("sleep 600"))
    eventually(lambda: service.job_states(doomed) == {"1": "running"})

    with pool.frozen(ONE):
        others = [service.submit(service.task(Ads=IDLE)) for _ in range(6)]
        assert {submitted(service, name).schedd for name in others} == {TWO}
        errors = [error for name in others for error in service.store.get(name).schedd_errors.get(ONE, ())]
        assert sum("no answer within 4 s" in error for error in errors) <= 1
        assert all(ONE in error for error in errors)

        service.cli("kill", doomed)
        service.until(doomed, lambda record: f"{ONE} does not answer" in record.note)
        assert "SUBMITTED (kill pending)" in service.cli("status", doomed).stdout
    assert service.wait(doomed)["status"] == "KILLED"
    assert pool.live(doomed) == []


@pytest.mark.long
def test_an_unresolved_commit_waits_for_its_schedd_until_an_operator_abandons_it(deploy, pool):
    service = deploy(
        {"schedds": {"call_deadline_s": 4, "weights": {ONE: 1e9, TWO: 1e-9}}, "engine": {"processes": 3}},
        worker=False,
    )
    service.start_worker("tests.support.faulty_worker")
    running = service.submit(service.task('grep -q "^CRAB_Attempt = 1" $_CONDOR_JOB_AD || sleep 600'))
    eventually(lambda: service.job_states(running) == {"1": "running"})
    assert "answers" in service.cli("abandon", ONE, "--yes", check=2).stderr
    unresolved = service.submit(service.task(General={"requestName": "stall-before-spool"}))
    mark = service.settings.home_path / "faults" / unresolved
    stalled = int(eventually(lambda: mark.exists() and mark.read_text()))

    with pool.frozen(ONE):
        os.kill(stalled, signal.SIGCONT)
        service.until(unresolved, lambda record: "Nothing is submitted elsewhere" in record.note)
        assert pool.dags(unresolved, [TWO]) == []
        assert "can run twice" in service.cli("abandon", ONE, check=2).stderr
        service.cli("abandon", ONE, "--yes")
        for name in (running, unresolved):
            status = service.wait(name)
            assert (status["status"], status["schedd"]) == ("COMPLETED", TWO)
    for name in (running, unresolved):
        service.until(name, lambda record: record.rounds[0].swept)
        assert pool.live(name) == []


def test_tasks_are_submitted_while_the_collector_is_down(deploy, pool):
    service = deploy({"schedds": {"call_deadline_s": 4}})
    submitted(service, service.submit(service.task(Ads=IDLE)))
    with pool.frozen(pool.processes("condor_master")[0]):  # so that it cannot restart the collector
        pool.processes("condor_collector")[0].kill()
        eventually(lambda: "working from the last one" in service.worker_log())
        name = service.submit(service.task(Ads=IDLE))
        assert submitted(service, name).status == "SUBMITTED"
    eventually(pool.is_complete)
    assert len(pool.live(name)) == 1
