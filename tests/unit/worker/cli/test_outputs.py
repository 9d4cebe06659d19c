"""A task and its recoveries are one piece of work, for `outputs`, `report` and `getoutput`."""

import json
import zlib
from functools import partial

import pytest

from tests.support.desk import packed
from worker.api import Client, JobState, replace
from worker.client.fetch import move_earlier_run_aside, note_run
from worker.contracts.storage import Write

FILES = [f"/store/d/{name}.root" for name in "abc"]


def by_files(desk, request="a", per_job=1, **data):
    data = {
        "splitting": "FileBased",
        "unitsPerJob": per_job,
        "totalUnits": -1,
        "userInputFiles": FILES,
        **data,
    }
    return desk.submit(request, JobType={"pluginName": "Analysis"}, Data=data)


def wrote(job, text):
    return {"files": {f"outputs/out_{job}.txt": text}}


def texts(folder):
    return sorted(path.read_text() for path in folder.rglob("*") if path.is_file())


@pytest.fixture(params=["abc", "xxx"], ids=["different contents", "equal contents"])
def family(request, desk):
    """Job 2 of three has failed, and job 1 of the recovery has done its work."""
    a, b, c = request.param
    first = desk.play(by_files(desk), wrote(1, a), {"exit_code": 3, **wrote(2, "half")}, wrote(3, c))
    return first, desk.play(desk.client.recover(first), wrote(1, b)), [a, b, c]


def test_outputs_lists_each_with_its_inputs_and_ends_with_what_is_missing(desk):
    name = desk.play(by_files(desk, per_job=2), {"skipped": FILES[1:2], "events": 9, **wrote(1, "one")}, 3)
    found = desk("outputs", name, "--json", status=1).json
    assert found["complete"] is False
    assert [(part["file"], part["job"]) for part in found["missing"]] == [(FILES[1], "1"), (FILES[2], "2")]
    assert found["outputs"] == [
        {
            **{"task": name, "job": "1", "name": "out_1.txt", "location": "artifact store", "size": 3},
            **{"adler32": f"{zlib.adler32(b'one'):08x}", "events": 9, "lumis": {}, "inputs": FILES[:1]},
            "version": 1,
            "merged": [],
        }
    ]
    for verb, status in (("outputs", 1), ("status", 0), ("report", 0), ("getoutput", 0)):
        assert f"Missing: 2 file(s) ({FILES[1]}, {FILES[2]})" in desk(verb, name, status=status).out


def test_the_first_task_covers_its_recovery(desk, family):
    first, recovery, _ = family
    found = desk("outputs", first, "--json").json
    assert (found["complete"], found["missing"]) == (True, [])
    assert sorted((file["inputs"], file["name"]) for file in found["outputs"]) == [
        ([FILES[0]], "out_1.txt"),
        ([FILES[1]], "out_1_recover1.txt"),
        ([FILES[2]], "out_3.txt"),
    ]
    assert [file.name for file in desk.client.outputs(recovery).outputs] == ["out_1_recover1.txt"]
    report = desk("report", first, "--json").json
    assert (report["missing_files"], report["recoveries"], report["complete"]) == ([], [recovery], True)
    assert "The data is whole" in desk("status", first).out


@pytest.mark.parametrize(
    "habit",
    [
        ["FIRST"],
        ["FIRST", "FIRST RECOVERY"],
        ["FIRST RECOVERY", "FIRST"],
        ["FIRST --jobids 3", "RECOVERY", "FIRST"],
        ["RECOVERY", "FIRST", "RECOVERY"],
        ["--user alice"],
        ["RECOVERY", "--user alice", "FIRST --quantity 1"],
        ["--user alice", "RECOVERY"],
    ],
    ids=" then ".join,
)
def test_however_they_are_fetched_the_folder_holds_each_output_once(desk, family, habit):
    first, recovery, contents = family
    for words in habit:
        desk(
            "getoutput", *words.replace("FIRST", first).replace("RECOVERY", recovery).split(), "--out", "out"
        )
    assert texts(desk.folder / "out") == contents


def test_a_folder_where_the_two_were_fetched_apart_is_put_in_order(desk, family):
    first, recovery, (a, b, c) = family
    out = desk.folder / "out"
    for name, text in {
        "out_1.txt": a,
        "out_2.txt": "half",
        f"{recovery}/out_1.txt": b,
        "notes": "mine",
    }.items():
        path = out / name.replace(":", "_")
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    assert "Removed out/out_2.txt" in desk("getoutput", first, "--out", "out").err
    assert texts(out) == sorted([a, b, c, "mine"])


def test_equal_files_of_two_tasks_are_both_kept(desk):
    for request in "ab":
        desk("getoutput", desk.play(desk.submit(request), wrote(1, "same")), "--out", "out")
    assert texts(desk.folder / "out") == ["same", "same"]


def test_an_output_that_is_gone_fails_its_job_and_leaves_the_folder(desk):
    name = desk.play(by_files(desk), *(wrote(job, f"text {job}") for job in (1, 2, 3)))
    desk("getoutput", name, "--out", "out")
    assert desk("outputs", name, "--verify").out.endswith("the outputs hold 3 file(s), each once.\n")
    stored = desk.folder / "home/artifacts" / name / desk.client.status(name).jobs["2"].last_attempt.result
    stored.write_bytes(packed({"outputs/out_2.txt": "text X"}))

    said = desk("outputs", name, "--verify", "--json", status=1)
    assert [part["file"] for part in said.json["missing"]] == FILES[1:2] and "Job 2 of" in said.err
    view = desk.client.status(name)
    assert (view.status, view.record.counts) == ("FAILED", {"finished": 2, "failed": 1})
    desk("getoutput", name, "--out", "out")
    assert texts(desk.folder / "out") == ["text 1", "text 3"]
    assert desk.client.resubmit(name) == ("2",)


def test_a_recovery_takes_a_skipped_file_and_no_job_whose_lumis_mean_nothing(desk):
    catalog = [{"lfn": name, "events": 5, "lumis": {"380001": [n]}} for n, name in enumerate(FILES, 1)]
    (desk.folder / "catalog.json").write_text(json.dumps(catalog))
    data = {"catalog": str(desk.folder / "catalog.json"), "totalUnits": -1}
    nano = {"lumis": {1: [(1, 1)]}, "events": 4}
    for splitting, per_job, endings in (
        ("LumiBased", 1, (nano, 3, nano)),
        ("FileBased", 3, [{"skipped": FILES[1:2]}]),
    ):
        data |= {"splitting": splitting, "unitsPerJob": per_job}
        old = desk.play(desk.submit(splitting, JobType={"pluginName": "Analysis"}, Data=data), *endings)
        assert [job.files for job in desk.planned(desk.client.recover(old))[1][0].jobs] == [(FILES[1],)]


def test_a_recovery_of_generated_events_has_a_report_and_counts_for_the_first(desk):
    first = desk.play(desk.submit("mc", jobs=3), 0, 3, 0)
    recovery = desk.play(desk.client.recover(first), 0)
    assert desk.client.report(recovery).processed == {1: [(2, 2)]}
    report = desk.client.report(first)
    assert (report.processed, report.missing) == ({1: [(1, 3)]}, {})


def test_what_a_deleted_recovery_did_is_not_counted(desk, family):
    first, recovery, _ = family
    assert desk.store.delete(desk.store.get(recovery))  # as 9e53611 could, apart from the first task
    assert f"{recovery} has been deleted" in desk("outputs", first, status=1).out
    assert recovery in desk("recover", first, status=2).err


def test_a_job_that_may_have_stored_its_outputs_is_rerun_and_not_recovered(desk):
    name = desk.submit("a", jobs=2, Site={"storageSite": "T2_XX_A"}, JobType={"outputFiles": ["o.txt"]})
    desk.play(name, 0, 50117)
    assert f"taskworker resubmit {name} --jobids 2" in desk("recover", name, status=2).err


def test_a_completed_task_whose_report_never_arrived_can_be_resubmitted(desk):
    name = desk.play(by_files(desk), 0, {"report": None}, 0)
    assert f"Missing: 1 file(s) ({FILES[1]})" in desk("status", name).out
    assert desk.client.resubmit(name) == ("2",)


def test_all_the_names_at_a_storage_site_are_printed(desk):
    lfns = [f"/store/user/alice/t/0000/{'x' * 30}{number}_1.root" for number in range(80)]
    outputs = [
        {"kind": "other", "lfn": lfn, "size": 1, "adler32": "0" * 8, "site": "T2_XX_A"} for lfn in lfns
    ]
    name = desk.play(desk.submit("a"), {"files": {}, "outputs": outputs})
    assert desk("getoutput", name, "--dump").out.split() == lfns


def test_the_old_output_leaves_the_folder_when_its_job_runs_again(desk):
    name = desk.play(by_files(desk), *(wrote(job, f"text {job}") for job in (1, 2, 3)))
    desk("getoutput", name, "--out", "out")
    nodes = desk.store.nodes(name, [0])[0]
    nodes["2"] = replace(nodes["2"], state=JobState.RUNNING)
    desk.store.update(name, lambda record: Write(record, {0: nodes}))
    desk("getoutput", name, "--out", "out", "--jobids", 1)
    assert texts(desk.folder / "out") == ["text 1", "text 3"]


def test_a_changed_file_that_no_longer_counts_is_left_and_named(desk):
    name = desk.play(by_files(desk), *(wrote(job, f"text {job}") for job in (1, 2, 3)))
    desk("getoutput", name, "--out", "out")
    (desk.folder / "out/out_2.txt").write_text("edited")
    (desk.folder / "home/artifacts" / name / desk.client.status(name).jobs["2"].last_attempt.result).unlink()
    desk("outputs", name, "--verify", status=1)
    desk.play(desk.client.recover(name), wrote(1, "text 2"))
    said = desk("getoutput", name, "--out", "out", status=1)
    assert "out/out_2.txt no longer counts" in said.err and "is whole" not in said.out
    assert "edited" in texts(desk.folder / "out")
    found = desk("getoutput", name, "--out", "out", "--json", status=1).json
    assert found["changed"] == ["out/out_2.txt"] and "damaged" not in found


def test_a_recoverys_outputs_make_way_for_the_next_run_too(desk, family):
    first, recovery, _ = family
    out, home = desk.folder / "out", desk.folder / "home"
    note_run(out, home, first, desk.client.fetch(first, out, "1,3").files)
    desk.client.fetch(recovery, out)
    assert len(texts(move_earlier_run_aside(out, home))) == 3


def test_getoutput_judges_the_data_by_the_ledger_that_it_fetched_from(desk, monkeypatch):
    name = desk.play(by_files(desk), wrote(1, "a"), 3, wrote(3, "c"))
    fetch = Client.fetch

    def and_then_the_last_job_finishes(*arguments, **options):
        fetched = fetch(*arguments, **options)
        desk.play(desk.client.recover(name), wrote(1, "b"))
        return fetched

    monkeypatch.setattr(Client, "fetch", and_then_the_last_job_finishes)
    said = desk("getoutput", name, "--out", "out").out
    assert texts(desk.folder / "out") == ["a", "c"] and "2 of 3 job(s)" in said and "is not whole" in said


def test_the_json_of_status_says_whether_the_data_is_whole(desk):
    def said():
        found = desk("status", name, "--json").json
        return found["status"], found["complete"], found["verdict"].partition(".")[0].partition(":")[0]

    name = by_files(desk)
    assert said() == ("NEW", None, "")
    desk.play(name, 0, 3, 0)
    assert said() == ("FAILED", False, "The data is not whole")
    desk.play(desk.client.recover(name), 0)
    assert said() == ("FAILED", True, "The data is whole")
    (desk.folder / "home/artifacts" / name / desk.store.require(name).rounds[0].plan).unlink()
    assert said() == ("FAILED", None, "Whether the data is whole cannot be told")


def test_a_recovery_advises_fetching_the_first_task(desk, family):
    first, recovery, _ = family
    assert ["getoutput", first, "--out", "results/a"] in desk("status", recovery).advice
    assert f"only this recovery's part of {first}" in desk("outputs", recovery).out


def test_status_and_outputs_say_when_rucio_may_delete_the_files(desk, family):
    first, recovery, _ = family
    assert "Rucio" not in desk("outputs", first).out
    for name, days in ((first, 365), (recovery, 366)):
        desk.store.update(name, partial(replace, output_rules={f"rule{days}": days * 86400}))
    assert "until 1971-01-01" in " ".join(desk("status", first).out.split())
    assert desk("status", first, "--json").json["output_rules"] == {"rule365": 365 * 86400}
    shown = desk("outputs", first).out
    assert all(text in shown for text in ("until 1971-01-01", "until 1971-01-02", "SECONDS rule366`"))
