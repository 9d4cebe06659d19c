"""Random datasets, small enough to check one lumi at a time."""

import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plugins.data.dbs import LumiIndex
from plugins.data.local import read_catalog
from tests.support.datasets import OfflineTask, expanded, offline_services
from tests.vectors.splitting import broken_rules, lumi_weight, result, task_fields
from worker.errors import Refuse
from worker.model import lumis as algebra
from worker.model.jobs import JobState

pytestmark = pytest.mark.slow

quick = settings(max_examples=100)

runs = st.sampled_from(["1", "2", "10"])
numbers = st.integers(0, 14)
ranges = st.dictionaries(runs, st.lists(st.lists(numbers, min_size=2, max_size=2).map(sorted), min_size=1))
files = st.lists(
    st.fixed_dictionaries(
        {
            "events": st.sampled_from([0, 1, 5, 12, 30, 100]),
            "sites": st.sampled_from([["A"], ["A"], ["B", "A"], ["A", "B"], ["C"], []]),
            "lumis": st.dictionaries(runs, st.lists(numbers, unique=True, min_size=1)),
        }
    ),
    min_size=1,
    max_size=7,
).map(lambda files: [{"lfn": f"/store/{(n * 3) % 7}.root", **file} for n, file in enumerate(files)])


def cases(*algorithms, totals=(0, 0, 0.5, 1, 7, 40)):
    request = {
        "job_type": st.just("Analysis"),
        "algorithm": st.sampled_from(algorithms),
        "units_per_job": st.integers(1, 25),
        "total_units": st.sampled_from(totals),
        "lumi_mask": st.none() | ranges.filter(bool),
    }
    return st.fixed_dictionaries({"request": st.fixed_dictionaries(request), "files": files})


def lumis_in(file, mask=None):
    held = sorted((int(run), lumi) for run in file["lumis"] for lumi in file["lumis"][run])
    return [lumi for lumi in held if not mask or lumi in expanded(mask)]


def one_lumi_at_a_time(case):
    """The rules of docs/data.md, done the slow way. Returns (sites, files, lumis) for each job."""
    request = case["request"]
    usable = [file for file in case["files"] if file["sites"] and file["lumis"]]
    aware = request["algorithm"] == "EventAwareLumiBased"
    left = request["total_units"] or float("inf")
    if (
        aware
        and request["total_units"]
        and not any(f["events"] for f in usable if lumis_in(f, request["lumi_mask"]))
    ):
        return []
    if left < 1:
        left = int(left * sum(file["events"] if aware else len(lumis_in(file)) for file in usable) + 0.5)

    def order(file):
        run = lumis_in(file)[0][0]
        return run, sorted(file["lumis"][str(run)]), file["lfn"]

    jobs, owners = [], {}
    for sites in sorted({tuple(sorted(file["sites"])) for file in usable}, reverse=True):
        job, load = None, 0
        for file in sorted((f for f in usable if f["lumis"] and set(f["sites"]) == set(sites)), key=order):
            weight = lumi_weight(file) if aware else 1
            for lumi in lumis_in(file, request["lumi_mask"]):
                if lumi not in owners and left > 0:
                    if job is None or (weight and load + weight > request["units_per_job"]):
                        job, load = (list(sites), set(), set()), 0
                        jobs.append(job)
                    owners[lumi], load, left = job, load + weight, left - weight
                    job[2].add(lumi)
                if lumi in owners:
                    owners[lumi][1].add(file["lfn"])
    return sorted(jobs, key=lambda job: job[0])


@settings(quick, max_examples=250)
@given(cases("LumiBased", "EventAwareLumiBased"))
def test_each_selected_lumi_is_in_exactly_one_job_with_all_its_files(case):
    jobs, expected = result(case), one_lumi_at_a_time(case)
    if not expected:
        assert jobs == {"refused": "no_jobs"}
        return
    assert broken_rules(case, jobs) == []
    assert [(job["sites"], set(job["files"]), set(expanded(job["lumis"]))) for job in jobs] == expected
    for limit, outcome in ((len(jobs), jobs), (len(jobs) - 1, {"refused": "too_many_jobs"})):
        if limit:
            assert result({**case, "request": {**case["request"], "max_jobs": limit}}) == outcome


@quick
@given(cases("FileBased", totals=[0]))
def test_file_based_reads_each_selected_part_of_a_file_once(case):
    mask, jobs = case["request"]["lumi_mask"], result(case)
    wanted = {f["lfn"]: lumis_in(f, mask) for f in case["files"] if f["sites"]}
    wanted = {name: lumis for name, lumis in wanted.items() if lumis or not mask}
    if not wanted:
        assert jobs == {"refused": "no_jobs"}
        return
    assert sorted(name for job in jobs for name in job["files"]) == sorted(wanted)
    for job in jobs:
        assert len(job["files"]) <= case["request"]["units_per_job"]
        assert expanded(job["lumis"]) == sorted({n for name in job["files"] for n in wanted[name] if mask})


@settings(quick, max_examples=60)
@given(cases("FileBased", "LumiBased", "EventAwareLumiBased"), st.randoms(use_true_random=False))
def test_the_order_of_the_catalogue_does_not_matter(case, random):
    assert result(case) == result({**case, "files": random.sample(case["files"], len(case["files"]))})


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    automatic = {"shortest_min": 1, "shortest_tail_min": 1, "early_tails_above": 2}
    return offline_services(
        tmp_path_factory.mktemp("home"), data={"automatic": automatic}, jobs={"seconds_per_minute": 1}
    )


@quick
@given(case=cases("Automatic", totals=[0]), random=st.randoms(use_true_random=False))
def test_automatic_processes_each_lumi_once_however_its_jobs_end(services, case, random):
    mask = case["request"]["lumi_mask"]
    wanted = {lumi for file in case["files"] if file["sites"] for lumi in lumis_in(file, mask)}
    if not wanted:
        with pytest.raises(Refuse):
            OfflineTask(services, case["files"], **task_fields(case["request"]))
        return
    task = OfflineTask(services, case["files"], **task_fields(case["request"]))
    running, done = task.jobs, Counter()
    while running:
        job = running.pop(random.randrange(len(running)))
        lumis = expanded(job.lumis)
        if job.retries == 0 and random.random() < 0.3:
            task.end(job.id, JobState.FAILED, lumis=job.lumis)
        else:
            lumis = lumis[: random.randint(0, len(lumis))] if job.retries == 0 else lumis
            said = algebra.union({run: [(lumi, lumi)]} for run, lumi in lumis)
            task.end(job.id, lumis=said, events=len(lumis), wall_s=len(lumis) or 1)
            done.update(lumis if job.keep_outputs else ())
        if task.next_stage():
            running += task.jobs
    assert done == Counter(wanted)
    in_part = {lumi for file in case["files"] if not file["sites"] for lumi in lumis_in(file, mask)}
    assert set(expanded(task.report().processed)) == wanted - in_part
    assert len(task.record.rounds) <= 5
    failed = {job.id for job in task.context.histories().values() if job.state is JobState.FAILED}
    assert sorted(task.record.excused) == sorted(failed)


@quick
@given(ranges, ranges)
def test_ranges_behave_as_sets_of_lumis(left, right):
    one, other = (algebra.union([{int(r): [*map(tuple, m[r])] for r in m}]) for m in (left, right))
    ones, others = set(expanded(left)), set(expanded(right))
    assert algebra.count(one) == len(ones)
    for found, expected in (
        (algebra.union([one, other]), ones | others),
        (algebra.intersection(one, other), ones & others),
        (algebra.difference(one, other), ones - others),
    ):
        assert expanded(found) == sorted(expected)
        assert found == algebra.union([found])


@quick
@given(files)
def test_secondary_files_are_those_that_share_a_lumi(entries):
    catalog, _ = read_catalog(json.dumps(entries).encode())
    index = LumiIndex(catalog)
    for entry, file in zip(entries, catalog, strict=True):
        sharing = [other["lfn"] for other in entries if set(lumis_in(other)) & set(lumis_in(entry))]
        assert list(index.files_with(file.lumis)) == sorted(sharing)
