"""An attempt gets one verdict, whether the POST script asks for it or the worker.

data/nodes-25.log was written by HTCondor 25.14.1, for a DAG of this service that was killed.
"""

import json
import os
import subprocess
from types import SimpleNamespace

import pytest

from actions.dag import names
from actions.dag.files import schedd_scripts
from actions.following.attempts import from_event_log, verdicts_in
from actions.runtime.judge import KILLED_BY_USER, REMOVED, Policy, judge, read_events
from tests.support.old_python import old_python_folder
from tests.support.service import ROOT
from worker.api import JobState, Node, replace
from worker.model.base import dump
from worker.model.jobs import Resources
from worker.settings import Settings

NODES_25 = (ROOT / "tests/data/nodes-25.log").read_text()
OLD_LINE, NEW_LINE = "    DAG Node: Job1", '    [ DAGNodeName = "Job1"; JobBatchName = "RunJobs.dag+6" ]'
SETTINGS = Settings()
[PASSING, *_] = SETTINGS.jobs.retry_exit_codes


def event(kind, text, cluster=7):
    return f"{kind:03d} ({cluster:03d}.000.000) 2026-12-30 03:35:26 {text}\n...\n"


def submitted(line=NEW_LINE):
    return event(0, f"Job submitted from host: <127.0.0.1:9618>\n{line}")


def exited(status):
    return event(5, f"Job terminated.\n\t(1) Normal termination (return value {status})")


def aborted(reason):
    return event(9, f"Job was aborted.\n\t{reason}")


STARTED = event(1, "Job executing on host: <127.0.0.1:9618>\n\tSlotName: slot1_2@node")
SIGNALLED = event(5, "Job terminated.\n\t(0) Abnormal termination (signal 9)")
SPOOL_FULL = event(12, "Job was held.\n\tTransfer output files failure: (errno 28)\n\tCode 12 Subcode 28")
KILLED, BY_OPERATOR = aborted(KILLED_BY_USER), aborted("via condor_rm (by user operator)")
FOR_MEMORY = aborted("Removed for memory. [crab code=50660 retry=0 site=T2_XX_Small memory=300 wall=2]")
HELD_TOO_LONG = aborted("Removed after 7 min on hold: x [crab code=50669 retry=1 site= memory=0 wall=0]")


def attempts_in(log):
    return read_events(log.splitlines(keepends=True))


@pytest.fixture
def spool(tmp_path):
    """A DAG's folder, as both the POST script and the worker see it."""
    (tmp_path / "actions/runtime").mkdir(parents=True)
    (tmp_path / names.JOBS).mkdir()
    for name, content in schedd_scripts():
        (tmp_path / name).write_bytes(content)
    policy = {"retry_exit_codes": SETTINGS.jobs.retry_exit_codes, "failed_node_limit": None}
    (tmp_path / "policy.json").write_bytes(dump({**policy, "retry_delay_s": 0}))
    nodes, history = {"1": Node(asked=Resources(), state=JobState.RUNNING)}, []
    return SimpleNamespace(
        folder=tmp_path,
        nodes=nodes,
        history=history,
        files=lambda wanted: (tmp_path / name for name in wanted if (tmp_path / name).exists()),
        record=SimpleNamespace(name="t", killed_jobs="", created=0),
        round=SimpleNamespace(number=0, schedd="s", token="a"),
        services=SimpleNamespace(
            settings=SETTINGS,
            store=SimpleNamespace(nodes=lambda *_: {0: nodes}),
            condor=SimpleNamespace(history=lambda *_: history),
        ),
    )


def leave(spool, log, exit_code=None, **report):
    (spool.folder / names.NODES_LOG).write_text(log)
    (spool.folder / "jobs/job.1.0.log").write_text(log)
    if exit_code is not None:
        (spool.folder / "jobs/report.1.0.json").write_text(json.dumps({"exit_code": exit_code, **report}))
        (spool.folder / "jobs/result.1.0.zip").write_bytes(bytes(401))


def by_post_script(spool, status):
    """It runs on the oldest Python that a schedd may have."""
    command = [
        old_python_folder() / "python3",
        "-IS",
        "post.py",
        "post",
        "Job1",
        "0",
        "2",
        str(status),
        "7.0",
    ]
    run = subprocess.run(command, cwd=spool.folder, env={"PATH": os.defpath}, capture_output=True)
    assert run.stderr == b""
    [verdict] = verdicts_in((spool.folder / names.journal(0)).read_bytes())
    return verdict


def test_the_event_log_of_htcondor_25_is_read():
    attempts, errors = attempts_in(NODES_25)
    verdicts = [(e.job_id, e.retry, e.condor_id, *judge(e, None, Policy(dag_stopped=True))) for e in attempts]
    assert errors == []
    assert [(*facts, attempt["exit_code"]) for *facts, attempt in verdicts] == [
        ("1", 0, "18.0", "done", 0),
        ("2", 0, "19.0", "failed", 50115),
        ("3", 0, "20.0", "failed", 50660),
        ("4", 0, "21.0", "done", 0),
        ("5", 0, "22.0", "stopped", 50669),
        ("2", 1, "24.0", "done", 0),
    ]


@pytest.mark.parametrize("line", [OLD_LINE, NEW_LINE])
@pytest.mark.parametrize(
    ("end", "status", "reported", "word", "exit_code"),
    [
        (exited(0), 0, 0, "done", 0),
        (exited(0), 0, None, "done", 0),
        (exited(66), 66, 8002, "failed", 8002),
        (exited(PASSING % 256), PASSING % 256, PASSING, "retry", PASSING),
        (exited(1), 1, 0, "retry", 50115),
        (SIGNALLED, -9, None, "retry", 50115),
        (FOR_MEMORY, REMOVED, 0, "failed", 50660),
        (FOR_MEMORY, REMOVED, None, "failed", 50660),
        (BY_OPERATOR, REMOVED, 0, "done", 0),
        (KILLED, REMOVED, 0, "done", 0),
        (KILLED, REMOVED, 143, "killed", 50669),
        (SPOOL_FULL + KILLED, REMOVED, 0, "killed", 50669),
        (SPOOL_FULL + HELD_TOO_LONG, REMOVED, 0, "retry", 50669),
        (SPOOL_FULL + STARTED + KILLED, REMOVED, 0, "done", 0),
    ],
    ids=range(14),
)
def test_journal_and_event_log_give_the_same_verdict(spool, line, end, status, reported, word, exit_code):
    leave(spool, submitted(line) + STARTED + end, reported)
    [late], errors = from_event_log(spool, spool.nodes, over=True)
    cached = by_post_script(spool, status)
    assert (late.word, late.attempt.exit_code, errors, cached.errors) == (word, exit_code, [], ())
    assert cached.word == word
    assert replace(cached.attempt, ended=None, awaited={}) == replace(late.attempt, awaited={})
    for verdict in (cached, late):
        assert ("report" in verdict.attempt.awaited) == (word == "done")


def test_a_job_whose_result_did_not_fit_into_the_spool_has_not_succeeded(spool):
    leave(spool, submitted() + STARTED + SPOOL_FULL + BY_OPERATOR, 0)
    [late], _ = from_event_log(spool, spool.nodes, over=True)
    cached = by_post_script(spool, REMOVED)
    assert (late.word, cached.word) == ("stopped", "failed")
    for verdict in (cached, late):
        assert verdict.attempt.exit_code == 50669 and "(errno 28)" in verdict.attempt.message


@pytest.mark.parametrize("stamp", ["12/30 03:35:26", "2026-12-30T03:35:26.123Z", "2026-12-30 03:35:26.123"])
def test_every_form_of_the_date_is_read(stamp):
    [events], errors = attempts_in((submitted() + exited(0)).replace("2026-12-30 03:35:26", stamp))
    assert (events.job_id, events.status, errors) == ("1", 0, [])


def test_an_event_that_is_still_being_written_is_no_error():
    log = submitted() + STARTED + exited(0)
    for length in range(len(submitted() + STARTED), len(log) - 1):
        [events], errors = attempts_in(log[:length])
        assert (events.status, errors) == (None, [])


UNPLACED = {
    "no submit event names the node of job 7.0": submitted("    Node = Job1") + STARTED + exited(0),
    "Job9 is no node of this DAG": submitted("    DAG Node: Job9") + STARTED + exited(0),
    "line 7 ends job 7.0 in an unknown way": submitted() + STARTED + event(5, "Job terminated.\n\tWell."),
    "line 4 begins an event of an unknown form": submitted() + STARTED[:50] + exited(0),
    "line 1 begins an event of an unknown form": '{\n"MyType": "SubmitEvent"\n}\n',
    "job 7.0 was in the queue, and has no event": "",
}


@pytest.mark.parametrize("error", UNPLACED)
@pytest.mark.parametrize("witness", ["report", "history", None])
def test_an_event_that_cannot_be_placed_is_an_error_and_loses_no_success(spool, error, witness):
    leave(spool, UNPLACED[error], 0 if witness == "report" else None)
    spool.nodes["1"] = replace(spool.nodes["1"], condor_id="7.0")
    spool.history += [{"CRAB_Id": "1", "ClusterId": 7}] * (witness == "history")
    verdicts, errors = from_event_log(spool, spool.nodes, over=True)
    done = [verdict for verdict in verdicts if verdict.word == "done"]
    assert errors[0] == error
    assert [set(verdict.attempt.awaited) for verdict in done] == [{"result", "report"}] * bool(witness)
