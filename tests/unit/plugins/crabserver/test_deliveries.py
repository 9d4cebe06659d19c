"""File records and publication, with real Redis and the strict stand-in."""

import hashlib
import json

import pytest

from actions.following.deliver import Deliver
from plugins.crabserver import deliveries, runtime_files
from plugins.crabserver.deliveries import FileRecords, Publication
from plugins.crabserver.file_rows import check_split
from plugins.crabserver.store import with_cursor
from plugins.rucio_outputs.catalogue import ARTIFACT, Noted
from tests.support.crabserver.client import unpack_runtime_files
from tests.support.crabserver.desk import Desk, record_named
from tests.support.crabserver.rules import RestError, execution_error
from worker.api import DATASET as INPUT
from worker.api import (
    LOCAL,
    Attempt,
    DataFile,
    Dataset,
    FileKind,
    InputFile,
    JobReport,
    JobSpec,
    JobState,
    Lost,
    OutputFile,
    Pending,
    Plan,
    Refuse,
    Status,
    Succeeded,
    replace,
)
from worker.contracts.storage import Write
from worker.model.history import with_jobs
from worker.model.work import Input
from worker.store.bundle import pack

pytestmark = pytest.mark.slow

pytest_plugins = ["tests.support.crabserver.fixtures"]

SITE, HASH = "T2_XX_Store", "5a" * 16
FOLDER = "/store/user/testuser1/Toy/v1/261214_091502/0000"
DATASET = f"/Toy/testuser1-v1-{HASH}/USER"
GIVEN = ("/store/data/a.root", "root://host//b.root")
HELD = {5: [(1, 3)]}, {5: [(3, 9)]}
FILES = [DataFile(lfn=name, events=30, lumis=lumis) for name, lumis in zip(GIVEN, HELD, strict=True)]
SPECS = [JobSpec(id=job_id, files=GIVEN, lumis={5: [(1, 4)]}) for job_id in ("1", "2", "1-3")]
PROBE = JobSpec(id="0-1", files=GIVEN, keep_outputs=False)
COLUMNS = {
    "tm_publication": "T",
    "tm_publish_name": f"v1-{'0' * 32}",
    "tm_primary_dataset": "Toy",
    "tm_output_lfn": "/store/user/testuser1/",
    "tm_asyncdest": SITE,
    "tm_edm_outfiles": ["out.root"],
    "tm_tfile_outfiles": ["h.root"],
    "tm_outfiles": ["notes"],
    "tm_save_logs": "T",
}


def stored(name, kind=FileKind.EDM, **fields):
    usual = {"lfn": f"{FOLDER}/{name}", "size": 9, "adler32": "0000abcd", "cksum": 2**32 - 1, "site": SITE}
    return OutputFile(kind=kind, **usual | fields)


def edm(job_id, **fields):
    made = {"events": 7, "lumis": {5: [(1, 2)], 6: [(9, 9)]}, "lumi_events": (3, 4, 0), "pset_hash": HASH}
    return stored(f"out_{job_id}.root", **made | fields)


def job(job_id, *outputs, events=None, **report):
    attempt = Attempt(retry=1, exit_code=0, events=events)
    return Succeeded(job_id, 0, attempt, JobReport(outputs=outputs, **report))


class Task:
    def __init__(self, crabserver, desk, columns):
        self.desk, self.table = desk, crabserver.table
        self.name = crabserver.submit(record_named("files", **COLUMNS | columns))
        desk.poll()
        desk.spool(self.name)
        self.artifacts = desk.services.artifacts.of(self.name)
        plan, bundle = self.artifacts.save(Plan(jobs=[*SPECS, PROBE])), self.artifacts.put(pack([]))
        desk.store.update(self.name, lambda record: record.with_round(0, plan=plan, bundle=bundle))
        self.holds(FILES)
        self.request = desk.store.request(self.name)

    def holds(self, files):
        dataset = {INPUT: self.artifacts.save(Dataset(files=files))}
        self.desk.store.update(self.name, lambda record: replace(record, artifacts=dataset))

    def read(self):
        """Return the rows from which `crab report` takes the processed lumis."""
        rows = self.files("POOLIN").items()
        return [(lfn[7:12], row["jobid"], row["events"], [*row["runlumi"].get(5, ())]) for lfn, row in rows]

    @property
    def record(self):
        return self.desk.store.get(self.name)

    def deliver(self, *jobs):
        """As the engine does: a job goes on only when the delivery before has dealt with it."""
        outcomes = {}
        for plugin in sorted((Publication, FileRecords), key=lambda plugin: plugin.order):
            if (delivery := plugin(self.desk.services)).applies(self.request):
                left = [job for job in jobs if job.id not in outcomes]
                outcomes |= delivery.deliver(self.record, self.request, left)
        return outcomes

    def files(self, *types):
        return self.table.files_of(self.name, *types)


@pytest.fixture
def task_with(crabserver, redis_url, tmp_path):
    desk = Desk({"redis_url": redis_url, "home": str(tmp_path), **crabserver.settings()})
    return lambda **columns: Task(crabserver, desk, columns)


@pytest.fixture
def task(task_with):
    return task_with()


def raising(error):
    def fault():
        raise error

    return fault


def test_each_file_gets_its_row_and_an_edm_file_goes_to_the_publisher(crabserver, task):
    inputs = (InputFile(lfn=GIVEN[0], events=30, lumis={5: [(1, 3)]}), InputFile(lfn=GIVEN[1], events=2))
    others = (
        stored("h_1-3.root", FileKind.TFILE, temporary_lfn="/store/temp/user/x", site="T2_XX_Ran"),
        stored("notes_1-3", FileKind.OTHER, temporary_lfn="/store/temp/user/y", site="no site"),
        stored("log/cmsRun_1-3.log.tar.gz", FileKind.LOG),
    )
    assert task.deliver(job("1-3", edm("1-3"), *others, inputs=inputs), job("0-1", inputs=inputs)) == {}

    read = [
        (lfn[:29], row["jobid"], row["events"], row["runlumi"]) for lfn, row in task.files("POOLIN").items()
    ]
    assert read == [
        ("/store/data/a.root_1-3", "1-3", 30, {5: {1: None, 2: None, 3: None}}),
        ("/store/user/dummy/InvalidLFN/", "1-3", 2, {5: {3: None, 4: None}}),
    ]
    [(lfn, row)] = task.files("EDM").items()
    assert (lfn, row["runlumi"]) == (f"{FOLDER}/out_1-3.root", {5: {1: 3, 2: 4}, 6: {9: 0}})
    assert (row["outdatasetname"], row["publishdataname"], row["events"]) == (DATASET, f"v1-{HASH}", 7)
    assert (row["outsize"], row["checksumadler32"], row["checksumcksum"]) == (9, "0000abcd", 2**32 - 1)
    rest = task.files("TFILE", "FAKE", "LOG").values()
    assert [(row["outtype"], row["outtmplocation"], row["directstageout"]) for row in rest] == [
        ("TFILE", "T2_XX_Ran", 0),
        ("FAKE", SITE, 0),
        ("LOG", SITE, 1),
    ]
    [(key, offer)] = task.table.transfers.items()
    assert key == hashlib.sha224(offer["source_lfn"].encode()).hexdigest()
    assert (offer["destination_lfn"], offer["destination"], offer["asoworker"]) == (lfn, SITE, "schedd")
    task.desk.report()
    row = crabserver.row(task.name)
    assert (row["tm_publication"], row["tm_output_dataset"], row["tm_task_warnings"]) == ("T", [DATASET], [])


def test_a_group_and_several_edm_files_give_crabs_dataset_names(crabserver, task_with):
    task = task_with(tm_output_lfn="/store/group/top/x", tm_edm_outfiles=["a.root", "b.root"])
    folder = "/store/group/top/x/Toy/v1/261214_091502/0000"
    files = [
        edm("1", lfn=f"{folder}/a_1.root", module_label="skim"),
        edm("1", lfn=f"{folder}/b_1.root", module_label="nano", pset_hash=None),
    ]
    assert task.deliver(job("1", *files)) == {}
    names = [f"/Toy/top-v1-nano-{'0' * 32}/USER", f"/Toy/top-v1-skim-{HASH}/USER"]
    assert crabserver.row(task.name)["tm_output_dataset"] == names


def test_a_job_that_knows_only_its_totals_still_has_a_row(task_with):
    task = task_with(tm_publication="F")
    named = tuple(InputFile(lfn=name) for name in GIVEN)
    assert task.deliver(job("1", edm("1")), job("2", inputs=named, lumis={5: [(2, 2)]}, events=4)) == {}
    whole = [("data/", "1", 0, [1, 2, 3]), ("user/", "1", 0, [3, 4])]
    assert task.read() == [*whole, ("data/", "2", 4, [2])]
    assert "FakeDataset" in task.files("EDM")[f"{FOLDER}/out_1.root"]["outdatasetname"]
    assert task.table.transfers == {}
    assert not FileRecords(task.desk.services).applies(replace(task.request, origin=LOCAL))


@pytest.mark.parametrize("moment", ["before", "after"])
def test_the_server_may_die_at_any_call(crabserver, task, moment):
    jobs = job("1", edm("1")), job("2", edm("2"))
    for call in range(11):
        task.table.files.clear()
        task.table.transfers.clear()
        crabserver.on({}, times=call)
        crabserver.on({}, **{moment: crabserver.die})
        assert isinstance(task.deliver(*jobs)["2"], Pending)
        crabserver.start()
        task.table.post_filetransfers(None, subresource="acquirePublication", asoworker="rucio")
        assert task.deliver(*jobs) == {}
        assert len(task.files("EDM", "POOLIN")) == 6
        task.table.post_filetransfers(None, subresource="acquirePublication", asoworker="schedd")
        offers = [(row["asoworker"], row["publication_state"]) for row in task.table.transfers.values()]
        assert offers == [("schedd", "ACQUIRED")] * 2
    for row in task.table.transfers.values():
        row["publication_state"] = "DONE"
    assert task.deliver(*jobs) == {}
    assert [row["publication_state"] for row in task.table.transfers.values()] == ["DONE"] * 2


def test_a_false_report_registers_nothing_and_harms_no_other_job(task):
    wrong_outputs = [
        {"lfn": "/store/user/other/Toy/v1/261214_091502/0000/out_1.root"},
        {"lfn": f"{FOLDER}/../../../../../other/out_1.root"},
        {"lfn": f"{FOLDER}/out_2.root"},
        {"lfn": f"{FOLDER}/h_1.root"},
        {"adler32": "0000abcd\n"},
        {"size": -1},
        {"cksum": 2**40},
        {"events": 10**11},
        {"pset_hash": "x/USER"},
        {"module_label": "a/b"},
        {"lumis": {5: [(3, 1)]}, "lumi_events": ()},
        {"lumi_events": (1,)},
    ]
    for false in (
        *(job("1", stored("notes_1", FileKind.OTHER), edm("1", **fields)) for fields in wrong_outputs),
        job("1", edm("1"), edm("1")),
        job("1", inputs=(InputFile(lfn=GIVEN[0], events=-1),)),
        job("1", lumis={-5: [(1, 1)]}),
    ):
        outcomes = task.deliver(false, job("2", edm("2")))
        assert [(job_id, type(outcome)) for job_id, outcome in outcomes.items()] == [("1", Lost)], false
    assert {row["jobid"] for row in task.table.files.values()} == {"2"}
    assert [row["job_id"] for row in task.table.transfers.values()] == ["2"]


def test_a_report_cannot_name_files_or_lumis_that_the_job_was_not_given(task):
    endless = {5: [(1, 2**32 - 1)]}
    inputs = tuple(InputFile(lfn=f"/store/user/other/{n}.root", events=1, lumis=endless) for n in range(500))
    assert task.deliver(job("1", inputs=inputs, lumis=endless, events=500)) == {}
    assert task.read() == [("data/", "1", 500, [1, 2, 3]), ("user/", "1", 0, [3, 4])]


def test_the_lumis_of_files_that_no_catalogue_knows_are_those_that_the_job_names(task):
    task.holds([replace(file, lumis={}) for file in FILES])
    by_file = (InputFile(lfn=GIVEN[0], events=1), InputFile(lfn=GIVEN[1], events=2, lumis={5: [(7, 7)]}))
    assert task.deliver(job("1"), job("2", lumis={5: [(2, 2)]}), job("1-3", inputs=by_file)) == {}
    assert [lumis for *_, lumis in task.read()] == [[], [], [2], [], [], [7]]


def test_skipped_input_is_in_no_row_and_not_among_the_files_of_a_finished_job(
    crabserver, task, tmp_path, monkeypatch
):
    monkeypatch.setattr(runtime_files, "files_to_run_a_job", lambda _: [])
    crabserver.cache_status = 503
    assert isinstance(task.deliver(job("1", edm("1"), skipped=GIVEN[1:]))["1"], Pending)
    crabserver.cache_status = None
    assert task.deliver(job("1", edm("1"), skipped=GIVEN[1:])) == {}
    assert task.deliver(job("2", skipped=GIVEN), job("1-3")) == {}
    # Part of lumi 3 is in the file that job 1 skipped. Job 2 needs some row, or the client breaks.
    assert task.read()[:2] == [("data/", "1", 0, [1, 2]), ("user/", "2", 0, [])]
    unpack_runtime_files(crabserver.object_of(task.name, "runtimefiles"), tmp_path)
    lists = [json.loads((tmp_path / f"job_input_file_list_{spec.id}.txt").read_text()) for spec in SPECS]
    assert lists == [[GIVEN[0]], [], [*GIVEN]]


def test_unread_input_is_a_warning_also_beside_failed_jobs(crabserver, task):
    task.desk.store.update(task.name, lambda record: replace(record, incomplete_jobs="1"))
    task.desk.end(task.name, Status.FAILED, "2 of 3 job(s) failed; 2 with: exit code 9", jobs_failed=True)
    task.desk.report()
    [warning] = crabserver.row(task.name)["tm_task_warnings"]
    assert warning.startswith("Finished job(s) 1 did not read all their input")


@pytest.mark.parametrize(
    "large",
    [
        job("1", edm("1", lumis={1: [(1, 200_001)]}, lumi_events=())),
        job("1", edm("1", size=10**11)),
        job("1", edm("1"), lumis={1: [(1, 200_001)]}),
    ],
)
def test_a_job_that_crabserver_cannot_record_fails_and_leaves_no_row(task, large):
    task.holds([replace(file, lumis={}) for file in FILES])
    outcomes = task.deliver(large, job("2", edm("2")))
    assert (list(outcomes), "crabserver cannot record" in outcomes["1"].reason) == (["1"], True)
    assert {row["jobid"] for row in task.table.files.values()} == {"2"}


def test_a_split_whose_lumis_crabserver_cannot_record_is_refused(task):
    request = replace(task.request, data=replace(task.request.data, events_per_lumi=1))
    files = [DataFile(lfn=name, lumis={1: [(1, 100_001)]}) for name in GIVEN]
    input_ = Input(request, Dataset(files=files))
    generating = JobSpec(id="7", first_run=1, first_lumi=1, first_event=1, events=200_001)
    check_split(
        request, input_, [replace(generating, events=200_000), JobSpec(id="1", files=GIVEN[:1]), PROBE]
    )
    check_split(replace(request, payload=replace(request.payload, edm_output_files=())), input_, [generating])
    with pytest.raises(Refuse, match=r"Job 7 would have 200,001 lumis.*eventsPerLumi"):
        check_split(request, input_, [generating])
    with pytest.raises(Refuse, match=r"Job 1 would have 200,002 lumis.*unitsPerJob\.$"):
        check_split(request, input_, [JobSpec(id="1", files=GIVEN)])


@pytest.mark.parametrize("facts", [{}, {"wall_s": 1, "report": "f" * 64}])
def test_a_job_whose_report_is_lost_is_handed_to_no_delivery(task, facts):
    services, waiting = task.desk.services, {"state": JobState.TRANSFERRING, "deliveries": ("file_records",)}
    before = services.store.nodes(task.name, [0])[0]
    sound = {"wall_s": 1, "report": task.artifacts.put(b"{}")}
    after = before | {
        job_id: replace(
            before[job_id], attempts=(Attempt(retry=0, exit_code=0, result="e" * 64, **its),), **waiting
        )
        for job_id, its in (("1", facts), ("2", sound))
    }

    def succeeded(record):
        return Write(
            with_jobs(record.with_round(0, deliveries=("file_records",)), 0, before, after), {0: after}
        )

    services.store.update(task.name, succeeded)
    Deliver().run(services, task.name)
    nodes = services.store.nodes(task.name, [0])[0]
    assert (nodes["1"].state, "its report" in nodes["1"].note) == (JobState.FAILED, True)
    assert {job_id for _, job_id, *_ in task.read()} == {"2"}


def test_an_error_for_one_job_holds_up_no_other(crabserver, task):
    crabserver.on({"jobid": "1"}, before=raising(execution_error()))
    crabserver.on({"jobid": "2", "outtype": "EDM"}, before=raising(RestError(400, 302, "Not this one")))
    outcomes = task.deliver(*(job(spec.id, edm(spec.id)) for spec in SPECS))
    assert (
        list(outcomes) == ["1", "2"] and "500" in outcomes["1"].note and "Not this one" in outcomes["2"].note
    )
    assert list(task.files("EDM")) == [f"{FOLDER}/out_1-3.root"]
    assert "Not this one" in task.record.warnings[-1]
    crabserver.broken_rules.pop()
    assert task.deliver(job("2", edm("2"))) == {} and len(task.table.transfers) == 2


def test_a_long_list_is_delivered_in_parts(task, monkeypatch):
    monkeypatch.setattr(deliveries, "_RUN_S", -1)
    outcomes = task.deliver(job("1", edm("1")), job("2", edm("2")))
    assert (list(outcomes), outcomes["2"].seconds, len(task.table.transfers)) == (["2"], 0, 1)


def test_a_task_that_an_earlier_release_took_gets_no_rows_for_some_of_its_jobs(crabserver, task):
    task.desk.store.update(task.name, lambda record: with_cursor(record, lists_files=False))
    assert "lists_files" not in task.record.frontend["body"], "as that release stored it"
    assert task.deliver(job("2", edm("2"))) == {}
    task.desk.report()
    assert (task.table.files, task.table.transfers, crabserver.row(task.name)["tm_publication"]) == (
        {},
        {},
        "F",
    )


def test_outputs_through_rucio_are_recorded_with_their_rules(task_with):
    task = task_with(tm_output_lfn="/store/user/rucio/testuser1/")
    transfer = DATASET.replace("/USER", "_TRANSFER.0123abcd/USER")
    rules = {transfer: Noted("a" * 32, 0), DATASET: Noted("b" * 32, 0)}
    ref = task.desk.services.artifacts.of(task.name).save(rules)
    task.desk.store.update(task.name, lambda record: replace(record, artifacts={ARTIFACT: ref}))
    lfn = f"{FOLDER.replace('/user/', '/user/rucio/')}/round1/out_1.root"

    assert task.deliver(job("1", edm("1", lfn=lfn, site="T2_XX_Near", temporary_lfn="/store/temp/x"))) == {}
    row = task.table.rows[task.name]
    named = [row[f"tm_{name}"] for name in ("transfer_container", "transfer_rule", "publish_rule")]
    assert named == [transfer, "a" * 32, "b" * 32] and row["tm_output_dataset"] == [DATASET]
    assert list(task.files("EDM")) == [lfn]
