"""A job can send back anything. None of it may harm the schedd, the worker or the user."""

import hashlib
import json
import zipfile
from io import BytesIO
from types import SimpleNamespace

import pytest

from actions.following.attempts import verdicts_in
from actions.following.collect import Awaited, collected
from actions.following.layout1 import read_layout_1_journal
from actions.runtime import postjob
from tests.support.desk import packed, returned
from worker.errors import printable
from worker.model.base import dump
from worker.model.jobs import Attempt
from worker.services import Services
from worker.settings import Settings
from worker.store.results import report_of, result_files

POLICY = {"retry_exit_codes": [8001], "failed_node_limit": None, "retry_delay_s": 0}
LOG_ONLY = packed({"logs/job_out.txt": ""})
MANY_LUMIS = {1: [(lumi, lumi) for lumi in range(1, 2000, 2)]}


@pytest.fixture
def judge(tmp_path, monkeypatch):
    """Take a report through the POST script, the journal and the collection of results."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "jobs").mkdir()
    (tmp_path / "policy.json").write_bytes(dump(POLICY))
    spool = SimpleNamespace(
        services=Services(Settings(home=str(tmp_path))),
        record=SimpleNamespace(name="t"),
        files=lambda names: [tmp_path / name for name in names if (tmp_path / name).exists()],
    )

    def judge(report, status, result=LOG_ONLY):
        if result is not None:
            (tmp_path / "jobs/result.1.0.zip").write_bytes(result)
        (tmp_path / "jobs/report.1.0.json").write_bytes(report)
        outcome = postjob.post("1", 0, 2, status, "7.0")
        [verdict] = verdicts_in((tmp_path / "journal.0.jsonl").read_bytes() + b'{"id": "1", "verd')
        attempt = verdict.attempt
        return outcome, collected(spool, [Awaited("1", attempt)])["1", 0] if attempt.awaited else attempt

    return judge


@pytest.mark.parametrize(
    ("report", "status", "verdict", "exit_code"),
    [
        (b'{"exit_code": 0}', 0, postjob.DONE, 0),
        (b'{"exit_code": 0}', 1, postjob.RETRY, 50115),
        (b'{"exit_code": 65}', 65, postjob.RETRY, 65),
        (b'{"exit_code": 8002}', 66, postjob.FAILED, 8002),
        (b"", -9, postjob.RETRY, 50115),
        (b'{"exit_code": "0"}', 1, postjob.RETRY, 50115),
        (b"[" * 100_000, 1, postjob.RETRY, 50115),
        (b"[" * 100_000, 0, postjob.DONE, 50117),
        (b'{"exit_code": 3, "site": 5, "retry": 9, "result": "../x"}', 0, postjob.DONE, 50117),
        (b'{"retry": 9, "result": "%s", "awaited": {"result": 1}}' % (b"0" * 64), 0, postjob.DONE, 50117),
        (b'{"exit_code": 3, "wall_s": NaN, "cpu_user_s": 1e999}', 3, postjob.FAILED, 3),
        (b'{"exit_code": 3, "message": "\\ud800", "events": 0.5}', 3, postjob.FAILED, 3),
        (b'{"exit_code": 0, "events": 1' + b"0" * 400 + b"}", 0, postjob.DONE, 0),
        (b'{"exit_code": 3, "message": "%s"}' % (b"x" * 1_000_000), 3, postjob.FAILED, 3),
        (b" " * (17 << 20), 0, postjob.DONE, 50117),
    ],
    ids=range(15),
)
def test_every_report_gives_a_small_attempt(judge, report, status, verdict, exit_code):
    outcome, attempt = judge(report, status)
    assert (outcome, attempt.exit_code, attempt.retry, attempt.condor_id) == (verdict, exit_code, 0, "7.0")
    assert (attempt.result, attempt.awaited) == (hashlib.sha256(LOG_ONLY).hexdigest(), {})
    assert len(dump(attempt)) < 2500


@pytest.mark.parametrize("lumis", [{1: [(1, 9)]}, MANY_LUMIS])
def test_many_lumis_are_kept_as_an_artifact(judge, tmp_path, lumis):
    _, attempt = judge(json.dumps({"exit_code": 0, "events": 5, "lumis": lumis}).encode(), 0)
    assert attempt.events == 5 and len(dump(attempt)) < 300
    assert report_of(Services(Settings(home=str(tmp_path))).artifacts.of("t"), attempt).lumis == lumis


OUTPUT = {"outputs/out_1.txt": "whole"}


@pytest.mark.parametrize(
    ("result", "fault"),
    [
        (packed(OUTPUT), None),
        (None, "its result is not at the schedd"),
        (packed(OUTPUT)[:-9], "its result is damaged"),
        (packed(OUTPUT).replace(b"whole", b"wrong"), "its result is damaged"),
        (LOG_ONLY, "its result lacks the output out_1.txt"),
        (packed({"outputs/out_1.txt": "who"}), "not the file that its report describes"),
        (packed({**OUTPUT, "outputs/out_2.txt": ""}), "not the file that its report describes"),
    ],
    ids=["whole", "missing", "cut short", "changed", "only the log", "another size", "a further file"],
)
def test_a_success_is_accepted_only_with_the_outputs_that_its_report_lists(judge, result, fault):
    _, attempt = judge(json.dumps({"exit_code": 0, "returned": returned(OUTPUT)}).encode(), 0, result)
    assert attempt.exit_code == (50117 if fault else 0) and (fault or "") in attempt.message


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


def test_a_report_cannot_name_the_files_that_are_fetched_for_it(judge, tmp_path):
    claim = {"retry": 0, "exit_code": 0, "condor_id": "7.0", "pack": "../../other"}
    line = {"id": "1", "verdict": "done", "result_bytes": 9, "attempt": claim}
    (tmp_path / "journal.jsonl").write_text(json.dumps(line))
    spool = SimpleNamespace(
        files=lambda _: [tmp_path / "journal.jsonl"], round=SimpleNamespace(journal_at=())
    )
    [verdict] = read_layout_1_journal(spool, (), over=True).verdicts
    assert Awaited("1", verdict.attempt).result == "result.1.0.zip"
    assert "../../other" not in repr(judge(json.dumps(claim).encode(), 0))
