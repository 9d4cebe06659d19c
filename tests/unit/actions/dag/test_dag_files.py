"""The DAG file, the nodes' submit description and the script that DAGMan runs around each job.

data/refusals has parts of DAGMan's log, as HTCondor 23.9.6 and 25.14.1 wrote them.
"""

import os
import re
import subprocess
import tarfile
import time
from types import SimpleNamespace

import classad2
import htcondor2
import pytest

from actions.dag.task_json import task_description
from actions.following.attempts import verdicts_in
from actions.runtime import postjob
from actions.runtime.judge import Events, Policy, judge
from tests.support.old_python import old_python_folder
from tests.support.service import ROOT, write_task
from tests.support.wrapper import context_for, request_for
from worker.planning import dry_run, read_task, scratch_artifacts
from worker.reading import convert
from worker.settings import Settings


@pytest.fixture
def bundle(tmp_path):
    """Unpack a task's DAG, as its schedd does."""

    def unpack(settings=None, **task):
        settings = convert(settings or {}, Settings)
        with scratch_artifacts() as (artifacts, _):
            request = read_task(write_task(tmp_path / "task", **task), settings, artifacts)
            packed = dry_run(request, settings, artifacts).round.bundle
            with artifacts.open(packed) as file, tarfile.open(fileobj=file) as tar:
                tar.extractall(tmp_path / "spool")
        for folder in ("jobs", "killed", "bin"):
            (tmp_path / "spool" / folder).mkdir()
        for tool in ("condor_q", "condor_qedit"):  # or the real ones would ask this machine's own schedd
            (tmp_path / "spool/bin" / tool).write_text(f'#!/bin/sh\necho {tool} "$@" >>asked\necho 3 1\n')
            (tmp_path / "spool/bin" / tool).chmod(0o755)
        return tmp_path / "spool"

    return unpack


def script(spool, *arguments):
    """Run it as DAGMan does, with the oldest Python that a schedd may have, and in the C locale."""
    environment = {"PATH": f"{spool}/bin:{old_python_folder()}:{os.defpath}", "CONDOR_ID": "6.0"}
    run = subprocess.run(["./post.sh", *arguments], cwd=spool, env=environment, capture_output=True)
    assert run.stderr == b""
    return run.returncode


def journal(spool):
    return list(verdicts_in((spool / "journal.0.jsonl").read_bytes()))


def age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


def test_a_hold_by_a_machine_counts_at_once_as_the_limit_that_it_names(bundle):
    policy = dict(line.partition(" = ")[::2] for line in (bundle() / "Job.submit").read_text().splitlines())
    now = int(time.time())
    job = classad2.ClassAd({"JobStatus": 5, "EnteredCurrentStatus": now, "JobCurrentStartDate": now - 90})
    job.update({"RequestMemory": 9, "MemoryUsage": 12, "DiskUsage": 500_000, "DiskProvisioned": 1 << 20})
    job["Remove"] = classad2.ExprTree(policy["periodic_remove"])
    job["Reason"] = classad2.ExprTree(policy["MY.PeriodicRemoveReason"])

    def after_hold(code, subcode):
        job.update({"HoldReasonCode": code, "HoldReasonSubCode": subcode})
        if not job.eval("Remove"):
            return None
        events = Events("7.0", postjob.REMOVED)
        events.removal = job.eval("Reason")
        word, attempt = judge(events, None, Policy(may_retry=True))
        return word, attempt["exit_code"], attempt["wall_s"], attempt.get("disk_mb")

    for code in (21, 34):
        assert after_hold(code, 102) == ("failed", 50660, 0, None)
        assert after_hold(code, 103) == ("failed", 50664, 90, None)
        assert after_hold(code, 104) == ("failed", 50662, 0, 1024)
    assert after_hold(34, 0) == ("failed", 50660, 0, None)
    assert [after_hold(*codes) for codes in ((21, 0), (21, 101), (34, 101), (13, 104))] == [None] * 4


@pytest.mark.parametrize(
    ("disk_mb", "lines", "requests"),
    [
        (None, [], []),
        (None, ["request_disk = 5 GB"], ["request_disk = 5 GB"]),
        (3000, ["request_disk = 5 GB", "+RequestDisk = 7"], ["request_disk = 3072000"]),
    ],
)
def test_disk_is_left_to_the_pool_unless_the_task_asks(bundle, disk_mb, lines, requests):
    spool = bundle(JobType={"maxDiskMB": disk_mb} if disk_mb else {}, Debug={"extraJDL": lines})
    assert re.findall(r"(?im)^\S*request_?disk = .*", (spool / "Job.submit").read_text()) == requests


def test_a_job_that_is_released_late_is_deferred_once(bundle):
    spool = bundle(jobs=221, Debug={"extraJDL": ["+CRAB_JobReleaseTimeout = 300"]})
    lines = re.findall(
        r"SCRIPT DEFER 4 (\d+) PRE Job(\d+) post.py pre (\d+)", (spool / "RunJobs.dag").read_text()
    )
    assert lines == [(str(300 * n + 1), str(n), str(300 * n)) for n in range(1, 222)]
    (spool / "bundle.tar.gz").touch()
    age(spool / "bundle.tar.gz", 601)
    assert [script(spool, "pre", seconds) for seconds in ("600", "900")] == [postjob.DONE, postjob.NOT_YET]


def test_a_retry_waits_its_time_and_its_attempt_is_written_down_once(bundle):
    spool = bundle()
    assert "SCRIPT DEFER 4 901 POST" in (spool / "RunJobs.dag").read_text()
    started = "Job executing\n\tSlotName: slot1_2@glidein_4_5@wn-3.example.org"
    (spool / "jobs/job.1.0.log").write_text(f"001 (007.000.000) 12/30 03:35:26 {started}\n...\n")
    post = ("post", "Job1", "0", "2", "1", "7.0")
    assert [script(spool, *post), script(spool, *post)] == [postjob.NOT_YET] * 2
    age(spool / "jobs/retry.1.1.submit", 901)
    assert script(spool, *post) == postjob.RETRY
    assert len(journal(spool)) == 1
    assert (
        spool / "jobs/retry.1.1.submit"
    ).read_text() == 'MY.CRAB_FailedMachines = "wn-3.example.org"\nMY.CRAB_FailedSites = ""\n'
    assert script(spool, "post", "Job1", "2", "2", "1", "9.0") == postjob.FAILED


def test_a_job_finds_in_its_ad_where_its_outputs_go(bundle):
    where = {"stageout": {"endpoints": {"T2_XX_Store": "davs://store.test/cms"}}}
    spool = bundle(
        where, jobs=1001, JobType={"outputFiles": ["out.root"]}, Site={"storageSite": "T2_XX_Store"}
    )
    macros = re.search(r"VARS Job1001 PREPEND (.*)", (spool / "RunJobs.dag").read_text())[1].replace('"', "")
    submit = htcondor2.Submit("\n".join([*macros.split(), "retry=0", (spool / "Job.submit").read_text()]))
    folder = r"davs://store.test/cms/store/user/\S+/0001"
    destination = submit.expand("MY.CRAB_Destination")
    assert re.fullmatch(rf'"{folder}/log/cmsRun_1001.log.tar.gz, {folder}/out_1001.root"', destination)


@pytest.mark.parametrize("name", ["$ENV(HOME).txt", 'a"b'])
def test_an_odd_output_name_stays_out_of_the_submit_description(bundle, name):
    assert "CRAB_localOutputFiles" not in (bundle(JobType={"outputFiles": [name]}) / "Job.submit").read_text()


@pytest.mark.parametrize(
    ("release", "named"), [("CMSSW_14_0_7", False), ("CMSSW_15_0_1", True), (None, True)]
)
def test_old_releases_are_not_shown_the_token(release, named):
    context = context_for(request_for(release=release), {"jobs": {"token_service": "cms_crab"}})
    assert bool(task_description(context)["token"]) == named


@pytest.mark.parametrize(
    ("status", "outcome", "word"), [(0, postjob.DONE, "done"), (1, postjob.FAILED, "failed")]
)
def test_a_script_that_died_allows_no_retry_and_its_attempt_is_judged_after_all(
    bundle, status, outcome, word
):
    spool = bundle({"jobs": {"retry_delay_s": 0}})
    assert "if $(retry)\ninclude : jobs/retry.$(id).$(retry).submit" in (spool / "Job.submit").read_text()
    ended = f"Job terminated.\n\t(1) Normal termination (return value {status})\n"
    (spool / "jobs/job.1.0.log").write_text(f"005 (007.000.000) 12/30 03:35:26 {ended}...\n")
    assert script(spool, "post", "Job1", "1", "2", str(postjob.SUBMIT_FAILED), "-1.-1") == outcome
    [verdict] = journal(spool)
    assert (verdict.word, verdict.attempt.retry, verdict.attempt.condor_id) == (word, 0, "7.0")
    assert not list(spool.glob("jobs/retry*"))


def test_the_script_records_a_kill_reports_to_the_schedd_and_stops_a_failing_dag(bundle):
    spool = bundle({"jobs": {"failed_node_limit": 0}}, jobs=2)
    assert script(spool, "killed", "1") == postjob.FAILED
    removed = "Removed for wall time: trop tôt [crab code=50664 retry=0 site= memory=0 wall=9]"
    (spool / "jobs/job.2.0.log").write_text(f"009 (007.000.000) 12/30 03:35:26 Aborted\n\t{removed}\n...\n")
    assert script(spool, "post", "Job2", "0", "2", str(postjob.REMOVED), "7.0") == postjob.STOP_THE_DAG
    killed, failed = journal(spool)
    assert (killed.word, failed.word, failed.attempt.cpu_user_s) == ("killed", "failed", 3)
    assert failed.attempt.message == "Removed for wall time: trop tôt"
    assert "condor_qedit 7.0 JobExitCode 50664" in (spool / "asked").read_text()


def succeed(spool, job_id, run=script):
    (spool / f"jobs/result.{job_id}.1.zip").write_bytes(bytes(401))
    (spool / f"jobs/report.{job_id}.1.json").write_bytes(bytes(93))
    assert run(spool, "post", f"Job{job_id}", "1", "2", "0", "7.0") == postjob.DONE


def without_python(spool, *arguments):
    (spool / "post.py").rename(spool / "away.py")
    try:
        return script(spool, *arguments)
    finally:
        (spool / "away.py").rename(spool / "post.py")


def test_a_success_needs_no_python_and_gets_the_line_that_the_judge_would_give_it(bundle, monkeypatch):
    monkeypatch.chdir(spool := bundle())
    assert "POST ALL_NODES post.sh post " in (spool / "RunJobs.dag").read_text()
    (spool / "journal.0.jsonl").touch()
    succeed(spool, "1-3", without_python)
    ended = int((spool / "jobs/report.1-3.1.json").stat().st_ctime)
    by_shell = (spool / "journal.0.jsonl").read_text()
    monkeypatch.setattr(postjob, "time", SimpleNamespace(time=lambda: ended))
    assert postjob.post("1-3", 1, 2, 0, "7.0") == postjob.DONE
    assert (spool / "journal.0.jsonl").read_text() == by_shell * 2


@pytest.mark.parametrize("noted", ["1\n", "1", "", "\0\0"])
def test_no_line_goes_into_a_full_file_of_the_journal_whatever_is_noted_as_the_newest(bundle, noted):
    spool = bundle()
    for number, room in enumerate((0, 1)):
        (spool / f"journal.{number}.jsonl").write_bytes(b"\n" * (postjob.JOURNAL_BYTES - room))
    (spool / postjob.NEWEST).write_text(noted)
    succeed(spool, "1")
    (spool / "journal.1.jsonl").write_bytes(
        (spool / "journal.1.jsonl").read_bytes()[-postjob.JOURNAL_BYTES :]
    )
    succeed(spool, "2")
    succeed(spool, "3", without_python)
    files = [(spool / f"journal.{number}.jsonl").read_bytes() for number in range(3)]
    assert [[verdict.id for verdict in verdicts_in(file)] for file in files] == [[], ["1"], ["2", "3"]]


@pytest.mark.parametrize("writer", ["shell", "python"])
def test_a_line_that_comes_too_late_for_its_file_is_written_to_the_next(bundle, monkeypatch, writer):
    monkeypatch.chdir(spool := bundle())
    (spool / "journal.0.jsonl").write_bytes(b"\n" * postjob.JOURNAL_BYTES)
    # Each writer is told that the file has room, as it had just before another filled it.
    if writer == "shell":
        (spool / "bin/stat").write_text("#!/bin/sh\necho 0 1 401 1 93 1\n")
        (spool / "bin/stat").chmod(0o755)
        succeed(spool, "1")
    else:
        monkeypatch.setattr(postjob, "_newest_journal", iter([0, 1]).__next__)
        postjob.post("1", 1, 2, 0, "7.0")
    files = [(spool / f"journal.{number}.jsonl").read_bytes() for number in range(2)]
    assert [[verdict.id for verdict in verdicts_in(file)] for file in files] == [["1"], ["1"]]


def test_failures_are_counted_without_reading_a_full_file_of_the_journal_twice(bundle, monkeypatch):
    monkeypatch.chdir(spool := bundle())

    def add(verdict, ids):
        for job_id in ids:
            postjob.append_to_journal(str(job_id), 0, verdict, "{}")

    add("done", range(200))
    add("failed", range(200, 400))
    assert not postjob.too_many_failed(0)
    (spool / postjob.COUNTED).write_text("[2, {")
    add("failed", [200])
    assert not postjob.too_many_failed(0)
    (spool / "journal.0.jsonl").write_bytes(bytes(postjob.JOURNAL_BYTES))
    assert not postjob.too_many_failed(0)
    add("failed", [400])
    assert [postjob.too_many_failed(limit) for limit in (400, 401)] == [True, False]


def test_a_refusal_is_quoted_and_a_submit_that_went_unanswered_is_none(bundle):
    spool = bundle(jobs=2)

    def verdict_after(log):
        (spool / "killed/2").unlink(missing_ok=True)
        other = "12/31/26 06:09:00 Submitting HTCondor Node Job21 job(s)...\n12/31/26 06:09:00 ERROR: No\n"
        (spool / "RunJobs.dag.dagman.out").write_text(other + log + other)
        assert script(spool, "post", "Job2", "2", "2", str(postjob.SUBMIT_FAILED), "-1.-1") == postjob.FAILED
        verdict = journal(spool)[-1]
        # With this file, a DAGMan that restarts does not submit the job.
        assert (spool / "killed/2").exists() == (verdict.word == "refused")
        return verdict.word, verdict.attempt.message.removeprefix("The schedd refused the job: ")

    logs = {path.stem: path.read_text() for path in (ROOT / "tests/data/refusals").iterdir()}
    assert len(logs) == 6
    for name, log in logs.items():
        reason = "It would exceed MAX_JOBS_PER_OWNER." if name.startswith("quota") else "Set +ProjectName"
        assert verdict_after(log) == ("refused", reason)

    odd = logs["direct-25.14.1"].replace("Set +ProjectName", 'Voilà\n"\x1b[2J" ' + "x" * 9000)
    assert verdict_after(odd) == ("refused", 'Voilà "?[2J" '.ljust(500, "x"))
    for name in ("direct-25.14.1", "shell-25.14.1"):
        unanswered = re.sub(r"(SCHEDD:2:|ERROR: )Set \+ProjectName", "", logs[name])
        assert verdict_after(unanswered) == ("failed", "The schedd did not confirm the job.")
