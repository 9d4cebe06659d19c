"""What the reference cases leave out: CRAB's faults, refusals, warnings and the summary."""

import gc
import json

import pytest

from tests.support.datasets import entry
from worker.api import SPLITTERS, DataRequest, Dataset, Payload, Settings, Submitter, TaskRequest
from worker.errors import Refuse
from worker.model.jobs import JobSpec
from worker.model.lumis import count, mask_from_crabserver
from worker.services import Services

FILES = [entry("a", [1, 2, 3], 300, block="/D#x"), entry("b", {1: [4], 2: [1, 2]}, 30, block="/D#y")]
BY_LUMI = {"splitting": "LumiBased", "units_per_job": 2}
BY_FILE = {"splitting": "FileBased", "units_per_job": 1}
MC = {"job_type": "PrivateMC", "splitting": "EventBased", "units_per_job": 10, "total_units": 25}


def work(task):
    return [(job.files, job.lumis) for job in task.jobs]


def test_jobs_have_ids_blocks_estimates_and_a_summary(task):
    split = task(FILES, splitting="lumibased", units_per_job=4)
    assert split.jobs == [
        JobSpec(id="1", files=("a", "b"), blocks=("/D#x", "/D#y"), lumis={1: [(1, 4)]}, events=310),
        JobSpec(id="2", files=("b",), blocks=("/D#y",), lumis={2: [(1, 2)]}, events=20),
    ]
    assert split.plan.summary == {
        **{"algo": "LumiBased", "total_jobs": 2},
        **{"total_lumis": 6, "min_lumis": 2, "avg_lumis": 3, "max_lumis": 4},
        **{"total_events": 330, "min_events": 20, "avg_events": 165, "max_events": 310},
        **{"total_files": 3, "min_files": 1, "avg_files": 1.5, "max_files": 2},
    }


def test_a_lumi_keeps_its_part_in_a_later_file_after_the_count_is_reached(task):
    split = task([entry("a", [1, 2, 3]), entry("b", [2, 4]), entry("c", [3, 5])], **BY_LUMI, total_units=2)
    assert work(split) == [(("a", "b"), {1: [(1, 2)]})]
    assert "spread over several files" in split.warnings


def test_lumi_0_is_not_joined_to_the_next_across_a_gap(task):
    assert work(task([entry("a", [0, 5])], **BY_LUMI)) == [(("a",), {1: [(0, 0), (5, 5)]})]


def skim(files, lumis, events):
    return [entry(f"f{run}", {run: range(1, lumis + 1)}, events) for run in range(1, files + 1)]


def test_lumis_with_a_fraction_of_an_event_add_up(task):
    aware = {"splitting": "EventAwareLumiBased", "units_per_job": 100}
    split = task(skim(200, 1000, 19), **aware)
    # 5263 lumis hold 99.997 events, so 38 jobs leave 6 lumis over.
    assert [count(job.lumis) for job in split.jobs] == [5263] * 38 + [6]
    assert {job.events for job in split.jobs[:-1]} == {100}
    for total_units, lumis in ((190, 10_000), (191, 10_053), (0.5, 100_000)):
        assert (
            task(skim(200, 1000, 19), **aware, total_units=total_units).plan.summary["total_lumis"] == lumis
        )


@pytest.mark.parametrize(
    ("events", "lumis_per_job"),
    [
        *[(10, 1000), (50, 200), (79, 126), (134, 74), (140, 71), (150, 66), (159, 62)],
        *[(80, 100), (133, 100), (160, 50), (250, 50), (260, 33)],  # as in WMCore
    ],
)
def test_events_per_lumi_are_rounded_unless_that_is_off_by_over_a_quarter(task, events, lumis_per_job):
    split = task(skim(20, 100, events), splitting="EventAwareLumiBased", units_per_job=100)
    assert count(split.jobs[0].lumis) == lumis_per_job


def test_splitting_by_events_that_nobody_counted_draws_a_warning(task):
    aware = {"splitting": "EventAwareLumiBased", "units_per_job": 1}
    assert "No selected file has any events" in task(skim(2, 5, 0), **aware).warnings
    assert task(skim(2, 5, 1), **aware).warnings == task(skim(2, 5, 0), **BY_LUMI).warnings == ""


@pytest.mark.parametrize("splitting", ["FileBased", "LumiBased", "EventAwareLumiBased", "Automatic"])
@pytest.mark.parametrize("total_units", [-1, -0.5, -100])
def test_negative_total_units_mean_everything(task, splitting, total_units):
    files = [*FILES, entry("nowhere", [9], sites=[])]
    split = task(files, splitting=splitting, units_per_job=200, total_units=total_units, partial_dataset=True)
    assert split.jobs == task(FILES, splitting=splitting, units_per_job=200).jobs
    assert split.report().missing == {1: [(1, 4), (9, 9)], 2: [(1, 2)]}


def test_user_files_keep_their_spelling_and_options_for_datasets_are_passed_over(task):
    names = ("/store/user/a.root", "file:b.root", "file:/eos/c.root", "root://host:1094//store/d.root?x=1")
    split = task(user_files=names, **BY_FILE, use_parent=True, blocks=("x",), secondary_dataset="/A/B/RAW")
    assert [(job.files, job.parents) for job in split.jobs] == [((name,), ()) for name in sorted(names)]
    for option in ("useParent", "inputBlocks", "secondaryInputDataset"):
        assert f"Data.{option} has no effect" in split.warnings


def test_a_fraction_of_user_files_is_that_fraction(task):
    split = task(user_files=("d", " c\r", "", "d", "b", "a"), **BY_FILE, total_units=0.5)
    assert [(job.files, job.sites) for job in split.jobs] == [(("c",), None), (("d",), None)]
    assert "repeats 1 name" in split.warnings


def test_a_mask_on_user_files_goes_whole_to_every_job(task):
    mask = {7: [(1, 3)], 9: [(5, 5)]}
    assert work(task(user_files=("a", "b"), **BY_FILE, lumi_mask=mask)) == [(("a",), mask), (("b",), mask)]
    assert task(user_files=("a",), **BY_FILE, run_ranges=((7, 7),)).jobs[0].lumis == {7: [(1, 268435455)]}


def test_run_ranges_apply_alone_and_on_top_of_the_mask(task):
    assert work(task(FILES, **BY_LUMI, run_ranges=((2, 2**32 - 1),))) == [(("b",), {2: [(1, 2)]})]
    both = task(FILES, **BY_FILE, run_ranges=((1, 1),), lumi_mask={1: [(3, 3)], 2: [(1, 1)]})
    assert work(both) == [(("a",), {1: [(3, 3)]})]


@pytest.mark.parametrize("splitting", ["FileBased", "LumiBased", "EventAwareLumiBased", "Automatic"])
def test_fifty_thousand_whole_runs_are_an_ordinary_mask(task, splitting):
    mask = mask_from_crabserver([str(run) for run in range(2, 50_002)], ["1,268435455"] * 50_000)
    assert work(task(FILES, splitting=splitting, units_per_job=200, lumi_mask=mask)) == [
        (("b",), {2: [(1, 2)]})
    ]


def test_spelt_out_jobs_need_no_splitting_but_obey_the_limit(task):
    jobs = (JobSpec(id="1"), JobSpec(id="2"))
    assert task(jobs=jobs).jobs == list(jobs)
    with pytest.raises(Refuse, match="2 jobs; the limit is 1"):
        task(jobs=jobs, settings={"limits": {"max_jobs": 1}})


@pytest.mark.parametrize(
    ("files", "fields", "reason"),
    [
        (FILES, {**BY_LUMI, "units_per_job": 0}, "unitsPerJob must be at least 1"),
        (FILES, {"splitting": "LumiBased"}, "needs Data.unitsPerJob: the lumis per job"),
        (FILES, {**BY_LUMI, "total_units": float("-inf")}, "totalUnits must be a count"),
        (FILES, {**BY_LUMI, "total_units": float("nan")}, "totalUnits must be a count"),
        (FILES, {**BY_LUMI, "total_units": 0.01}, "0.01 of the input's 6 lumis rounds to none"),
        (FILES, {**BY_FILE, "total_units": 0.1}, "0.1 of the input's 2 files rounds to none"),
        (FILES, {"splitting": "Lumi"}, "'Lumi' is not one of Automatic, EventAwareLumiBased"),
        (FILES, {**MC, "job_type": "Analysis"}, "EventBased is for PrivateMC tasks"),
        (FILES, MC, "PrivateMC task has no input"),
        (FILES, {**BY_LUMI, "lumi_mask": {7: [(1, 2)], 8: [(1, 2)]}}, r"run\(s\) 7-8, but the input .* 1-2"),
        (FILES, {**BY_FILE, "lumi_mask": {1: [(8, 9)]}}, "the mask has lumis 8-9 and the input has 1-4"),
        (FILES, {**BY_LUMI, "lumi_mask": {1: [(1, 2)]}, "run_ranges": ((2, 3),)}, "runRange has none"),
        (FILES, {**BY_LUMI, "blocks": ("x", "z")}, "inputBlocks names blocks .*: z"),
        (FILES, {**BY_LUMI, "user_files": ("a", "z")}, "userInputFiles names files .*: z"),
        (FILES, {**BY_LUMI, "use_parent": True}, "no jobs.*without parents"),
        (FILES, {"units_per_job": 10}, "minutes per job: at least 180, not 10"),
        (FILES, {"lumi_mask": {7: [(1, 2)]}}, "The task has no jobs"),
        ([entry("a", {})], BY_LUMI, "none of the input files has lumis"),
        (None, BY_FILE, "needs input"),
        (None, {"user_files": ("a",)}, 'set Data.splitting = "FileBased"'),
        (None, {**BY_FILE, "user_files": (" ",)}, "only blank names"),
        (None, {**BY_FILE, "user_files": ("a",), "run_ranges": ((1, 2**31),)}, "the limit is 1,000,000"),
        (None, {"dataset": "/A/B/C"}, "this service has no DBS"),
        (None, {"job_type": "PrivateMC"}, "with JobType.pluginName PrivateMC, use EventBased"),
        (None, {**MC, "total_units": 0.5}, "needs Data.totalUnits"),
        (None, {**MC, "total_units": -1}, "needs Data.totalUnits"),
        (None, {**MC, "events_per_lumi": 0}, "eventsPerLumi must be at least 1"),
        (None, {**MC, "total_units": 1e18}, "100,000,000,000,000,000 jobs; the limit is 100,000"),
        (None, {**MC, "units_per_job": 2**33, "total_units": 2**33}, "one job can number at most"),
        (
            None,
            {**MC, "units_per_job": 2**31, "total_units": 2**33, "events_per_lumi": 1},
            "Raise eventsPerLumi",
        ),
    ],
)
def test_a_refusal_gives_its_reason(task, files, fields, reason):
    with pytest.raises(Refuse, match=reason):
        task(files, **fields)


def test_a_task_from_crabserver_must_fit_one_dag():
    data, payload = (
        DataRequest(splitting="EventBased", units_per_job=1, total_units=10_001),
        Payload(job_type="PrivateMC"),
    )
    request = TaskRequest(name="t", user=Submitter(name="u"), data=data, payload=payload, origin="crabserver")
    with pytest.raises(Refuse, match="10,001 jobs; the limit is 10,000"):
        Services(Settings(), offline=True).plugin(SPLITTERS, "EventBased").split(request, Dataset())


def test_blocks_that_can_run_nowhere_are_named_and_reported_missing(task):
    places = {"lost": [], "banned": ["T2_A"], "unwanted": ["T2_B"], "good": ["T2_A", "T2_C"]}
    files = [entry(name, [n], block=f"/D#{name}", sites=at) for n, (name, at) in enumerate(places.items(), 1)]
    rules = {"settings": {"sites": {"banned": ["T2_A"]}}, "sites": {"blacklist": ("T2_B",)}}
    split = task(files, **BY_LUMI, **rules, partial_dataset=True)
    assert [(job.files, job.sites) for job in split.jobs] == [(("good",), ("T2_A", "T2_C"))]
    assert "/D#banned, /D#lost, /D#unwanted" in split.warnings
    assert "T2_A: it is in the global blacklist; T2_B: it is in the blacklist" in split.warnings
    split.end("1")
    assert split.report().missing == {1: [(1, 3)]}
    assert task(files[1:], **BY_FILE, **rules, ignore_locality=True).plan.summary["total_jobs"] == 3
    with pytest.raises(Refuse, match=r"no jobs.*3 block.*can run nowhere"):
        task(files[:3], **BY_LUMI, **rules)


def test_a_catalogue_is_narrowed_by_blocks_files_and_parents(task):
    assert work(task(FILES, **BY_FILE, blocks=("y",))) == work(task(FILES, **BY_FILE, user_files=("b",)))
    assert work(task(FILES, **BY_FILE, blocks=("/D#y",))) == [(("b",), {})]
    files = [entry("a", [1], parents=["p", "q"]), entry("b", [2], parents=["q"]), entry("c", [3])]
    split = task(files, **BY_LUMI, use_parent=True, partial_dataset=True)
    assert [(job.files, job.parents) for job in split.jobs] == [(("a", "b"), ("p", "q"))]
    assert "Skipped 1 file(s) without parents" in split.warnings
    assert task(files, **BY_LUMI).jobs[0].parents == ()


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + json.dumps(FILES, indent=1).replace("\n", "\r\n") + "\r\n\r\n",
        json.dumps({"name": "x", "files": FILES}),
        json.dumps([{key.upper(): value for key, value in file.items()} for file in FILES]),
        json.dumps(FILES).replace("[1, 2, 3]", '[3, "1", 2.0, 2]').replace("300", "3e2"),
        json.dumps(FILES).replace("[1, 2, 3]", '[3, "1", 2]').replace("lfn", "LFN"),
        json.dumps(FILES).replace('"1": [1, 2, 3]', '"01": [1, 2, 3]'),
    ],
)
def test_a_catalogue_is_read_as_people_save_it(task, text):
    assert task(text.encode(), **BY_LUMI).dataset == task(FILES, **BY_LUMI).dataset


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "It is a JSON list"),
        (b'[\n{"lfn": "a"},\n]', r"trailing comma.*\(line 3\)"),
        (b"[]", "lists no files"),
        (b'["a.root"]', "file 1: Expected a table"),
        (b'[{"lfn": "\xff"}]', "file 1"),
        ([FILES[0], {"events": 1}], "file 2.*lfn"),
        ([{"lfn": "a", "site": ["T2_A"]}], "Unknown key site. Did you mean sites"),
        ([{"lfn": "a", "sites": ["T2_A,T2_B"]}], "file 1: sites"),
        ([entry("a", [1], -5)], "file 1: events"),
        ([entry("a", [[1, 5]])], "file 1: lumis"),
        ([entry("a", {"x": [1]})], "file 1.*lumis"),
        ([FILES[0], FILES[0]], "more than once: a"),
    ],
)
def test_a_bad_catalogue_is_refused_with_the_cause(task, content, cause):
    with pytest.raises(Refuse, match=f"^Data.catalog.*{cause}"):
        task(content, **BY_LUMI)


def test_splitting_leaves_the_garbage_collector_as_it_was(task):
    frozen = gc.get_freeze_count()
    task(FILES, **BY_LUMI)
    with pytest.raises(Refuse):
        task(FILES, **BY_LUMI, run_ranges=((9, 9),))
    assert (gc.isenabled(), gc.get_freeze_count()) == (True, frozen)
