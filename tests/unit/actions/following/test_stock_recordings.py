"""The judge, the poll and the DAG's start script read what stock schedds have written.

`make stock-recordings` writes data/stock anew. tests/stock/record.py says what happens to each job.
"""

import os
import re
import subprocess

import pytest

from actions.dag import names
from actions.dag.files import runtime_file
from actions.following.poll import LookAtSchedds
from actions.runtime import postjob
from actions.runtime.judge import REMOVED, Policy, judge, read_events
from tests.support.recorded import RECORDINGS, TASK, TOKEN, RecordedSchedd
from tests.support.stored_tasks import request, service
from worker.api import Node, Record, Round, RoundState, Status
from worker.condor.gateway import Gateway
from worker.contracts.storage import Write
from worker.model.jobs import Resources

pytestmark = pytest.mark.parametrize("version", ["23.9", "25.14"])

JUDGED = {"1": ("finished", 0), "2": ("finished", 1, 0), "3": ("failed", 7), "4": ("failed", 50664)}
AFTER_THE_REMOVAL = JUDGED | {"5": ("finished", 0), "6": ("killed", 50669), "7": ("killed", 50669)}


class Followed:
    """A task whose round 0 is the recorded DAG, in a real Redis."""

    def __init__(self, services, schedd, jobs):
        self._services, self._schedd = services, schedd
        services.condor = Gateway(services.settings, lambda: services.stats, lambda name: {"Name": name})
        services.condor._helpers = schedd
        submitted = schedd.dag["EnteredCurrentStatus"]
        place = {
            "schedd": "stock",
            "token": TOKEN,
            "cluster": schedd.dag["ClusterId"],
            "spooled_at": submitted,
        }
        plan = services.artifacts.of(TASK).put(b"")
        round_ = Round(number=0, plan=plan, size=jobs, state=RoundState.STARTED, layout=names.LAYOUT, **place)
        times = {"created": submitted, "expires": 2**33}
        record = Record(name=TASK, user="alice", status=Status.SUBMITTED, rounds=(round_,), **times)
        nodes = {str(job + 1): Node(asked=Resources()) for job in range(jobs)}
        services.store.create(Write(record, {0: nodes}, request(TASK)))

    def poll(self, moment):
        """Return each job's state, with the exit codes of its attempts."""
        self._schedd.now = self._schedd.moments[moment]
        for _ in range(2):  # the second sees what the first has edited
            LookAtSchedds().run(self._services, "stock")
        self.record, self.nodes = self._services.store.get(TASK), self._services.store.nodes(TASK, [0])[0]
        assert not self.record.holdups and len(self.record.warnings) == bool(self.record.kill)
        return {i: (node.state, *(a.exit_code for a in node.attempts)) for i, node in self.nodes.items()}


@pytest.fixture
def follow(version, tmp_path, redis_url):
    return lambda story, jobs: Followed(service(tmp_path, redis_url)[0], RecordedSchedd(version, story), jobs)


def test_the_judge_understands_every_event(version):
    with (RECORDINGS / version / "removed" / names.NODES_LOG).open() as log:
        attempts, errors = read_events(log)
    assert errors == []
    assert sorted((each.job_id, each.retry, each.status) for each in attempts) == [
        *(("1", 0, 0), ("2", 0, 1), ("2", 1, 0), ("3", 0, 7)),
        *(("4", 0, REMOVED), ("5", 0, 0), ("6", 0, REMOVED), ("7", 0, REMOVED)),
    ]
    assert {(each.started, each.machine, each.hold) for each in attempts} == {(True, "localhost", "")}
    removed = (each for each in attempts if each.status == REMOVED)
    verdicts = {each.job_id: judge(each, None, Policy(dag_stopped=True)) for each in removed}
    assert {job: (word, attempt["exit_code"]) for job, (word, attempt) in verdicts.items()} == {
        "4": ("failed", 50664),
        "6": ("stopped", 50669),
        "7": ("stopped", 50669),
    }


def test_the_poll_follows_a_dag_through_its_hold_and_its_removal(follow):
    task = follow("removed", 7)
    assert task.poll("running") == JUDGED | {"5": ("running",), "6": ("running",), "7": ("held",)}
    assert not task.record.rounds[0].paused
    assert task.poll("paused") == JUDGED | {"5": ("held",), "6": ("running",), "7": ("held",)}
    assert "condor_hold" in task.record.rounds[0].paused
    assert task.poll("removed") == AFTER_THE_REMOVAL
    assert task.record.rounds[0].state is RoundState.ENDED and "condor_rm" in task.record.warnings[0]


def test_a_poll_that_has_missed_all_before_the_removal_finds_the_same(follow):
    assert follow("removed", 7).poll("removed") == AFTER_THE_REMOVAL


def test_the_history_shows_a_success_of_a_dag_that_was_forced_out(follow):
    task = follow("removed", 7)
    task.poll("running")
    assert task.poll("forced out") == JUDGED | {"5": ("finished", 0), "6": ("killed",), "7": ("killed",)}


def test_the_poll_gives_the_reason_why_the_schedd_refused_a_job(follow):
    task = follow("refused", 1)
    assert task.poll("ended") == {"1": ("failed", 50669)}
    assert "Set +ProjectName" in task.nodes["1"].attempts[-1].message


def test_the_post_script_finds_that_reason_in_dagmans_log(version, monkeypatch):
    monkeypatch.chdir(RECORDINGS / version / "refused")
    assert postjob.refusal_of("1") == "Set +ProjectName"


@pytest.mark.parametrize("is_lost", [False, True])
def test_dagman_starts_again_unless_its_log_names_a_job_that_has_no_event(version, tmp_path, is_lost):
    recording = RECORDINGS / version / "removed"
    events = (recording / names.NODES_LOG).read_text()
    if is_lost:
        cluster = re.findall(r"(?m)^000 \((\d+)", events)[-1]
        events = re.sub(rf"(?ms)^\d+ \({cluster}\..*?^\.\.\.\n", "", events)
    (tmp_path / names.NODES_LOG).write_text(events)
    (tmp_path / names.DAGMAN_LOG).write_text((recording / names.DAGMAN_LOG).read_text())
    (tmp_path / names.JOBS).mkdir()
    for program in ("condor_q", "condor_version"):
        (tmp_path / program).symlink_to("/bin/true")
    (tmp_path / "condor_dagman").symlink_to("/bin/echo")

    env = {"PATH": f"{tmp_path}:{os.defpath}", "CONDOR_ID": "1.0"}
    script = runtime_file(names.BOOTSTRAP).decode()
    run = subprocess.run(["bash", "-c", script], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert ("-DoRecov" in run.stdout, "has lost the submission" in run.stderr) == (not is_lost, is_lost)
