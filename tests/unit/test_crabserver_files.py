"""The sandbox, the runtime files and status_cache.pkl."""

import json
import pickle

import pytest

from actions.sandbox_fetcher import SandboxFetcher
from actions.uploader import Uploader
from plugins.crabserver.status_cache import status_cache
from plugins.crabserver.translate import task_request
from tests.support.crabserver import sample
from tests.support.crabserver.client import unpack_runtime_files
from worker.contracts.actions import End, round_for
from worker.engine.dry_run import dry_run, scratch_artifacts
from worker.errors import Refuse, Retry, Wait
from worker.model.base import replace
from worker.model.history import job_histories
from worker.model.jobs import Attempt, JobSpec, JobState, Node, Plan, Resources
from worker.model.record import Record, Round, RoundState, Step
from worker.model.states import Command, Status
from worker.reading import MB, convert
from worker.sandbox import SANDBOX
from worker.settings import Settings

pytest_plugins = ["tests.support.crabserver.fixtures"]

RECORD = sample("user_files_filebased_scriptexe")
NAME = RECORD["tm_taskname"]


@pytest.fixture
def context_with():
    """The context of a step that comes after DagmanCreator."""
    with scratch_artifacts() as (artifacts, _):
        yield lambda settings, **changes: dry_run(
            task_request(RECORD | changes),
            convert(settings | {"limits": {"max_sandbox_mb": 1}}, Settings),
            artifacts,
        )


@pytest.mark.parametrize("way", ["rest", "folder"])
def test_a_sandbox_is_stored_unopened_up_to_the_limit(crabserver, context_with, tmp_path, way):
    context = context_with(
        crabserver.settings() if way == "rest" else {"crabserver": {"cache_url": str(tmp_path)}}
    )
    with pytest.raises(Refuse, match="not in crabserver's cache"):
        SandboxFetcher().run(context)
    file = tmp_path / "testuser2" / "sandboxes" / RECORD["tm_user_sandbox"]
    file.parent.mkdir(parents=True)

    def fetch(content):
        file.write_bytes(content)
        crabserver.submit(RECORD, content)
        return context.artifacts.get(SandboxFetcher().run(context).artifacts[SANDBOX])

    assert fetch(b"x" * MB) == b"x" * MB
    with pytest.raises(Refuse, match="over the limit of 1 MB"):
        fetch(b"x" * (MB + 1))


def test_with_no_cache_at_all_the_user_is_told(context_with):
    done = SandboxFetcher().run(context_with({}))
    assert (done.artifacts, "without your sandbox" in done.warnings[0]) == ({}, True)


@pytest.mark.parametrize("action", [SandboxFetcher, Uploader])
def test_an_outage_costs_no_attempt_until_the_task_expires(crabserver, context_with, action):
    crabserver.cache_status = 503
    context = context_with(crabserver.settings())
    with pytest.raises(Wait, match="503") as waiting:
        action().run(context)
    assert "Signature" not in str(waiting.value)
    context.task.update(lambda record: replace(record, expires=0))
    with pytest.raises(Retry):
        action().run(context)


def test_only_a_dry_run_cannot_do_without_its_runtime_files(crabserver, context_with):
    crabserver.cache_status = 403
    assert "preparelocal" in Uploader().run(context_with(crabserver.settings())).warnings[0]
    dry = context_with(crabserver.settings(), tm_dry_run="T")
    with pytest.raises(Retry, match="403"):
        Uploader().run(dry)
    crabserver.cache_status = None
    assert Uploader().run(dry).status is Status.UPLOADED
    dry.task.update(lambda record: replace(record, proceeded=True))
    assert not isinstance(Uploader().run(dry), End)


def test_runtime_files_are_sent_again_only_for_new_jobs_and_cover_all(crabserver, context_with, tmp_path):
    context = context_with(crabserver.settings())
    first = context.round

    def upload_with(round_):
        rounds = (replace(first, state=RoundState.ENDED), replace(round_, number=1, bundle=first.bundle))
        context.task.update(lambda record: replace(record, rounds=rounds))
        Uploader().run(context)
        return crabserver.object_of(NAME, "runtimefiles")

    assert upload_with(first) is None
    tail = JobSpec(id="1-1", files=("/store/a.root",), parents=("/store/p.root",), lumis={7: [(1, 3)]})
    unpack_runtime_files(upload_with(round_for(context, Plan(jobs=[tail]), "")[0]), tmp_path)

    def read(name):
        return json.loads((tmp_path / name).read_text())

    assert [job["CRAB_Id"] for job in read("input_args.json")] == ["1", "2", "3", "1-1"]
    assert sorted(lfn for job in "123" for lfn in read(f"job_input_file_list_{job}.txt")) == sorted(
        RECORD["tm_user_files"]
    )
    assert read("job_input_file_list_1-1.txt") == [
        {"lfn": "/store/a.root", "parents": [{"lfn": "/store/p.root"}]}
    ]
    assert read("job_lumis_1-1.json") == {"7": [[1, 3]]}


def test_the_status_cache_joins_the_attempts_of_all_rounds():
    def node(state, *attempts, **more):
        return Node(asked=Resources(), state=state, attempts=attempts, **more)

    failed = Attempt(
        retry=0, exit_code=50660, message="Memory.", site="T2_A", wall_s=60, memory_mb=2, condor_id="5.0"
    )
    rounds = tuple(Round(number=n, plan="0" * 64, size=2, state=RoundState.STARTED) for n in range(2))
    record = Record(name=NAME, user="u", created=5, expires=9, step=Step(command=Command.RESUBMIT, turn=1))
    assert pickle.loads(status_cache(record, {}))["bootstrapTime"]["fromEpoch"] == 5

    nodes = {
        0: {
            "1": node(JobState.FAILED, failed),
            "2": node(JobState.FAILED, failed),
            "3": node(JobState.UNSUBMITTED),
        },
        1: {"2": node(JobState.RUNNING, site="T2_B", since=1, condor_id="9.0")},
    }
    record = replace(record, rounds=rounds)
    cache = pickle.loads(status_cache(record, job_histories(record, nodes)))
    one, two, three = cache["nodes"].values()
    assert cache["overallDagStatus"] == "RUNNING"
    assert (one["Error"], one["ResidentSetSize"], one["Retries"]) == ([50660, "Memory.", {}], [2048], 0)
    assert (two["State"], two["SiteHistory"], two["JobIds"]) == ("running", ["T2_A", "T2_B"], ["5.0", "9.0"])
    assert "Error" not in two
    assert three == {"State": "unsubmitted", "Retries": 0, "Restarts": 0}
