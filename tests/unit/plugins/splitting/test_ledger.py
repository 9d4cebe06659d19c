"""What the ledger credits a job with, and the jobs that it makes of what is missing."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.datasets import OfflineTask, entry, expanded, offline_services
from worker.api import JobState
from worker.model import work as works
from worker.model.gaps import jobs_for, request_for_missing
from worker.model.lumis import overlap, union

A, B, C = (f"/store/d/{name}.root" for name in "abc")
THREE = [entry(A, {7: [1, 2]}), entry(B, {7: [3, 4]}), entry(C, {7: [5, 6]})]
BY_FOUR_LUMIS = {"splitting": "LumiBased", "units_per_job": 4}


def units(work):
    return sorted((source.file, *lumi) for source, lumis in work.items() for lumi in expanded(lumis))


@pytest.mark.parametrize(
    ("said", "missing"),
    [
        ({}, []),
        ({"skipped": [B]}, [(B, 7, 3), (B, 7, 4)]),
        ({"lumis": {7: [(1, 3)]}, "events": 5}, [(B, 7, 4)]),
        ({"inputs": [{"lfn": A}]}, [(B, 7, 3), (B, 7, 4)]),
        ({"lumis": {}, "events": 0}, [(A, 7, 1), (A, 7, 2), (B, 7, 3), (B, 7, 4)]),
        ({"lumis": {1: [(1, 1)]}, "events": 200}, []),
        ({"lumis": {}, "events": 200}, []),
        ({"inputs": [{"lfn": "made-by-an-earlier-step.root"}]}, []),
        ({"lumis": {7: [(1, 1)]}, "inputs": [{"lfn": A, "events": 100}, {"lfn": B, "events": 100}]}, []),
    ],
    ids=[
        "nothing said",
        "a skipped file",
        "fewer lumis",
        "a file never opened",
        "nothing read",
        "lumis that were not given",
        "events without lumis",
        "inputs that were not given",
        "every event of each file",
    ],
)
def test_a_job_is_credited_with_what_it_read(task, said, missing):
    split = task(THREE, splitting="FileBased", units_per_job=2)
    split.end("1", **said)
    split.end("2")
    ledger = split.ledger()
    assert (units(ledger.missing), ledger.complete) == (missing, not missing)


def test_a_file_that_a_report_does_not_mention_is_in_doubt_and_a_skipped_one_is_not(task):
    split = task([*THREE, entry("/store/d/d.root", {7: [9]})], splitting="FileBased", units_per_job=2)
    split.end("1", inputs=[{"lfn": B}], lumis={7: [(3, 4)]})
    split.end("2", inputs=[{"lfn": C}], skipped=["/store/d/d.root"])
    assert [attempt.is_in_doubt for attempt in split.ledger().accepted] == [True, False]


def test_skipped_files_are_missing_also_where_no_lumi_is_known(task):
    files = tuple(f"/store/{name}.root" for name in "abcd")
    split = task(user_files=files, splitting="FileBased", units_per_job=2)
    split.end("1", skipped=[files[1]], events=100)
    split.end("2", skipped=files[2:], events=0)
    report = split.report()
    assert (report.missing_files, report.events, report.complete) == (list(files[1:]), 100, False)
    assert "Missing: 3 file(s)" in report.verdict


@pytest.mark.parametrize("without", [{"report": None}, {"result": None}, {"report": "0" * 64}])
def test_a_finished_job_without_its_report_or_result_gets_no_credit(task, without):
    split = task(THREE, splitting="FileBased", units_per_job=2)
    split.end("1")
    split.end("2", **without)
    ledger = split.ledger()
    assert list(ledger.tasks[0].lost) == ["2"] and works.files_of(ledger.missing) == [C]


def test_a_job_that_ignores_its_mask_doubles_the_lumis_of_another(task):
    split = task(THREE[:1], splitting="LumiBased", units_per_job=1)
    split.end("1", lumis={7: [(1, 2)]})
    split.end("2", lumis={7: [(2, 2)]})
    ledger = split.ledger()
    assert (units(ledger.doubled), ledger.complete) == ([(A, 7, 2)], False)
    assert ledger.jobs_beyond_their_mask(ledger.tasks[0]) == ["1"]


@pytest.mark.parametrize(
    "source", [{"files": THREE[:1]}, {"user_files": (A,)}], ids=["known", "unknown lumis"]
)
def test_a_job_that_reads_lumis_outside_the_tasks_mask_spoils_the_data(task, source):
    split = task(**source, splitting="FileBased", units_per_job=1, lumi_mask={7: [(2, 2)]})
    split.end("1", lumis={7: [(1, 2)]})
    ledger = split.ledger()
    assert (units(ledger.unselected), ledger.complete) == ([(A, 7, 1)], False)


def test_a_job_that_says_it_has_read_nothing_gets_no_credit_for_files_of_unknown_lumis(task):
    split = task(user_files=(A, B), splitting="FileBased", units_per_job=2)
    split.end("1", lumis={}, events=0)
    assert split.report().missing_files == [A, B]


@pytest.mark.parametrize("splitting", [{"splitting": "FileBased", "units_per_job": 2}, BY_FOUR_LUMIS])
def test_a_script_that_counts_too_few_events_and_does_not_say_which_is_not_counted(task, splitting):
    split = task(THREE, **splitting)
    split.end("1", events=100, returned=[])
    split.end("2", events=100, returned=[])
    ledger = split.ledger()
    assert works.files_of(ledger.missing) == [A, B] and [*ledger.tasks[0].lost] == ["1"]
    assert "counts 100 events, and its input has at least 200" in ledger.tasks[0].lost["1"]


@pytest.mark.parametrize(
    ("counts", "lost"),
    [
        ((150, 150), []),
        ((120, 180), []),
        ((150, 100), ["1", "2"]),
        ((200, 200), ["1", "2"]),
    ],
    ids=["as estimated", "uneven lumis", "a part left out", "the mask ignored"],
)
def test_jobs_that_share_a_file_must_count_its_events_between_them(task, counts, lost):
    split = task([*THREE, entry("/store/d/d.root", {7: [7, 8, 9]})], splitting="LumiBased", units_per_job=3)
    for job_id, events in zip("123", (*counts, 100), strict=True):
        split.end(job_id, events=events, returned=[])
    ledger = split.ledger()
    assert ([*ledger.tasks[0].lost], ledger.complete) == (lost, not lost)
    assert all("--send-files" in why for why in ledger.tasks[0].lost.values())


def test_a_file_that_is_read_only_in_part_sets_no_least_count(task):
    split = task(THREE, splitting="LumiBased", units_per_job=3)
    split.end("1", events=100, returned=[])
    split.end("2", JobState.FAILED)
    assert [*split.ledger().tasks[0].accepted] == ["1"]


def test_jobs_that_report_their_rounded_estimates_are_counted(task):
    split = task([entry(A, {7: [1, 2, 3]})], splitting="LumiBased", units_per_job=1)
    assert sum(job.events for job in split.jobs) != 100
    for job in split.jobs:
        split.end(job.id, events=job.events, returned=[])
    assert split.ledger().complete


def test_a_skipped_file_explains_a_low_count_of_events(task):
    split = task(THREE, splitting="FileBased", units_per_job=3)
    split.end("1", events=200, skipped=[B], returned=[])
    ledger = split.ledger()
    assert works.files_of(ledger.missing) == [B] and not ledger.tasks[0].lost


@pytest.mark.parametrize(
    "said", [{"lumis": {1: [(1, 1)]}, "returned": []}, {}], ids=["NanoAOD tools", "a job of format 2"]
)
def test_a_count_of_events_that_may_come_after_a_filter_is_only_pointed_out(task, said):
    split = task(THREE, splitting="FileBased", units_per_job=2)
    split.end("1", events=100, **said)
    split.end("2", events=100, **said)
    assert split.ledger().verdict().endswith("But job(s) 1 count fewer events than they were given.")


def test_a_generator_whose_filter_drops_events_has_done_its_work(task):
    split = task(job_type="PrivateMC", splitting="EventBased", units_per_job=35, total_units=35)
    split.end("1", events=3, returned=[])
    assert split.ledger().complete


def test_generated_events_that_are_left_keep_their_numbers(task):
    split = task(
        job_type="PrivateMC", splitting="EventBased", units_per_job=35, total_units=70, events_per_lumi=10
    )
    split.end("1")
    split.end("2", lumis={1: [(5, 6)]}, events=20)
    ledger = split.ledger()
    [(_, rest)] = jobs_for(ledger.tasks[0], ledger.owed(ledger.tasks[0]), set())
    assert (rest.id, rest.first_lumi, rest.first_event, rest.last_event, rest.events) == ("3", 7, 56, 70, 15)


lumi_sets = st.sets(st.integers(1, 8), min_size=1, max_size=5)


@given(st.lists(lumi_sets, max_size=5))
def test_the_overlap_is_what_occurs_twice(sets):
    twice = {lumi for lumi in range(9) if sum(lumi in one for one in sets) > 1}
    found = overlap(union([{1: [(lumi, lumi) for lumi in one]}]) for one in sets)
    assert {lumi for _, lumi in expanded(found)} == twice


@given(st.lists(lumi_sets, min_size=1, max_size=4), st.sampled_from(["FileBased", "LumiBased"]), st.data())
def test_new_jobs_and_recoveries_get_exactly_what_is_missing(tmp_path_factory, held, splitting, data):
    services = offline_services(tmp_path_factory.getbasetemp())
    files = {f"/store/d/{number}.root": lumis for number, lumis in enumerate(held)}
    catalog = [entry(name, {7: sorted(lumis)}) for name, lumis in files.items()]

    def reads(job):
        """As a program would: the lumis of its mask, in each of its files."""
        mask = {lumi for _, lumi in expanded(job.lumis)}
        return [(name, 7, lumi) for name in job.files for lumi in files[name] if not mask or lumi in mask]

    split, done = OfflineTask(services, catalog, splitting=splitting, units_per_job=2), []
    for job in split.jobs:
        if data.draw(st.booleans()):
            split.end(job.id, JobState.FAILED)
            continue
        skipped = data.draw(st.lists(st.sampled_from(job.files), unique=True))
        split.end(job.id, skipped=skipped)
        done += [unit for unit in reads(job) if unit[0] not in skipped]
    ledger = split.ledger()
    rest = sorted({(name, 7, lumi) for name in files for lumi in files[name]} - {*done})
    assert units(ledger.missing) == rest
    new = [job for _, job in jobs_for(ledger.tasks[0], ledger.owed(ledger.tasks[0]), set())]
    assert sorted(unit for job in new for unit in reads(job)) == rest
    if rest:
        request = request_for_missing(ledger)
        fields = {name: getattr(request.data, name) for name in request.data.__struct_fields__}
        recovery = request.jobs or OfflineTask(services, **fields).jobs
        assert sorted(unit for job in recovery for unit in reads(job)) == rest
