"""What a stock pool does, or a site makes it do, and the private pool never does."""

import shutil
import time
from functools import partial

import pytest

from tests.stock.pool import SCHEDD
from tests.support.certificates import Authority
from tests.support.waiting import eventually
from worker.api import Expr, RoundState
from worker.model.request import Submitter
from worker.model.waiting import Waiting, waiting_for
from worker.store import keys

EXPIRY = "x509UserProxyExpiration"
HOUR = 3600


@pytest.fixture(scope="module")
def pool_config():
    """The machine holds jobs. Those for memory and time are chosen by label, so that our own rules, which
    would race with the machine's, do not apply."""
    return """
use POLICY : HOLD_IF_DISK_EXCEEDED
TOO_LARGE = (TARGET.Trouble =?= "memory" && TARGET.RequestMemory < 300)
TOO_LONG = (TARGET.Trouble =?= "time" && TARGET.MaxWallTimeMins < 15)
use POLICY : WANT_HOLD_IF(TOO_LARGE, 102, too large)
use POLICY : WANT_HOLD_IF(TOO_LONG, 103, too long)
STARTER_UPDATE_INTERVAL = 5
PERIODIC_EXPR_INTERVAL = 5
DAGMAN_MAX_SUBMIT_ATTEMPTS = 2
"""


def requirement(condition, reason):
    rule = "SUBMIT_REQUIREMENT_P"
    return f'SUBMIT_REQUIREMENT_NAMES = P\n{rule} = {condition}\n{rule}_REASON = "{reason}"'


def test_dagman_restarts_at_once_and_a_cool_down_is_explained(deploy, pool):
    service = deploy()
    name = service.submit(service.task(jobs=3, Debug={"extraJDL": ["+CRAB_JobReleaseTimeout = 900"]}))
    service.until(name, lambda record: record.counts and record.rounds[0].state is RoundState.STARTED)
    eventually(lambda: pool.dags(name)[0].get("DAG_NodesTotal"), "DAGMan to read its DAG")
    service.cli("kill", name, "--jobids", "3")
    service.until(name, lambda record: record.counts.get("killed") == 1, timeout=120)
    assert "JobCoolDownExpiration" not in pool.dags(name)[0]

    if pool.version >= (25, 10):
        pool.edit(SCHEDD, f'CRAB_ReqName == "{name}"', "DisableCoolDown", "false")  # as in a DAG of 9e53611
        service.cli("kill", name, "--jobids", "2")
        service.until(name, lambda record: Waiting.COOL_DOWN in dict(waiting_for(record)))
        assert "localhost keeps its DAG in cool-down" in service.cli("status", name, check=None).stdout
    service.cli("kill", name)
    assert service.wait(name)["status"] == "KILLED"


def test_a_refused_job_shows_the_reason_and_runs_once_the_schedd_takes_it(deploy, pool):
    service = deploy({"jobs": {"retry_delay_s": 30}})
    with pool.configured(requirement('CRAB_Id =!= "2"', "Set +ProjectName")):
        name = service.submit(service.task(jobs=2))
        service.until(name, lambda record: "refused again" in record.note, timeout=240)
        shown = service.cli("status", name, check=None).stdout
    assert "exit code 50669: The schedd refused the job: Set +ProjectName\n" in shown
    assert service.wait(name)["status"] == "COMPLETED"
    assert [(ad["CRAB_Id"], ad["CRAB_Attempt"]) for ad in pool.nodes(name)] == [("1", 0), ("2", 2)]


def test_a_job_that_is_always_refused_fails_with_the_reason(deploy, pool):
    service = deploy({"jobs": {"retries": 1}})
    with pool.configured(requirement("JobUniverse != 5", "Set +ProjectName")):
        name = service.submit(service.task())
        status = service.wait(name)
    assert status["failure"].endswith("The schedd refused the job: Set +ProjectName")
    assert (status["status"], len(pool.dags(name)), pool.nodes(name)) == ("FAILED", 2, [])


def test_a_refused_dag_shows_the_reason_and_can_be_submitted_again(deploy, pool):
    service = deploy()
    with pool.configured(requirement("JobUniverse != 7", "No DAGs today")):
        name = service.submit(service.task())
        status = service.wait(name)
    assert status["status"] == "SUBMITFAILED" and "No DAGs today (5x)" in status["failure"]
    service.cli("resubmit", name)
    assert service.wait(name)["status"] == "COMPLETED"


def test_an_idle_job_gets_the_end_of_a_renewed_proxy_and_then_runs_with_it(deploy, pool, tmp_path):
    authority, file = Authority(tmp_path / "authority"), tmp_path / "proxy"
    owner = authority.client("alice")
    shutil.copy(authority.proxy(owner, hours=3), file)
    credentials = {"plugin": "file", "proxy_file": str(file), "min_hours": 1, "renew_interval_s": 2}
    config = tmp_path / "condor_config"  # Debian 13's schedd cannot receive a delegation
    copying = "" if pool.version > (24,) else "DELEGATE_JOB_GSI_CREDENTIALS = false\n"
    config.write_text(pool.client_config.read_text() + copying)
    access = {"groups": {"alice": ["/cms"]}}
    service = deploy({"credentials": credentials, "access": access, "condor_config": str(config)})
    script = 'echo "certificates: $(grep -c "BEGIN CERTIFICATE" "$X509_USER_PROXY")"'
    task = service.task(script, Debug={"extraJDL": ["requirements = isUndefined(QDate)"]})
    name = service.submit(task, user=Submitter(name="alice"))
    [before] = eventually(lambda: pool.nodes(name), lambda: service.store.log(name))
    authority.proxy(owner, hours=100).replace(file)
    eventually(lambda: pool.nodes(name)[0][EXPIRY] > before[EXPIRY] + 96 * HOUR, service.worker_log)
    [job], [dag] = pool.nodes(name), pool.dags(name)
    assert (job["JobStatus"], job[EXPIRY]) == (1, dag[EXPIRY])

    with pool.configured(copying):
        pool.edit(SCHEDD, f"ClusterId == {job['ClusterId']}", "Requirements", "true")
        assert service.wait(name)["status"] == "COMPLETED"
    delegations = 0 if copying else 2  # to the schedd, and from there to the job
    certificates = file.read_text().count("BEGIN CERTIFICATE") + delegations
    assert f"certificates: {certificates}\n" in service.cli("getlog", name, "--jobids", "1").stdout


def test_a_job_that_its_machine_holds_gets_more_of_what_it_lacked(deploy, pool):
    service = deploy({"jobs": {"hung_below": 0}})
    first_round_waits = 'test "$CRAB_Retry" = 0 && sleep 600; true'
    tasks = {
        "disk": service.task(f"fallocate -l 1200M large; {first_round_waits}"),
        "memory": service.task(first_round_waits, Ads={"Trouble": "memory"}),
        "time": service.task(first_round_waits, Ads={"Trouble": "time"}, JobType={"maxJobRuntimeMin": 10}),
    }
    names = {trouble: service.submit(task) for trouble, task in tasks.items()}
    assert {service.wait(name)["status"] for name in names.values()} == {"COMPLETED"}
    for trouble, subcode, exit_code, attribute, raised in (
        ("disk", 104, 50662, "RequestDisk", 3000 * 1024),
        ("memory", 102, 50660, "RequestMemory", 300),
        ("time", 103, 50664, "MaxWallTimeMins", 15),
    ):
        held, again = pool.nodes(names[trouble])
        assert (held["LastHoldReasonCode"], held["LastHoldReasonSubCode"]) == (21, subcode)
        assert (held["JobExitCode"], again["CRAB_Attempt"], again[attribute]) == (exit_code, 1, raised)


def leave_an_ad_in_the_history(pool):
    pool.run("bob", "condor_submit", "-", input="executable = /bin/true\nhold = true\nqueue\n")
    pool.run("bob", "condor_rm", "bob")


def test_any_users_job_shows_how_far_the_history_reaches(deploy, pool):
    services = deploy(worker=False).services
    assert SCHEDD in services.directory.schedds()
    history = partial(services.condor.history, SCHEDD, Expr("false"), ["ClusterId"])
    leave_an_ad_in_the_history(pool)
    eventually(lambda: pool.history('Owner == "bob"'))
    assert history(time.time() + 1).is_whole and not history(time.time() - 24 * HOUR).is_whole


@pytest.mark.parametrize("config", ["MAX_HISTORY_LOG = 1000", "HISTORY_HELPER_MAX_CONCURRENCY = 0"])
def test_a_dag_that_the_history_has_lost_is_not_submitted_again(deploy, pool, config):
    service = deploy({"schedds": {"look_interval_s": 3600}})  # so that no poll sees the DAG start
    poll_lock = keys.recurring("LookAtSchedds", SCHEDD)
    eventually(lambda: service.services.redis.exists(poll_lock))
    name = service.submit(service.task())
    ours = f'CRAB_ReqName =?= "{name}"'
    eventually(lambda: pool.history(f"{ours} && ExitCode =?= 0"), lambda: service.store.log(name))
    service.kill_worker(service.workers[0])
    assert service.store.require(name).rounds[0].state is RoundState.SPOOLED

    with pool.configured(config):
        pool.act(SCHEDD, "Remove", ours)
        pool.act(SCHEDD, "RemoveX", ours)
        eventually(lambda: not pool.queue(ours))

        def is_forgotten():
            leave_an_ad_in_the_history(pool)
            return not pool.history(ours)

        if config.startswith("MAX_HISTORY_LOG"):
            eventually(is_forgotten)
        service.services.redis.delete(poll_lock)
        service.start_worker(TASKWORKER_SCHEDDS__LOOK_INTERVAL_S="2")
        status = service.wait(name)
    assert status["status"] == "FAILED" and "It is unknown whether this job ran" in status["failure"]
    assert not pool.queue(ours) and not service.store.require(name).retired_tokens
