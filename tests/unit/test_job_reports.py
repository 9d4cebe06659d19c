"""A job can send back anything. None of it may harm the schedd, the worker or the user."""

import time
import zipfile
from io import BytesIO

import pytest

from actions.following.nodes import observed, unaccounted
from actions.following.spool import Entry, Spool, _attempt, _journal, _share_of_this_look
from actions.runtime import postjob
from worker.cli.common import printable
from worker.model.jobs import Attempt, JobState, Node, Resources
from worker.services import Services
from worker.settings import Settings
from worker.store.results import result_files

NODES = {"1": Node(asked=Resources(), state=JobState.RUNNING)}
POLICY = {"retry_exit_codes": [8001], "failed_node_limit": None, "retry_delay_s": 0}


@pytest.mark.parametrize(
    ("report", "status", "verdict", "exit_code"),
    [
        (b'{"exit_code": 0}', 0, postjob.DONE, 0),
        (b'{"exit_code": 0}', 1, postjob.RETRY, 50115),
        (b'{"exit_code": 65}', 65, postjob.RETRY, 65),
        (b'{"exit_code": 8002}', 66, postjob.FAILED, 8002),
        (b"", -9, postjob.RETRY, 50115),
        (b'{"exit_code": "0"}', 0, postjob.RETRY, 50115),
        (b"[" * 100_000, 0, postjob.RETRY, 50115),
        (b'{"exit_code": 0, "site": 5, "retry": 9, "result": "../x"}', 0, postjob.DONE, 0),
        (b'{"exit_code": 0, "wall_s": NaN}', 0, postjob.RETRY, 50115),
        (b'{"exit_code": 0, "wall_s": 1e999}', 0, postjob.RETRY, 50115),
        (b'{"exit_code": 0, "message": "\\ud800"}', 0, postjob.RETRY, 50115),
        (b'{"exit_code": 0, "events": 1' + b"0" * 400 + b"}", 0, postjob.DONE, 0),
    ],
    ids=range(12),
)
def test_every_report_gives_a_verdict_that_the_worker_can_read(
    tmp_path, monkeypatch, report, status, verdict, exit_code
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/report.1.0.json").write_bytes(report)
    assert postjob.post("1", 0, 2, status, "7.0", POLICY) == verdict

    (entry,) = _journal((tmp_path / "journal.jsonl").read_text() + '{"id": "1", "verd', NODES).values()
    attempt = _attempt(entry)
    assert (attempt.exit_code, attempt.retry, attempt.condor_id, attempt.result) == (
        exit_code,
        0,
        "7.0",
        None,
    )


def test_a_job_is_failed_only_when_dagman_agrees_and_it_has_left_the_queue():
    judged = {"attempts": {"1": (Attempt(retry=0, exit_code=7),)}, "verdicts": {"1": "failed"}}
    marked = Spool(**judged, failed_for_good=frozenset("1"))
    assert observed(NODES, {}, Spool(**judged), None)["1"].state is JobState.TRANSFERRING
    assert (
        observed(NODES, {"1": {"JobStatus": 2, "ClusterId": 1}}, marked, None)["1"].state is JobState.RUNNING
    )
    assert observed(NODES, {}, marked, None)["1"].state is JobState.FAILED


@pytest.mark.parametrize(("waited_s", "read"), [(10, False), (1000, True)])
def test_the_spool_folder_is_not_read_for_a_job_that_waits_for_its_retry(waited_s, read):
    waiting = Node(asked=Resources(), state=JobState.COOLOFF, since=time.time() - waited_s)
    assert unaccounted({"1": waiting}, {}, Settings().jobs) == read


def test_large_results_are_fetched_over_several_looks():
    journal = {(str(job), 0): Entry(str(job), "done", 100 << 20, {}) for job in range(1, 8)}
    entries, files = _share_of_this_look(journal, {("1", 0), ("7", 0)})
    assert files == ["result.2.0.zip", "result.3.0.zip", "result.4.0.zip"]
    assert [job for job, _ in entries] == ["1", "2", "3", "4", "7"]


def test_outputs_cannot_leave_their_folder_or_steer_the_terminal(tmp_path):
    packed = BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name in ("outputs/../../up", "/outputs/root", "outputs//fine", "logs/other"):
            archive.writestr(name, "")
    services = Services(Settings(home=str(tmp_path)))
    attempt = Attempt(retry=0, exit_code=0, result=services.artifacts.of("t").put(packed.getvalue()))
    assert [name for name, _ in result_files(services.artifacts.of("t"), attempt.result, "outputs")] == [
        "fine"
    ]
    assert printable("a\x1b[2Jb\n") == "a?[2Jb\n"
