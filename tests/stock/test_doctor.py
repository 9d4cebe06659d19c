"""`taskworker doctor` on a stock schedd: each point of docs/schedds.md, broken in turn."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from actions.trial import ENDS, PROGRAMS
from tests.stock.pool import SCHEDD
from tests.support.certificates import Authority
from tests.support.service import as_variables, run_cli
from tests.support.waiting import eventually

TRIALS = f"{ENDS} =!= undefined"
COPY_PROXIES = "DELEGATE_JOB_GSI_CREDENTIALS = false"
LONG_HISTORY = "MAX_HISTORY_LOG = 50000000"


@pytest.fixture
def service(deploy):
    return deploy(worker=False)


def with_schedds(service, **schedds):
    return service.env | as_variables({"schedds": json.loads(service.env["TASKWORKER_SCHEDDS"]) | schedds})


@pytest.fixture
def doctor(service, pool):
    """`doctor(**schedds)` gives the findings on the schedd, as {check: (verdict, detail, remedy)}."""

    def examine(token_for=None, settings=None, **schedds):
        env = with_schedds(service, **schedds) | as_variables(settings or {})
        env |= as_variables({"condor_config": str(pool.client_config_for(token_for))} if token_for else {})
        checks = json.loads(run_cli("doctor", "--json", env=env, check=None).stdout)["checks"]
        eventually(lambda: not pool.queue(TRIALS), "the trial jobs to leave", 20)
        return {
            each["check"].split()[0]: (each["verdict"], each["detail"], each["remedy"])
            for each in checks
            if each["check"].endswith(f" {SCHEDD}")
        }

    return examine


def verdicts(findings):
    return " ".join(f"{check}:{verdict}" for check, (verdict, _, _) in findings.items())


@contextmanager
def advertising(pool, config, shows):
    """doctor reads the schedd's ad from the collector, which gets it some seconds after a reconfig."""

    def is_listed():
        return bool(pool.run("root", "condor_status", "-schedd", "-constraint", shows, "-af", "Name").stdout)

    with pool.configured(config):
        eventually(is_listed, shows)
        yield
    eventually(lambda: not is_listed(), f"the end of {shows}")


def requiring(pool, rule, reason):
    lines = ["NAMES = P", f"P = {rule}", f'P_REASON = "{reason}"']
    return pool.configured("\n".join(f"SUBMIT_REQUIREMENT_{line}" for line in lines))


def programs_folder(pool, name, without=(), **scripts):
    """Return settings with which the DAG job finds only the programs that we list."""
    folder = f"/usr/local/{name}"
    kept = [f"/usr/bin/{program}" for program in PROGRAMS if program not in (*without, *scripts)]
    pool.run("root", "mkdir", folder)
    pool.run("root", "ln", "-s", *kept, folder)
    for program, script in scripts.items():
        pool.run("root", "install", "/dev/stdin", f"{folder}/{program}", input=f"#!/bin/bash\n{script}\n")
    return {"environment": {"PATH": folder}}


def test_a_stock_schedd_passes_but_for_its_history_and_no_trial_job_takes_a_slot(doctor, pool):
    findings = doctor()
    assert verdicts(findings) == "schedd:ok scripts:ok nodes:ok history:warning"
    version = ".".join(map(str, pool.version))
    assert findings["schedd"][1] == f"We may submit, as crab@localhost. It runs HTCondor {version}."
    assert "to 50000000 or more" in findings["history"][2]
    ads = pool.history(TRIALS)
    assert sorted((ad["JobUniverse"], ad["NumJobStarts"]) for ad in ads) == [(5, 0), (7, 0), (7, 1)]
    assert {(ad["CRAB_DAGType"], ad.get("CRAB_SubmitToken")) for ad in ads} == {("Trial", None)}
    with pool.configured(LONG_HISTORY):
        assert verdicts(doctor()) == "schedd:ok scripts:ok nodes:ok history:ok"


@pytest.mark.parametrize("name", ["condor", "root", "nosuchuser"])
def test_a_token_that_can_own_no_job_fails(doctor, name):
    findings = doctor(token_for=name)
    assert verdicts(findings) == "schedd:failed"
    assert "It refuses the DAG job" in findings["schedd"][1] and "Unix account" in findings["schedd"][2]


@pytest.mark.parametrize(
    ("rule", "check", "verdict"),
    [
        ("JobUniverse != 7", "schedd", "failed"),
        ("JobUniverse != 5 || RequestMemory < 100", "nodes", "failed"),
        ("JobUniverse != 7 || isString(CRAB_ReqName)", "nodes", "warning"),
    ],
)
def test_a_submit_requirement_is_quoted(doctor, pool, rule, check, verdict):
    with requiring(pool, rule, "Ask Bob first"):
        finding = doctor()[check]
    assert finding[0] == verdict and "Ask Bob first" in finding[1] and "admit" in finding[2]


def test_missing_programs_are_named(doctor, pool):
    verdict, detail, remedy = doctor(**programs_folder(pool, "few", ["tar", "python3"]))["scripts"]
    assert (verdict, detail) == ("failed", "It lacks tar, python3 in /usr/local/few.")
    assert "schedds.environment" in remedy


@pytest.mark.parametrize(
    ("program", "words"),
    [
        ("tar", "ends before DAGMan starts"),
        ("python3", "The POST script fails"),
        ("condor_qedit", "cannot use condor_q and condor_qedit"),
    ],
)
def test_a_program_that_fails_is_quoted(doctor, pool, program, words):
    settings = programs_folder(pool, f"broken-{program}", **{program: "echo out of order >&2; exit 1"})
    verdict, detail, _ = doctor(**settings)["scripts"]
    assert verdict == "failed" and words in detail and "out of order" in detail


def test_the_listed_programs_are_all_that_a_dag_needs(deploy, pool):
    service = deploy({"schedds": programs_folder(pool, "listed"), "jobs": {"retries": 0}})
    name = service.submit(service.task("sleep 5; [ $1 = 1 ]", jobs=2))
    eventually(lambda: pool.nodes(name), "a node")
    pool.dagman_of(pool.dags(name)[0]).kill()  # a restart runs the rest of bootstrap.sh
    while pool.dags(name)[0]["NumJobStarts"] < 2:
        pool.run("root", "bash", "-c", "sleep 2; condor_reschedule")
    service.wait(name)
    assert service.job_states(name) == {"1": "finished", "2": "failed"}
    (dag,) = pool.dags(name)
    assert dag["NumJobStarts"] == 2
    assert "not found" not in pool.run("root", "cat", f"{dag['Iwd']}/dag.err").stdout


def test_a_spool_in_which_nothing_may_run_does_not_pass(doctor, pool):
    spool = pool.folder / "root" / pool.spools
    in_its_namespace = ["nsenter", f"--mount={pool.root.with_name('ns')}/mnt"]  # its machine has no `mount`
    subprocess.run([*in_its_namespace, "mount", "--bind", "-o", "noexec", spool, spool], check=True)
    try:
        verdict, detail, remedy = doctor()["scripts"]
    finally:
        subprocess.run([*in_its_namespace, "umount", "--lazy", spool], check=True)
    if pool.version >= (25, 10):
        assert verdict == "failed" and "cannot execute" in detail and "SPOOL" in remedy
    else:  # it leaves no sign of a failed start in the job's ad
        assert verdict == "skipped" and "SchedLog" in detail


def test_a_schedd_on_which_dagman_cannot_log_in_fails(doctor, pool):
    with pool.configured("SCHEDD.SEC_DEFAULT_AUTHENTICATION_METHODS = IDTOKENS"):
        findings = doctor()
    assert verdicts(findings) == "schedd:ok scripts:failed nodes:failed history:warning"
    assert "by FS" in findings["scripts"][2] and "Failed to authenticate" in findings["nodes"][1]


def test_with_proxies_the_expiry_time_of_a_node_must_be_ours_to_set(doctor, pool, tmp_path):
    settings = {"credentials": {"plugin": "file", "proxy_file": str(tmp_path / "none")}}
    assert doctor(settings=settings)["nodes"][0] == "ok"
    with pool.configured("IMMUTABLE_JOB_ATTRS = x509UserProxyExpiration"):
        verdict, _, remedy = doctor(settings=settings)["nodes"]
    assert verdict == "warning" and "IMMUTABLE_JOB_ATTRS" in remedy
    with requiring(pool, "JobUniverse != 5 || isString(x509UserProxy)", "Jobs need a proxy"):
        assert doctor(settings=settings)["nodes"][0] == "skipped"
        assert doctor()["nodes"][0] == "failed"


def test_the_trial_sends_the_proxy_of_its_user(doctor, pool, tmp_path):
    authority = Authority(tmp_path / "grid")
    proxy = authority.proxy(authority.client("alice"))
    settings = {"credentials": {"plugin": "file", "proxy_file": str(proxy)}}
    if pool.version < (24,):  # it cannot receive a delegation
        verdict, _, remedy = doctor(settings=settings)["schedd"]
        assert verdict == "failed" and "receive a proxy" in remedy
        config = tmp_path / "condor_config"
        config.write_text(f"{pool.client_config.read_text()}{COPY_PROXIES}\n")
        settings["condor_config"] = str(config)
    rule = requiring(pool, "JobUniverse != 5 || isString(x509UserProxy)", "Jobs need a proxy")
    with pool.configured(COPY_PROXIES if pool.version < (24,) else ""), rule:
        assert verdicts(doctor(settings=settings)) == "schedd:ok scripts:ok nodes:ok history:warning"


def test_a_wrong_clock_draws_a_warning(service):
    command = [sys.executable, "-m", "tests.support.shifted_clock", "600", "doctor"]
    report = subprocess.run(command, env=service.env, capture_output=True, text=True).stdout
    assert re.search(rf"WARNING  schedd {SCHEDD}: Its clock is (59|60)\d s behind", report), report


def test_a_schedd_without_a_history_draws_a_warning(doctor, pool):
    with pool.configured("HISTORY ="):
        verdict, _, remedy = doctor()["history"]
    assert verdict == "warning" and "HISTORY" in remedy


@pytest.mark.parametrize(
    ("config", "shows"),
    [
        ("START_SCHEDULER_UNIVERSE = false", "StartSchedulerUniverse =?= false"),
        ("MAX_RUNNING_SCHEDULER_JOBS_PER_OWNER = 0", "MaxRunningSchedulerJobsPerOwner =?= 0"),
    ],
)
def test_a_schedd_that_takes_no_further_dag_raises_no_alarm(doctor, pool, config, shows):
    with advertising(pool, f"{config}\n{LONG_HISTORY}", shows):
        findings = doctor()
    assert verdicts(findings) == "schedd:ok scripts:skipped nodes:skipped history:ok"
    assert config.split()[0] in findings["scripts"][1]


def test_a_schedd_that_starts_only_other_dags_draws_a_warning(doctor, pool):
    config = 'START_SCHEDULER_UNIVERSE = TARGET.Cmd == "/usr/bin/condor_dagman"'
    with advertising(pool, config, "StartSchedulerUniverse =?= undefined"):
        verdict, _, remedy = doctor(call_deadline_s=8)["scripts"]
    assert verdict == "warning" and "START_SCHEDULER_UNIVERSE" in remedy


def test_a_full_queue_is_no_fault_and_those_of_a_drained_schedd_only_warn(doctor, service, pool):
    with pool.configured("MAX_JOBS_SUBMITTED = 0"):
        assert doctor()["schedd"][0] == "skipped"
    doctor()  # a 23.9.6 schedd keeps that error, and gives it to the next submit too
    service.cli("schedds", "drain", SCHEDD)
    verdict, detail, _ = doctor(token_for="root")["schedd"]
    assert verdict == "warning" and detail.startswith("It is drained. It refuses the DAG job")


def test_the_jobs_of_a_killed_doctor_leave_by_themselves(service, pool):
    settings = programs_folder(pool, "slow", condor_submit='/usr/bin/condor_submit "$@"; /usr/bin/sleep 3')
    env = with_schedds(service, call_deadline_s=10, **settings)
    with pool.configured("PERIODIC_EXPR_INTERVAL = 5"):
        command = [sys.executable, "-m", "worker", "doctor"]
        with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, start_new_session=True) as process:
            eventually(lambda: pool.queue(f"{TRIALS} && JobUniverse == 5"), "the trial's node")
            os.killpg(process.pid, signal.SIGKILL)
        eventually(lambda: pool.queue(f"{TRIALS} && CRAB_TidiesSpool"), "the last of the three jobs")
        eventually(lambda: not pool.queue(TRIALS), "the trial jobs to leave")


def test_a_trial_job_that_never_got_its_files_is_removed_by_the_next_doctor(doctor, service, pool, tmp_path):
    service.services.directory.refresh()
    (folder := tmp_path / "empty").mkdir()
    with service.services.condor.submit(SCHEDD, f"executable = /bin/true\nMY.{ENDS} = 1\nqueue\n", folder):
        assert len(pool.queue(TRIALS)) == 1
    assert doctor()["schedd"][0] == "ok" and not pool.queue(TRIALS)


def test_on_an_existing_pool_a_user_meets_a_submit_requirement_with_the_task_defaults(alice, pool):
    command = "taskworker --pool existing doctor"
    with requiring(pool, "isString(ProjectName) || CRAB_TidiesSpool =?= true", "Set +ProjectName"):
        report = alice.sh(command, check=1).stdout
        assert "Set +ProjectName" in report and "[task_defaults]" in report
        report = alice.sh(f"""TASKWORKER_TASK_DEFAULTS__ADS='{{"ProjectName": "z"}}' {command}""").stdout
    assert f"ok       nodes {SCHEDD}" in report and "We may submit, as alice@localhost" in report
    eventually(lambda: not pool.queue(TRIALS), "the trial jobs to leave", 20)
    alice.sh("taskworker --pool existing down")
