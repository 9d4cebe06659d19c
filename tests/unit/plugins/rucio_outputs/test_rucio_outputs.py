"""Outputs through a real Rucio. Its mock transfer tool copies no bytes."""

import hashlib
import re
import secrets
import time
from collections import Counter
from email.utils import parsedate_to_datetime

import httpx
import pytest

from plugins.rucio_outputs.delivery import CloseBlocks, RucioTransfers
from plugins.rucio_outputs.quota import RucioQuotaCheck
from tests.support.rucio.desk import days_left
from tests.support.rucio_outputs import GIB, Grid
from tests.support.webdav import stored_files, webdav_server
from tests.support.wrapper import context_for
from worker.api import (
    Attempt,
    DataRequest,
    EventKind,
    FileKind,
    JobReport,
    Lost,
    OutputFile,
    OutputRequest,
    Payload,
    Pending,
    Refuse,
    Settings,
    Status,
    Succeeded,
    TaskEvent,
    TaskRequest,
    convert,
    replace,
)
from worker.contracts.storage import Write
from worker.planning import dry_run
from worker.services import Services
from worker.stack.children import free_port

STAMP, HASH = "261214_091502", "ab" * 16


@pytest.fixture
def grid(rucio, tmp_path):
    with webdav_server(tmp_path / "disk", authority=rucio.authority) as url:
        yield Grid(rucio, url)


def request_in(grid, payload=None, **output):
    usual = {"destination": grid.far, "lfn_base": f"/store/user/rucio/{grid.user.name}/v1"}
    usual |= {"primary_dataset": "TT", "publish_name": f"skim-{'0' * 32}"}
    return TaskRequest(
        name=f"{STAMP}:{grid.user.name}_crab_skim",
        user=grid.user,
        payload=Payload(job_type="PrivateMC", script="job.sh", **payload or {"output_files": ("a.root",)}),
        data=DataRequest(splitting="EventBased", units_per_job=1, total_units=3),
        output=OutputRequest(**usual | output),
    )


class Task:
    """A stored task whose DAG is built, and the reports that its honest jobs would send."""

    def __init__(self, grid, settings, request):
        self.grid, self.request = grid, request
        self.services = Services(convert(settings, Settings))
        built = dry_run(request, self.services.settings, self.services.artifacts.of(request.name)).record
        self.services.store.create(Write(built, request=request))
        self.folder = f"{request.output.lfn_base}/TT/skim/{STAMP}"
        own = f"{grid.user.name}.{hashlib.sha1(grid.user.dn.encode()).hexdigest()}"
        self.temporary = f"/store/temp/user/{own}/{self.folder.split('/', 3 + ('user' in self.folder))[-1]}"
        self.digest = hashlib.md5(request.name.encode()).hexdigest()

    def file(self, name, kind=FileKind.OTHER, **changes):
        place = {"lfn": f"{self.folder}/0000/{name}", "site": self.grid.near}
        place["temporary_lfn"] = f"{self.temporary}/0000/{name}.{secrets.token_hex(8)}"
        return OutputFile(**{"kind": kind, "size": 100, "adler32": "0a0b0c0d", **place, **changes})

    def job(self, number, *files, round_=0):
        attempt = Attempt(retry=0, exit_code=0, site="T3_XX_Local", ended=time.time())
        report = JobReport(outputs=files or (self.file(f"a_{number}.root"),))
        return Succeeded(str(number), round_, attempt, report)

    def deliver(self, *jobs, **stageout):
        settings = self.services.settings
        services = Services(replace(settings, stageout=replace(settings.stageout, **stageout)))
        return RucioTransfers(services).deliver(self.record(), self.request, jobs)

    def record(self):
        return self.services.store.require(self.request.name)

    def change(self, **fields):
        self.services.store.update(self.request.name, lambda record: replace(record, **fields))

    def add_round(self):
        first, artifacts = self.record().rounds[0], self.record().artifacts
        again = {"temporary_sites.1": artifacts["temporary_sites.0"]}
        self.change(rounds=(first, replace(first, number=1)), artifacts={**artifacts, **again})


@pytest.fixture
def new_task(grid, redis_url, tmp_path):
    def make(payload=None, stageout=None, **output):
        settings = {**grid.settings(**stageout or {}), "redis_url": redis_url, "home": str(tmp_path / "home")}
        return Task(grid, settings, request_in(grid, payload, **output))

    return make


def kinds(verdicts):
    return {job_id: type(verdict) for job_id, verdict in verdicts.items()}


def lfns(*jobs):
    return sorted(file.lfn for job in jobs for file in job.report.outputs)


def test_files_go_under_crabs_names_and_each_job_waits_for_its_own(grid, new_task, tmp_path):
    task = new_task(
        {"edm_output_files": ("e.root",), "output_files": ("t.txt",)}, publish=True, save_logs=True
    )
    one, two = (
        task.job(
            n,
            task.file(f"t_{n}.txt"),
            task.file(f"e_{n}.root", FileKind.EDM, pset_hash=HASH),
            task.file(f"log/cmsRun_{n}.log.tar.gz", FileKind.LOG),
        )
        for n in (1, 2)
    )
    for file in (*one.report.outputs, *two.report.outputs):
        path = tmp_path / f"disk{file.temporary_lfn}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    dataset = f"/TT/{grid.user.name}-skim-{HASH}/USER"
    container = dataset.replace("/USER", f"_TRANSFER.{task.digest[:8]}/USER")
    texts = f"/FakeDataset/fakefile-FakePublish-{task.digest}_t.txt/USER"

    assert "yet to start" in task.deliver(one, two)["1"].note
    rule = grid.rules()[container]
    assert (rule["account"], rule["scope"], rule["rse_expression"]) == (grid.user.name, grid.scope, grid.far)
    assert rule["state"] == "OK" and kinds(task.deliver(one, two)) == {"1": Pending, "2": Pending}
    assert {lfn: file["url"] for lfn, file in grid.waiting().items()} == {
        file.lfn: grid.url + file.temporary_lfn for job in (one, two) for file in job.report.outputs
    }

    grid.rucio.turn(files=[*lfns(one), lfns(two)[0]])
    [(job_id, verdict)] = task.deliver(one, two).items()
    assert (job_id, verdict.note) == (
        "2",
        f"Rucio is copying the files from {grid.near} to {grid.far} (rule {rule['id']}).",
    )
    assert list(grid.blocks(dataset).values()) == [[f"{task.folder}/0000/e_1.root"]]
    assert sorted(stored_files(tmp_path / "disk")) == sorted(
        file.temporary_lfn for file in two.report.outputs
    )

    grid.rucio.turn()
    assert task.deliver(one, two) == task.deliver(two, one) == {}
    grid.rucio.turn()
    logs = [lfn for lfn in lfns(one, two) if "/log/" in lfn]
    assert {name: grid.locks(rule) for name, rule in grid.rules().items()} == {
        container: [(lfn, "OK") for lfn in lfns(one, two)],
        dataset: [(f"{task.folder}/0000/e_{n}.root", "OK") for n in (1, 2)],
        texts: [(f"{task.folder}/0000/t_{n}.txt", "OK") for n in (1, 2)],
    }
    blocks = grid.blocks(container)
    assert blocks.pop(f"{container}#LOGS") == logs and not stored_files(tmp_path / "disk")
    [block] = blocks
    assert re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", block.removeprefix(f"{container}#"))
    assert sum(f"{rule['id']} keeps" in event.text for event in task.record().events) == 1
    assert [days_left(rule) for rule in grid.rules().values()] == [365] * 3
    ends = parsedate_to_datetime(rule["expires_at"])
    notice = task.record().rule_notice
    assert f"until {ends:%Y-%m-%d}" in notice and f"--lifetime SECONDS {rule['id']}`" in notice
    assert task.record().output_rules == {rule["id"]: ends.timestamp()}

    about = {"task": task.request.name, "user": grid.user.name, "origin": "local", "status": Status.COMPLETED}
    ended = TaskEvent(id="1", kind=EventKind.TASK_ENDED, time=0, **about)
    task.change(step=None)
    for _ in range(2):
        CloseBlocks(task.services).hear(ended)
    names = (block, *grid.blocks(dataset), *grid.blocks(texts), f"{container}#LOGS")
    assert [grid.did(name, "status")[0]["open"] for name in names] == [False, False, False, True]


def test_a_crash_at_any_call_is_made_good(grid, new_task, monkeypatch):
    """Each try dies just after Rucio has taken a change that no earlier try has made."""
    task, send, made = new_task(), httpx.Client.send, set()

    class Crash(BaseException):
        pass

    def send_and_die(client, request, **options):
        reply = send(client, request, **options)
        change = (request.method, str(request.url), request.content)
        ours = request.headers.get("X-Rucio-Account") == grid.user.name
        if ours and reply.status_code == 201 and change not in made:
            made.add(change)
            raise Crash
        return reply

    def persevere():
        while True:
            try:
                return task.deliver(*jobs)
            except Crash:
                pass

    jobs = [task.job(1), task.job(2)]
    monkeypatch.setattr(httpx.Client, "send", send_and_die)
    assert kinds(persevere()) == {"1": Pending, "2": Pending}
    grid.rucio.turn()
    assert persevere() == {} and len(made) >= 9
    assert [list(grid.blocks(name).values()) for name in grid.rules()] == [[lfns(*jobs)]] * 2


def test_a_report_cannot_register_what_is_not_the_jobs_own(grid, new_task):
    task = new_task()
    honest, mark = task.file("a_1.root"), ".0123456789abcdef"
    lies = [
        [replace(honest, lfn="/store/user/rucio/bob/a_1.root")],
        [replace(honest, lfn=f"{task.folder}/0000/../../a_1.root")],
        [task.file("a_2.root")],
        [task.file("round7/a_1.root")],
        [honest, honest],
        [],
        [replace(honest, temporary_lfn=None)],
        [replace(honest, temporary_lfn=f"/store/temp/user/bob.1/a_1.root{mark}")],
        [replace(honest, temporary_lfn=f"{task.temporary}/0000/a_2.root{mark}")],
        [replace(honest, temporary_lfn=f"{honest.temporary_lfn}/../x{mark}")],
        [replace(honest, site=grid.far)],
        [replace(honest, adler32="none")],
        [replace(honest, size=-1)],
        [replace(honest, pset_hash="../x")],
    ]
    for files in lies:
        [verdict] = task.deliver(
            Succeeded("1", 0, task.job(1).attempt, JobReport(outputs=tuple(files)))
        ).values()
        assert isinstance(verdict, Lost) and verdict.reason.startswith("The job's report"), files
    assert not grid.rules()

    # A change of the settings is not held against the jobs that are already out.
    task.deliver(task.job(1, replace(honest, pfn=f"{grid.url}/secret")), temporary_sites={"*": "T2_XX_New"})
    assert grid.waiting()[honest.lfn]["url"] == grid.url + honest.temporary_lfn


def test_a_resubmitted_jobs_files_replace_the_earlier_ones(grid, new_task):
    task = new_task()
    first, other = task.job(1, *map(task.file, ["a_1.root", "a001_1.root", "a002_1.root"])), task.job(2)
    task.deliver(first, other)
    grid.rucio.turn()
    assert task.deliver(first, other) == {}

    task.add_round()
    second = task.job(1, task.file("round1/a_1.root", adler32="00000002"), round_=1)
    assert kinds(task.deliver(second)) == {"1": Pending}
    grid.rucio.turn()
    assert task.deliver(second) == {}
    grid.rucio.turn()
    both = [(lfn, "OK") for lfn in lfns(second, other)]
    assert [grid.locks(rule) for rule in grid.rules().values()] == [both, both]

    # The file under that name has arrived, but it is not this attempt's.
    clash = task.deliver(task.job(2, task.file("a_2.root", adler32="00000002"), round_=1))["2"]
    assert "already has another file under the name" in clash.reason


def test_a_stuck_transfer_is_explained_and_goes_on_when_it_can(grid, new_task):
    task = new_task()
    job = task.job(1, task.file("a_1.root", size=200 * GIB))
    assert not task.deliver(job)["1"].failing
    grid.rucio.turn(["evaluator"])
    assert task.deliver(job)["1"].failing
    note = task.deliver(job)["1"].note
    assert re.search(rf"is stuck \(rule {grid.transfer_rule()['id']}\): .*quota.* Delete rules that", note)

    grid.rucio.root.set_quota(grid.user.name, grid.far, 1000 * GIB)
    grid.rucio.call("DELETE", f"rses/{grid.temporary}/distances/{grid.far}")
    grid.rucio.turn()
    assert re.search(r"is stuck .*(?i:source).* show the rule to", task.deliver(job)["1"].note)

    hidden = grid.proxy.rename(grid.proxy.with_suffix(".away"))
    assert re.search("has no proxy. Make one", task.deliver(job)["1"].note)
    hidden.rename(grid.proxy)

    task.change(killed_jobs="1")  # as when it succeeded while its kill was under way
    assert "is stuck" in task.deliver(job)["1"].note
    late = task.deliver(job, transfer_days=0)["1"]
    assert re.search("did not arrive in time. Resubmit .* is stuck", late.reason)
    assert list(grid.blocks(grid.transfer_rule()["name"]).values()) == [[]]


def test_the_last_files_of_a_killed_task_close_its_blocks(grid, new_task):
    task = new_task()
    jobs = task.job(1), task.job(2)
    task.change(step=None, counts={"transferring": 2})
    task.deliver(*jobs)
    [block] = grid.blocks(grid.transfer_rule()["name"])
    grid.rucio.turn()
    assert not task.deliver(jobs[0]) and grid.did(block, "status")[0]["open"]
    task.change(counts={"transferring": 1, "finished": 1})
    assert not task.deliver(jobs[1]) and not grid.did(block, "status")[0]["open"]


def test_files_that_will_never_arrive_are_lost_and_hold_up_no_others(grid, new_task):
    bare = grid.rucio.root.add_node(f"T2_XX_Bare{grid.rucio.tag}", lfn2pfn_algorithm="cmstfc")
    task = new_task(stageout={"endpoints": {grid.near: grid.url, bare: grid.url}})
    purged, waiting, elsewhere = task.job(1), task.job(2), task.job(3, task.file("a_3.root", site=bare))
    verdicts = task.deliver(replace_site(elsewhere, bare), purged, waiting)
    assert kinds(verdicts) == {"1": Pending, "2": Pending, "3": Lost}
    assert f"cannot fetch files from the temporary storage of {bare}" in verdicts["3"].reason

    gone = [{"scope": grid.scope, "name": lfn} for lfn in lfns(purged)]
    grid.rucio.call("PUT", "replicas/", {"rse": grid.temporary, "files": [{**gone[0], "state": "U"}]})
    verdicts = task.deliver(purged, waiting)
    assert kinds(verdicts) == {"1": Lost, "2": Pending} and "no good copy" in verdicts["1"].reason
    rule = grid.transfer_rule()
    assert list(grid.blocks(rule["name"]).values()) == [lfns(waiting)]

    grid.rucio.call("PUT", f"rules/{rule['id']}", {"options": {"lifetime": -3600}})
    grid.rucio.turn(["cleaner"])
    assert "has been deleted" in task.deliver(waiting)["2"].reason and not grid.rules()
    task.add_round()
    again = task.job(2, task.file("round1/a_2.root"), round_=1)
    task.deliver(again)
    grid.rucio.turn()
    assert grid.locks(grid.transfer_rule()) == [(lfns(again)[0], "OK")]
    assert list(task.record().output_rules) == [grid.transfer_rule()["id"]]


def replace_site(job, site):
    return Succeeded(job.id, job.round, replace(job.attempt, site=site), job.report)


def test_many_jobs_take_few_calls_and_fill_blocks_of_a_hundred(grid, new_task, monkeypatch):
    group = grid.add_group(grid.user.name)
    task, send, calls = new_task(lfn_base=f"/store/group/rucio/{group}"), httpx.Client.send, Counter()
    jobs = [task.job(number) for number in range(1, 251)]

    def counted(client, request, **options):
        calls[request.method] += 1
        return send(client, request, **options)

    with monkeypatch.context() as patch:
        patch.setattr(httpx.Client, "send", counted)
        assert Counter(kinds(task.deliver(*jobs)).values()) == {Pending: 250}
    assert calls.total() <= 15
    rule = grid.transfer_rule()
    assert (rule["account"], rule["scope"]) == (f"{group}_group", f"group.{group}")
    assert (rule["expires_at"], task.record().rule_notice) == (None, "")
    grid.scope = rule["scope"]
    assert sorted(map(len, grid.blocks(rule["name"]).values())) == [50, 100, 100]


def test_the_quota_is_checked_as_the_user_or_the_group(grid):
    def check(settings=None, **output):
        context = context_for(request_in(grid, **output), {**grid.settings(), **(settings or {})})
        assert RucioQuotaCheck().applies(context.request, context.settings)
        return RucioQuotaCheck().run(context)

    def with_quota(size):
        grid.rucio.root.set_quota(grid.user.name, grid.far, size)
        return check()

    assert not with_quota(10 * GIB + 1).warnings
    assert "has no limit" in with_quota(-1).summary
    assert "has 10.0 GiB free" in with_quota(10 * GIB).warnings[0]
    with pytest.raises(Refuse, match=r"1\.0 GiB free .* needs more than 1 GiB. Delete rules"):
        with_quota(GIB)
    with pytest.raises(Refuse, match=f"no quota at {grid.near}. Ask that site"):
        check(destination=grid.near)
    with pytest.raises(Refuse, match="not known to Rucio"):
        check(destination="T2_XX_Nowhere")
    with pytest.raises(Refuse, match="not the name of a storage site"):
        check(destination=f"{grid.far}|{grid.near}")
    with pytest.raises(Refuse, match="must lie in"):
        check(lfn_base="/store/user/rucio/bob")
    with pytest.raises(Refuse, match="need a proxy"):
        check({"credentials": {}})

    bare = f"bare{grid.rucio.tag}"
    grid.rucio.root.add_account(f"{bare}_group", grid.user.name)
    with pytest.raises(Refuse, match=f"does not own the scope group.{bare}.* Ask Rucio's operators"):
        check(lfn_base=f"/store/group/rucio/{bare}")

    # The service's own certificate could use this account.
    group = grid.add_group("service")
    with pytest.raises(Refuse, match=f"does not let .* use the account {group}_group.* Ask that account's"):
        check(lfn_base=f"/store/group/rucio/{group}")
    grid.rucio.root.add_account(f"{group}_group", grid.user.name)
    assert f"{group}_group has 100.0 GiB free" in check(lfn_base=f"/store/group/rucio/{group}/x").summary

    [warning] = check({"data": {"rucio_url": f"https://127.0.0.1:{free_port()}"}}).warnings
    assert "could not be checked, so the task goes on" in warning


def test_a_rule_that_would_be_denied_refuses_the_task_and_the_trial_leaves_nothing(grid):
    def check(destination, **attributes):
        root.set_quota(grid.user.name, root.add_node(destination, **attributes), 100 * GIB)
        context = context_for(request_in(grid, destination=destination), grid.settings())
        assert not RucioQuotaCheck().run(context).warnings

    root, tag = grid.rucio.root, grid.rucio.tag
    check(grid.far)
    with pytest.raises(Refuse, match=r"would deny .* takes only approved rules.* another storageSite"):
        check(f"T1_XX_Guarded{tag}_Tape", requires_approval=True)  # Other tests' rules name every disk.
    with pytest.raises(Refuse, match="on tape may not expire"):
        check(f"T1_XX_{tag}_Tape")
    assert grid.rules() == {} and not grid.rucio.call("GET", f"dids/{grid.scope}/dids/search", type="all")
