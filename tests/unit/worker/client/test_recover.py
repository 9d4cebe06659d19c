"""`recover` makes a task of exactly what is missing, once."""

import json

import pytest

from tests.support.service import EXAMPLES
from worker.api import lumis

LUMI_BASED = EXAMPLES / "lumi_based/task.toml"


def jobs_of(desk, name):
    return desk.planned(name)[1][0].jobs


@pytest.mark.parametrize(
    "overrides",
    [{}, {"Data.totalUnits": 25}, {"Data.splitting": "EventAwareLumiBased", "Data.unitsPerJob": 1000}],
)
def test_lumis_that_are_missing_are_split_anew(desk, overrides):
    old = desk.client.submit(LUMI_BASED, overrides)
    _, second, third, *rest = jobs_of(desk, old)
    run, [(lumi, _), *_] = next(iter(third.lumis.items()))
    desk.play(old, 0, 3, {"lumis": {run: [(lumi, lumi)]}}, *[0] * len(rest))
    missing = lumis.difference(lumis.union([second.lumis, third.lumis]), {run: [(lumi, lumi)]})
    failed = desk("report", old, "--recovery", "failed", "--outputdir", "r", "--json").json["missing"]
    assert failed == json.loads(json.dumps(second.lumis))

    new = desk("recover", old, "--unitsperjob", 1, "--maxmemory", 900).out.strip()
    assert new.endswith("_crab_lumi_based_recover")
    assert lumis.union(job.lumis for job in jobs_of(desk, new)) == missing
    assert len(jobs_of(desk, new)) == lumis.count(missing)
    request = desk.store.request(new)
    assert request.resources.memory_mb == 900
    assert desk.services.artifacts.of(new).get(request.sandbox) == desk.services.artifacts.of(old).get(
        request.sandbox
    )
    for verb in ("recover", "resubmit"):
        assert f"already recovered as {new}" in desk(verb, old, status=2).err
    assert len(desk.client.tasks()) == 2


def test_files_are_recovered_whole_and_none_that_is_done(desk):
    # The first two files share a lumi.
    old = desk.client.submit(LUMI_BASED, {"Data.splitting": "FileBased", "Data.unitsPerJob": 1})
    lost = jobs_of(desk, old)[1]
    [again] = jobs_of(desk, desk.client.recover(desk.play(old, 0, 3, 0, 0)))
    assert (again.files, again.lumis) == (lost.files, lost.lumis)

    data = {"splitting": "FileBased", "totalUnits": 3, "userInputFiles": [f"/store/{n}.root" for n in "abcd"]}
    old = desk.play(desk.submit("listed", JobType={"pluginName": "Analysis"}, Data=data), 3, 0, 3)
    assert [job.files for job in jobs_of(desk, desk.client.recover(old))] == [
        ("/store/a.root",),
        ("/store/c.root",),
    ]


def test_generated_events_and_spelt_out_jobs_keep_their_numbers(desk):
    (desk.folder / "scan.jdl").write_text(
        'Executable = "echo"; Arguments = "%s"; Parameters = {"a", "b", "c"};'
    )
    for old in (desk.submit("mc", jobs=3), desk.client.submit("scan.jdl")):
        before = jobs_of(desk, old)
        desk.play(old, 0, 3, 3)
        assert "unitsPerJob cannot be changed" in desk("recover", old, "--unitsperjob", 2, status=2).err
        new = desk.client.recover(old)
        assert jobs_of(desk, new) == before[1:]
        assert jobs_of(desk, desk.client.recover(desk.play(new, 0, 3))) == before[2:]


def test_automatic_splitting_that_got_no_further_than_its_probes_starts_again(desk):
    old = desk.client.submit(
        LUMI_BASED, {"Data.splitting": "Automatic", "Data.unitsPerJob": 200, "Data.totalUnits": 9}
    )
    desk.play(old, *[3] * len(jobs_of(desk, old)))
    assert "has no ranges" in desk("getlog", old, "--jobids", "1-2", status=2).err
    assert "log 0-1" in desk("getlog", old, "--jobids", "0-1").out
    assert desk.store.request(desk.client.recover(old)).data == desk.store.request(old).data


def test_what_has_no_meaning_is_refused_and_changes_nothing(desk):
    running, done, failed = desk.submit("a"), desk.play(desk.submit("b"), 0), desk.play(desk.submit("c"), 3)
    assert "has not ended" in desk("recover", running, status=2).err
    assert "has done all its work" in desk("recover", done, status=2).err
    assert "above the limit" in desk("recover", failed, "--maxmemory", 99999, status=2).err
    assert len(desk.client.tasks()) == 3
    desk("resubmit", failed)


def with_lumis(desk, per_job, **data):
    """Files a to d. Lumi 2 lies partly in a, and partly in b."""
    held = {"a": [1, 2], "b": [2, 3], "c": [4], "d": [5]}
    catalog = [{"lfn": f"/store/{name}.root", "lumis": {"7": held[name]}} for name in held]
    (desk.folder / "c.json").write_text(json.dumps(catalog))
    data = {"splitting": "FileBased", "unitsPerJob": per_job, "totalUnits": -1, **data}
    return desk.submit("t", JobType={"pluginName": "Analysis"}, Data={"catalog": "../c.json", **data})


def test_excluded_files_are_reported_apart_and_stay_out_of_a_recovery(desk):
    old = desk.play(with_lumis(desk, 1, excludeFiles=["b.root"]), 0, 3, 0)
    report = desk("report", old, "--json").json
    assert (report["missing_files"], report["excluded_files"]) == (["/store/c.root"], ["/store/b.root"])
    assert (report["processed"], report["excluded"]) == ({"7": [[1, 1], [5, 5]]}, {"7": [[2, 3]]})
    assert (desk.folder / "excludedFiles.txt").read_text() == "/store/b.root\n"
    said = desk("recover", old)
    assert said.err.count("Warning") == said.err.count("No worker")
    desk.play(said.out.strip(), 0)
    assert desk("outputs", old).out.endswith("Excluded: 2 lumi(s) of 1 file(s) (/store/b.root).\n")


@pytest.mark.parametrize(("splitting", "per_job"), [("FileBased", 3), ("LumiBased", 4)])
def test_a_recovery_does_the_rest_of_a_job_without_its_bad_file(desk, splitting, per_job):
    old = desk.play(with_lumis(desk, per_job, splitting=splitting), 3, 0)
    new = desk("recover", old, "--excludeFiles", "b.root", "--unitsperjob", 9).out.strip()
    assert [job.files for job in jobs_of(desk, new)] == [("/store/a.root", "/store/c.root")]
    last = desk.client.recover(desk.play(new, 3))
    assert [job.files for job in jobs_of(desk, last)] == [("/store/a.root", "/store/c.root")]
    desk.play(last, 0)
    found = desk("outputs", old, "--json").json
    assert (found["complete"], found["missing"], found["excluded"]) == (True, [], ["/store/b.root"])


def test_the_data_is_whole_at_once_if_all_that_is_missing_is_excluded(desk):
    old = desk.play(with_lumis(desk, 2), {"skipped": ["/store/b.root"]}, 0)
    for wrong in ("a.root", "typo.root"):
        assert (
            "fits none of the files that are missing" in desk("recover", old, "--excl", wrong, status=2).err
        )
    desk("report", old)
    said = desk("recover", old, "--excludefiles", "missingFiles.txt,a.root", "--wait")
    assert "/store/a.root stays in the outputs" in said.err and "needs no job" in said.err
    new = desk.client.status(said.out.strip())
    assert (new.status, new.jobs, new.complete) == ("COMPLETED", {}, True)
    ledger = desk.client.status(old).ledger
    assert ledger.complete and desk.client.report(old).excluded_files == ["/store/b.root"]
    assert [source.file for source in ledger.shares(ledger.tasks[0])["1"]] == ["/store/a.root"]
    assert len(desk.client.fetch(old, "out").files) == 2
    assert desk.client.resubmit(old, "1", force=True) == ("1",)


def test_a_recovery_cannot_exclude_all_the_input(desk):
    old = desk.play(with_lumis(desk, 4), 3)
    assert "leaves out all" in desk("recover", old, "--excludefiles", "*.root", status=2).err
