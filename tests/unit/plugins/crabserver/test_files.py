"""The sandbox, the runtime files and status_cache.pkl."""

import gzip
import json
import pickle
import tarfile
from pathlib import Path

import httpx
import pytest

from actions.inputs import SandboxFetcher
from actions.resubmitter import _end
from actions.uploader import Uploader
from plugins.crabserver import clients, local_run
from plugins.crabserver import clients as cache
from plugins.crabserver.answers import facts_of
from plugins.crabserver.settings import CrabserverSettings
from plugins.crabserver.status_cache import status_cache
from plugins.crabserver.store import Cursor
from plugins.crabserver.translate import task_request
from tests.support.crabserver import sample
from tests.support.crabserver.client import unpack_runtime_files
from worker.contracts.actions import End, round_for
from worker.engine import steps
from worker.errors import Fail, Refuse, Retry, Wait
from worker.model.base import load, replace
from worker.model.history import job_histories
from worker.model.jobs import Attempt, JobSpec, JobState, Node, Plan, Resources
from worker.model.record import Record, Round, RoundState, Step
from worker.model.states import Command, Status
from worker.planning import dry_run, scratch_artifacts
from worker.reading import MB, convert
from worker.settings import Settings
from worker.store.bundle import TO_RUN_A_JOB, files_to_run_a_job
from worker.store.sandbox import SANDBOX

pytest_plugins = ["tests.support.crabserver.fixtures"]

RECORD = sample("user_files_filebased_scriptexe")
NAME = RECORD["tm_taskname"]


def facts(record):
    return facts_of(record, Cursor(), CrabserverSettings())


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
def test_a_sandbox_is_stored_as_it_is_up_to_the_limits(crabserver, context_with, tmp_path, way):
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
    huge = tarfile.TarInfo("zeros")
    huge.size = 2048 * MB
    with pytest.raises(Refuse, match="over the limit of 1200 MB when unpacked"):
        fetch(gzip.compress(huge.tobuf()))


def test_with_no_cache_at_all_the_task_fails_and_the_setting_is_named(context_with):
    with pytest.raises(Fail, match=r"crabserver\.cache_url"):
        SandboxFetcher().run(context_with({}))


@pytest.mark.parametrize("action", [SandboxFetcher, Uploader])
def test_an_outage_costs_no_attempt_until_the_task_expires(crabserver, context_with, action):
    crabserver.cache_status = 503
    context = context_with(crabserver.settings())
    with pytest.raises(Wait, match="503") as waiting:
        action().run(context)
    assert "Signature" not in str(waiting.value)
    running = steps.begin(context.task.record, Command.SUBMIT, context.settings)
    assert "held up" in facts(steps.park(running, "In any words.", 1, waiting.value.code)).warnings[-1]
    context.task.update(lambda record: replace(record, expires=0))
    with pytest.raises(Retry):
        action().run(context)


@pytest.mark.parametrize(
    ("stored_note", "is_shown"),
    [
        ("crabserver's cache answers the download of the sandbox with 503.", True),
        ("crabserver's cache does not answer: ConnectError", True),
        ("crabserver does not answer GET cache download: ConnectError", False),
        ("Uploader will try again at 10:00:00 UTC: crabserver's cache answers the upload with 403.", False),
        ("Following the jobs.", False),
    ],
)
def test_a_stored_wait_for_the_cache_becomes_a_warning(stored_note, is_shown):
    step = {"command": "SUBMIT", "turn": 1, "parked": True}
    body = {"name": NAME, "user": "u", "created": 5, "expires": 9, "step": step, "note": stored_note}
    warnings = facts(load(json.dumps({"format": 2, "body": body}).encode(), Record)).warnings
    assert [warning.endswith(stored_note) for warning in warnings] == [True] * is_shown


def test_a_failure_becomes_a_warning_unless_the_client_lists_its_jobs():
    rounds = (Round(number=0, plan="0" * 64, size=1, state=RoundState.ENDED),)
    record = Record(name=NAME, user="u", created=5, expires=9, status=Status.FAILED, rounds=rounds)
    jobs = job_histories(record, {0: {"1": Node(asked=Resources(), state=JobState.FAILED, note="It broke.")}})
    ended = _end(record, jobs, None).applied_to(record)
    assert ended.failure == "1 of 1 job(s) failed; 1 with: It broke."
    assert facts(ended).reason is None
    other = "DagmanResubmitter failed 3 time(s). The last error: 1 of 2 job(s) failed."
    assert facts(ended.with_failure(other)).reason == other


@pytest.mark.parametrize(
    ("status", "of_the_api", "if_it_signs", "of_the_cache"),
    [
        (400, clients.Rejected, clients.Rejected, clients.UnclearServerError),
        (403, clients.UnclearServerError, clients.UnclearServerError, clients.UnclearServerError),
        (408, clients.Outage, clients.Outage, clients.UnclearServerError),
        (429, clients.Outage, clients.Outage, cache.CacheOutage),
        (500, clients.Outage, clients.UnclearServerError, cache.CacheOutage),
        (503, clients.Outage, clients.Outage, cache.CacheOutage),
    ],
)
def test_what_a_status_means(status, of_the_api, if_it_signs, of_the_cache):
    assert type(clients._error_for("a call", httpx.Response(status))) is of_the_api
    signed = httpx.Response(status, headers={"X-REST-Status": "403"})
    assert type(clients._error_for("a call", signed)) is if_it_signs
    with pytest.raises(of_the_cache):
        cache._check(httpx.Response(status), "a call")


def test_the_creators_bundle_has_what_a_run_at_home_opens(context_with):
    context = context_with({})
    found = dict(files_to_run_a_job(context.artifacts.get(context.round.bundle)))
    assert tuple(found) == TO_RUN_A_JOB == ("wrapper.pyz", "task.json"), "stored bundles have these names"
    assert all(f'Path("{name}")' in Path(local_run.__file__).read_text() for name in found)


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
    one, two, three = map(cache["nodes"].get, "123")
    assert cache["overallDagStatus"] == "RUNNING"
    assert (one["Error"], one["ResidentSetSize"], one["Retries"]) == ([50660, "Memory.", {}], [2048], 0)
    assert (two["State"], two["SiteHistory"], two["JobIds"]) == ("running", ["T2_A", "T2_B"], ["5.0", "9.0"])
    assert "Error" not in two
    assert three == {"State": "unsubmitted", "Retries": 0, "Restarts": 0}
