"""Which jobs run again unasked, and where."""

from functools import partial
from types import SimpleNamespace

import pytest

from actions.resubmitter import HUNG, _warn_of_hung_jobs
from worker.api import Attempt, JobHistory, JobState, Node, Refuse, Resources, Round, Status
from worker.engine import steps
from worker.engine.reruns import chosen_by_user, rerun_for, reruns_for, still_wanted
from worker.model.history import failing_sites
from worker.settings import Settings
from worker.settings.loading import load_settings

MEMORY, DISK, TIME, NO_INPUT = 50660, 50662, 50664, 8020


def unasked(desk, name):
    view = desk.client.status(name)
    reruns = reruns_for(view.jobs.values(), view.record, desk.store.request(name), desk.services.settings)
    return {job_id: rerun.why for job_id, rerun in reruns.items()}


def end_the_kill(desk, name):
    desk("kill", name)
    desk.store.update(name, lambda record: steps.end(record, Status.KILLED))


def test_limits_are_not_raised_for_a_hung_job_or_a_task_that_says_no(desk):
    def timed_out(cpu_s):
        return {"exit_code": TIME, "wall_s": 75_000, "cpu_user_s": cpu_s}

    endings = (MEMORY, timed_out(3000), timed_out(None), timed_out(600), NO_INPUT)
    raised = unasked(desk, desk.play(desk.submit("a", jobs=5), *endings))
    assert raised == {"1": "more memory", "2": "more time", "3": "more time", "5": "another site"}
    for no in ({"JobType": {"raiseLimits": False}}, {"Debug": {"extraJDL": ["+CRAB_RaiseLimits = false"]}}):
        assert unasked(desk, desk.play(desk.submit("b", jobs=5, **no), *endings)) == {"5": "another site"}


def test_the_warning_of_hung_jobs_is_gone_once_all_of_them_are_resubmitted(desk):
    name = desk.play(desk.submit("a", jobs=2), *[{"exit_code": TIME, "wall_s": 75_000, "cpu_user_s": 1}] * 2)

    def is_warned():
        view, task = desk.client.status(name), SimpleNamespace(update=partial(desk.store.update, name))
        context = SimpleNamespace(record=view.record, settings=desk.services.settings, task=task)
        _warn_of_hung_jobs(context, view.jobs.values())
        return HUNG in desk.store.get(name).warnings

    assert is_warned()
    assert desk.client.resubmit(name, "1") and is_warned()
    assert desk.client.resubmit(name, "2") and not is_warned()


def rounds_of(attempt_with, stage="jobs", settings=None, **asked):
    """Return what a job asks for in each automatic round, if it always ends as `attempt_with` says."""
    job, asked = JobHistory("1", []), Resources(**asked)
    while len(job.parts) < 20:
        node = Node(asked=asked, state=JobState.FAILED, attempts=(Attempt(retry=0, **attempt_with(asked)),))
        job.parts.append((Round(number=0, plan="", size=1, stage=stage), node))
        if not (rerun := rerun_for(job, settings or Settings())):
            break
        asked = rerun.asked
    return [node.asked for _, node in job.parts[1:]]


@pytest.mark.parametrize("stage", ["jobs", "probe", "processing"])
@pytest.mark.parametrize(
    ("first_mb", "later"),
    [(3, [2000, 4000, 8000, 16000, 19531]), (1200, [3000, 6000, 12000, 19531]), (19600, []), (None, [])],
)
def test_a_job_that_outgrows_its_disk_gets_twice_as_much_up_to_the_limit(stage, first_mb, later):
    asks = rounds_of(lambda asked: {"exit_code": DISK, "disk_mb": asked.disk_mb or first_mb}, stage)
    assert [asked.disk_mb for asked in asks] == later


def test_a_machines_own_limit_on_run_time_is_tried_only_twice_more():
    asks = rounds_of(lambda _: {"exit_code": TIME, "wall_s": 600}, runtime_min=100)
    assert [asked.runtime_min for asked in asks] == [150, 225]


@pytest.mark.parametrize(
    ("code", "field", "later"),
    [
        (MEMORY, "memory_mb", [3000, 4500, 6800]),
        (DISK, "disk_mb", [2000, 4000, 8000]),
        (TIME, "runtime_min", [150, 225, 338]),
    ],
)
def test_an_existing_pool_has_no_limits_so_a_request_is_raised_only_three_times(tmp_path, code, field, later):
    def ending(asked):
        return {"exit_code": code, "disk_mb": asked.disk_mb, "wall_s": 60 * asked.runtime_min}

    settings = load_settings({"TASKWORKER_HOME": str(tmp_path), "TASKWORKER_POOL": "existing"})
    asks = rounds_of(ending, settings=settings, memory_mb=2000, disk_mb=1000, runtime_min=100)
    assert [getattr(asked, field) for asked in asks] == later


def test_the_disk_that_a_user_asks_for_is_checked_and_a_resubmit_changes_it(desk):
    for disk_mb in (0, 19532):
        said = desk("submit", desk.file("a", JobType={"maxDiskMB": disk_mb}), status=2).err
        assert f"(maxDiskMB) is {disk_mb}; it must be from 1 to 19531" in said
    name = desk.submit("a", JobType={"maxDiskMB": 500, "raiseLimits": False})
    assert unasked(desk, desk.play(name, {"exit_code": DISK, "disk_mb": 600})) == {}
    shown = desk("status", name, "--long")
    assert "500 MB of disk" in shown.out and ["resubmit", name, "--maxdisk", "2000"] in shown.advice
    assert "maxDiskMB" in desk("resubmit", name, "--maxdisk", 20000, status=2).err
    desk.client.resubmit(name, disk_mb=900)
    view = desk.client.status(name)
    chosen, _ = chosen_by_user(view.record.resubmits[0], view.record, view.jobs, desk.services.settings)
    assert chosen["1"].disk_mb == 900


def test_after_a_kill_only_the_jobs_that_a_resubmit_names_run_again(desk):
    name = desk.play(desk.submit("a", jobs=4), MEMORY, MEMORY, 3, 0)
    desk("kill", name)
    assert "being stopped" in desk("resubmit", name, status=2).err
    end_the_kill(desk, name)
    assert desk.client.resubmit(name, [3]) == ("3",)
    assert unasked(desk, name) == {} and desk.store.get(name).kill is None

    # A kill overtakes a request that is still waiting, and a further request overtakes the kill.
    view = desk.client.status(name)
    [wish] = view.record.resubmits
    with pytest.raises(Refuse, match="killed since"):
        still_wanted(wish, desk.client.kill(name, "3-4"), view.jobs)
    assert desk.client.resubmit(name) == ("1", "2", "3")
    assert still_wanted(wish, desk.store.get(name), view.jobs) == wish


def test_a_task_that_was_killed_before_it_had_jobs_starts_again(desk):
    name = desk.submit("a")
    end_the_kill(desk, name)
    assert "starts again" in desk("resubmit", name).out
    record = desk.store.get(name)
    assert (record.status, record.kill, record.step.command) == ("NEW", None, "SUBMIT")


@pytest.mark.parametrize(
    ("jobs", "failing"),
    [
        ("A1 A1 A1 B0 C0", "A"),
        ("A1 A1 A1 A0 A0 B0 B0", "A"),
        ("A1,B0 A1,B0 A1,B0", "A"),
        ("A1 A1 A1 B1 B1 B1 C0 C0", "AB"),
        ("A1,A1,A1 A1 B0 B0", ""),  # retries of two jobs
        ("A1 A1 A1 B0", ""),  # too few have succeeded
        ("A1 A1 A1 A0 A0 A0 B0 B0", ""),  # not most
        ("A1 A1 A1 B0 B0 B1 C0 C1", ""),  # they fail everywhere
        ("AM AM AM B0 B0", ""),  # the jobs outgrew their memory
    ],
)
def test_a_site_counts_as_failing_only_on_good_evidence(jobs, failing):
    def job(text):
        codes = {"0": 0, "1": 1, "M": MEMORY}
        attempts = tuple(Attempt(retry=0, site=site, exit_code=codes[code]) for site, code in text.split(","))
        node = Node(asked=Resources(), state=JobState.FAILED, attempts=attempts)
        return JobHistory("1", [(Round(number=0, plan="", size=1), node)])

    assert "".join(failing_sites(map(job, jobs.split()))) == failing
