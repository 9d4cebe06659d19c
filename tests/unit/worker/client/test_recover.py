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
