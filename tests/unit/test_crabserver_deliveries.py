"""File records and publication, with real Redis and the strict stand-in."""

import hashlib

import pytest

from plugins.crabserver import deliveries
from plugins.crabserver.cursor import with_cursor
from plugins.crabserver.deliveries import FileRecords, Publication
from plugins.rucio_outputs.rules import ARTIFACT, Noted
from tests.support.crabserver.desk import Desk, record_named
from tests.support.crabserver.rules import RestError, execution_error
from worker.api import (
    LOCAL,
    Attempt,
    FileKind,
    InputFile,
    JobReport,
    JobSpec,
    Lost,
    OutputFile,
    Pending,
    Plan,
    Succeeded,
    replace,
)

pytest_plugins = ["tests.support.crabserver.fixtures"]

SITE, HASH = "T2_XX_Store", "5a" * 16
FOLDER = "/store/user/testuser1/Toy/v1/261214_091502/0000"
DATASET = f"/Toy/testuser1-v1-{HASH}/USER"
GIVEN = ("/store/data/a.root", "root://host//b.root")
SPECS = [JobSpec(id=job_id, files=GIVEN, lumis={5: [(1, 3)]}) for job_id in ("1", "2", "1-3")]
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
        plan = desk.services.artifacts.of(self.name).save(Plan(jobs=[*SPECS, PROBE]))
        desk.store.update(self.name, lambda record: record.with_round(0, plan=plan))
        self.request = desk.store.request(self.name)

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
        ("/store/user/dummy/InvalidLFN/", "1-3", 2, {}),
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
    rows = [
        (row["jobid"], row["events"], [*row["runlumi"].get(5, ())]) for row in task.files("POOLIN").values()
    ]
    assert rows == [("1", 0, [1, 2, 3]), ("1", 0, []), ("2", 4, [2]), ("2", 0, [])]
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


def test_a_report_cannot_flood_the_server_or_name_files_that_it_was_not_given(task):
    endless = {1: [(1, 2**32 - 1)]}
    inputs = tuple(InputFile(lfn=f"/store/user/other/{n}.root", events=1, lumis=endless) for n in range(500))
    assert task.deliver(job("1", edm("1", lumis=endless, lumi_events=()), inputs=inputs)) == {}
    rows = task.files("POOLIN", "EDM")
    assert (len(rows), sum(row["events"] for row in rows.values())) == (103, 500)
    assert all(lfn.startswith("/store/user/dummy/") and not row["runlumi"] for lfn, row in rows.items())
    assert ["200,000" in warning for warning in task.record.warnings] == [True, True]


def test_an_error_for_one_job_holds_up_no_other(crabserver, task):
    crabserver.on({"jobid": "1"}, before=raising(execution_error()))
    crabserver.on({"jobid": "2", "outtype": "EDM"}, before=raising(RestError(400, 302, "Not this one")))
    outcomes = task.deliver(*(job(spec.id, edm(spec.id)) for spec in SPECS))
    assert (list(outcomes), "500" in outcomes["1"].note) == (["1"], True)
    assert list(task.files("EDM")) == [f"{FOLDER}/out_1-3.root"]
    assert "Not this one" in task.record.warnings[-1]
    crabserver.broken_rules.pop()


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
