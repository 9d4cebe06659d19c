"""What the wrapper packs is what the command line and crabserver's web folder read, damaged or not."""

import zipfile

import pytest

from actions.runtime.job.result import write_result
from plugins.crabserver import web_folder
from tests.support.service import clean_environment, run_cli
from worker.api import MB, Attempt, JobState, Node, Record, Resources, Round, Settings, Status, TaskRequest
from worker.contracts.storage import Write
from worker.model.jobs import JobSpec, Plan
from worker.model.request import Submitter
from worker.services import Services

NAME = "260101_000000:alice_t"


@pytest.fixture
def services(redis_url, tmp_path):
    return Services(Settings(redis_url=redis_url, home=str(tmp_path)))


def store_task(services, *results: bytes) -> None:
    artifacts = services.artifacts.of(NAME)
    nodes = {
        str(job): Node(
            asked=Resources(),
            state=JobState.FINISHED,
            attempts=(
                Attempt(retry=0, exit_code=0, condor_id=f"{job}.0", wall_s=1, result=artifacts.put(result)),
            ),
        )
        for job, result in enumerate(results, 1)
    }
    plan = artifacts.save(Plan(jobs=[JobSpec(id=job_id) for job_id in nodes]))
    rounds = (Round(number=0, plan=plan, size=len(nodes)),)
    facts = {"origin": "crabserver", "status": Status.COMPLETED, "rounds": rounds}
    record = Record(name=NAME, user="alice", created=0, expires=0, **facts)
    services.store.create(Write(record, {0: nodes}, TaskRequest(name=NAME, user=Submitter(name="alice"))))


def served_log(services, job: int) -> bytes:
    return b"".join(web_folder.web_file(services, f"/alice/{NAME}/job_out.{job}.0.txt").chunks)


def zipped(path, files: dict[str, bytes]) -> bytes:
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path.read_bytes()


def test_damage_to_one_result_costs_only_that_result(services, tmp_path):
    path, out = tmp_path / "result.zip", tmp_path / "out"
    (tmp_path / "good.txt").write_text("42")
    write_result(path, b"the log", {"outputs/good.txt": tmp_path / "good.txt"})
    good = path.read_bytes()
    whole = zipped(path, {"logs/job_out.txt": b"intact", "outputs/bad.txt": b"intact"})
    store_task(services, b"no zip", whole.replace(b"intact", b"rotten"), good)

    env = clean_environment(TASKWORKER_HOME=tmp_path, TASKWORKER_REDIS_URL=services.settings.redis_url)
    fetched = run_cli("getoutput", NAME, "--out", out, env=env, check=1)
    assert {file.name: file.read_text() for file in out.iterdir()} == {"good.txt": "42"}
    printed = run_cli("getlog", NAME, env=env, check=1)
    assert "the log" in printed.stdout and "rotten" not in printed.stdout
    for said in (fetched.stderr, printed.stderr):
        assert [f"what {job}.0 sent back is damaged" in said for job in (1, 2, 3)] == [True, True, False]
    no_log = b"This attempt left no log. \n"
    assert [served_log(services, job) for job in (1, 2, 3)] == [no_log, no_log, b"the log"]


def test_a_served_log_is_cut_only_if_it_is_over_the_limit(services, tmp_path, monkeypatch):
    monkeypatch.setattr(web_folder, "_MAX_LOG_MB", 1)
    store_task(services, *(zipped(tmp_path / "r.zip", {"logs/job_out.txt": bytes(n)}) for n in (MB, MB + 1)))
    assert served_log(services, 1) == bytes(MB)
    assert served_log(services, 2) == bytes(MB) + b"\n== The log is cut at 1 MB.\n"
