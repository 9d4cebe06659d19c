"""The stages of Automatic splitting and the report, with pretended job ends."""

import pytest

from tests.support.datasets import entry, expanded
from worker.errors import Refuse
from worker.model.jobs import JobSpec, JobState

FAILED = JobState.FAILED
FILES = [entry(f"f{n:02}", range(100 * n + 1, 100 * n + 101), 10_000) for n in range(12)]
"""1,200 lumis of 100 events."""


def probed(task, events_per_s=1.0, files=FILES, said=None, **fields):
    """Return a task of 200 minutes per job whose processing stage is planned."""
    task = task(files, units_per_job=200, **fields)
    for job in task.jobs:
        task.end(job.id, events=round(900 * events_per_s), wall_s=900, **said or {})
    task.next_stage()
    return task


def test_probes_share_the_files_stop_early_and_keep_nothing(task):
    plan = task(FILES).plan
    assert (plan.stage, [job.id for job in plan.jobs]) == ("probe", ["0-1", "0-2", "0-3", "0-4", "0-5"])
    assert sorted(name for job in plan.jobs for name in job.files) == [file["lfn"] for file in FILES]
    assert {(j.ramp_down_s, j.keep_outputs, j.resources.runtime_min) for j in plan.jobs} == {(900, False, 75)}
    assert len(task(FILES[:2]).jobs) == 2
    assert task(FILES[::-1]).plan == plan


def test_many_groups_of_sites_still_give_five_probes(task):
    files = [{**file, "sites": [f"T2_{n}"]} for n, file in enumerate(FILES)]
    assert [len(job.files) for job in task(files).jobs] == [1] * 5


def test_processing_jobs_are_sized_from_the_probes_that_finished(task):
    task = task(FILES, units_per_job=200)
    for job_id, events in (("0-1", 450), ("0-2", 1350), ("0-3", 900)):
        task.end(job_id, events=events, wall_s=900, memory_mb=3000)
    task.end("0-4", FAILED, events=10**6, wall_s=1)
    assert task.next_stage() is None
    task.end("0-5", FAILED)
    stage = task.next_stage()
    assert stage.excused == ("0-4", "0-5")
    assert "1 events per second, which gives 9,000 events per job" in stage.reason
    assert [job.events for job in task.jobs] == [9000] * 13 + [3000]
    job = task.jobs[0]
    assert (job.id, job.ramp_down_s, job.retries, job.keep_outputs) == ("1", 12_000, 0, True)
    assert (job.resources.runtime_min, job.resources.memory_mb) == (260, 3000)
    assert task.next_stage() is None


def test_output_size_and_total_units_limit_the_processing_jobs(task):
    assert probed(task, said={"output_bytes": 900 * 10**6}).jobs[0].events == 5000
    assert sum(job.events for job in probed(task, total_units=0.25).jobs) == 30_000


def test_a_script_that_says_nothing_has_done_everything(task):
    task = task(FILES[:1], units_per_job=200)
    task.end("0-1", wall_s=20_000)
    assert "0.5 events per second" in task.next_stage().reason
    for job in task.jobs:
        task.end(job.id)
    assert task.next_stage() is None
    assert task.report().missing == {}


def test_without_event_counts_jobs_are_sized_in_lumis(task):
    task = probed(task, files=[entry("a", range(1, 26), 0)], said={"lumis": {1: [(1, 1)]}})
    assert [len(expanded(job.lumis)) for job in task.jobs] == [10, 10, 5]


def test_failed_probes_plan_nothing_until_one_is_rerun(task):
    task = task(FILES[:1])
    task.end("0-1", FAILED)
    assert task.next_stage() is None
    assert task.report().missing == {1: [(1, 100)]}
    task.end("0-1", events=900, wall_s=900)
    assert task.next_stage().plan.stage == "processing"


def test_probes_without_events_or_too_slow_for_the_job_limit_are_explained(task):
    with pytest.raises(Refuse, match="without processing any event"):
        probed(task, 0)
    with pytest.raises(Refuse, match=r"14 jobs; the limit is 10.*1 events per second"):
        probed(task, settings={"limits": {"max_jobs": 10}})


def test_a_run_time_past_the_limit_is_lowered(task):
    assert "lowered to 2690 minutes" in task(FILES, units_per_job=5000).warnings


def test_a_tail_takes_what_is_left_over_and_all_of_a_failed_job(task):
    task = probed(task)
    task.end("1", lumis={1: [(1, 60), (5000, 6000)]}, events=6000, wall_s=6000)
    task.end("2", FAILED, lumis={1: [(91, 180)]})
    for job in task.jobs[2:]:
        assert task.next_stage() is None
        task.end(job.id, wall_s=job.events)
    assert task.report().missing == {1: [(61, 180)]}
    assert task.next_stage().excused == ("2",)
    tails = task.jobs
    assert [job.id for job in tails] == ["1-1", "1-2", "1-3", "1-4", "1-5"]
    assert [lumi for job in tails for lumi in expanded(job.lumis)] == expanded({1: [(61, 180)]})
    assert (tails[0].events, tails[0].ramp_down_s, tails[0].resources.runtime_min) == (2700, None, 225)
    for job in tails:
        task.end(job.id)
        assert task.next_stage() is None
    report = task.report()
    assert (report.processed, report.missing, report.missing_files) == ({1: [(1, 1200)]}, {}, [])


def test_with_over_100_jobs_tails_start_at_50_80_and_100_percent(task):
    task = probed(task, 100 / 900)
    starts = {}
    for ended, job in enumerate(task.jobs, 1):
        task.end(job.id, FAILED)
        if task.next_stage():
            starts[ended] = task.jobs[0].id
    assert starts == {60: "1-1", 96: "2-1", 120: "3-1"}


def test_tails_grow_rather_than_pass_the_job_limit(task):
    task = probed(task, settings={"limits": {"max_jobs": 14}})
    for job in task.jobs:
        task.end(job.id, FAILED)
    task.next_stage()
    assert (len(task.jobs), task.plan.summary["total_lumis"]) == (12, 1200)


def test_report_counts_a_lumi_of_two_jobs_when_both_have_finished(task):
    task = task([entry("a", [1, 2]), entry("b", [2, 3])], splitting="FileBased", units_per_job=1)
    task.end("1", events=100)
    report = task.report()
    assert (report.processed, report.missing, report.events) == ({1: [(1, 1)]}, {1: [(2, 3)]}, 100)
    task.end("2")
    assert task.report().missing == {}


def test_report_misses_only_what_the_task_asked_for(task):
    task = task(FILES, splitting="LumiBased", units_per_job=5, total_units=10, lumi_mask={1: [(96, 500)]})
    task.end("1")
    report = task.report()
    assert (report.processed, report.missing) == ({1: [(96, 100)]}, {1: [(101, 105)]})
    assert report.missing_files == ["f01"]


def test_report_on_user_files_lists_files_and_claims_no_missing_lumis(task):
    task = task(user_files=("a", "b"), splitting="FileBased", units_per_job=1)
    task.end("1", lumis={5: [(1, 2)]})
    report = task.report()
    assert (report.processed, report.missing, report.missing_files) == ({5: [(1, 2)]}, None, ["b"])


def test_report_on_generated_events_and_on_spelt_out_jobs(task):
    generated = task(job_type="PrivateMC", splitting="EventBased", units_per_job=250, total_units=600)
    generated.end("2")
    report = generated.report()
    assert (report.processed, report.missing, report.missing_files) == (
        {1: [(4, 6)]},
        {1: [(1, 3), (7, 7)]},
        [],
    )
    with pytest.raises(Refuse, match="nothing to report"):
        task(jobs=(JobSpec(id="1"),)).report()


def test_a_tail_reads_only_the_skipped_file_of_a_lumi_that_two_files_share(task):
    task = probed(task, files=[entry("a", [1, 2]), entry("b", [2, 3])])
    task.end("1", skipped=["a"], events=100, wall_s=100)
    task.next_stage()
    assert [(job.files, job.lumis) for job in task.jobs] == [(("a",), {1: [(1, 2)]})]
    task.end(task.jobs[0].id)
    assert task.ledger().complete
