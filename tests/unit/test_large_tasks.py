"""Tasks of several rounds, on the model schedds. Every event checks the guarantees."""

from collections import Counter

import pytest

from actions.following.destination import NOT_STARTED, with_attempts
from tests.histories.__main__ import own_redis
from tests.histories.ending import play_out
from tests.histories.story import DAY, HOUR, MINUTE
from tests.histories.world import World
from worker.api import Attempt, JobState, ResubmitRequest, RoundState, Status, replace
from worker.cli.task_text import task_lines
from worker.client import view
from worker.model.job_ids import IdSet
from worker.model.jobs import from_ranges
from worker.store import task_jobs
from worker.store.ledger import ledger_of

WORK = ("work", 30)


@pytest.fixture(scope="module")
def server():
    with own_redis() as server:
        yield server


@pytest.fixture
def world_with(server, monkeypatch):
    """Rounds have two jobs, and the ledger reads three at a time."""
    monkeypatch.setattr(task_jobs, "BATCH", 3)
    worlds = []

    def make(**jobs):
        worlds.append(World(server, round_jobs=2, **jobs))
        return worlds[-1]

    yield make
    for world in worlds:
        world.close()


def go(world, *events):
    for event in events:
        world.happen(*event)
    return next(iter(world.checks.records.values()))


def states(record):
    return [round_.state.value for round_ in record.rounds]


def dags(world):
    """The jobs of each DAG, in the order of submission."""
    sent = (dag for task in world.ledger.tasks.values() for dag in task.dags if dag.has_files)
    return [" ".join(node.id for node in dag.nodes) for dag in sent]


def test_a_few_rounds_run_at_a_time_and_leave_room_for_a_rerun(world_with):
    world = world_with(max_live_rounds=3)
    record = go(world, ("submit", ["memory slow-ok", *["slow-ok"] * 6]), WORK, WORK)
    assert states(record) == ["started", "started", "waiting", "waiting"]
    assert record.counts == {"failed": 1, "running": 3, "unsubmitted": 3}
    go(world, ("work", 6 * MINUTE), WORK)
    assert dags(world) == ["1 2", "3 4", "1"]
    [record] = play_out(world)
    assert (record.status, record.counts) == (Status.COMPLETED, {"finished": 7})
    assert dags(world) == ["1 2", "3 4", "1", "5 6", "7"]
    assert {dag.values["CRAB_JobCount"] for dag in world.ledger.tasks[record.name].dags} == {7}


@pytest.mark.parametrize(
    ("live", "order"), [(1, ["1 2", "1 2", "3 4", "5"]), (2, ["1 2", "3 4", "1 2", "5"])]
)
def test_reruns_and_waiting_rounds_take_turns(world_with, live, order):
    world = world_with(max_live_rounds=live)
    go(world, ("submit", ["memory slow-ok", "memory slow-ok", "slow-ok", "ok", "ok"]))
    assert play_out(world)[0].status is Status.COMPLETED
    assert dags(world) == order


def test_a_kill_ends_the_waiting_jobs_and_their_resubmission_is_divided_again(world_with):
    world = world_with()
    record = go(world, ("submit", ["ok", *["slow-ok"] * 5]), WORK, WORK, ("kill", 0), WORK, WORK, WORK)
    assert (record.status, record.counts) == (Status.KILLED, {"finished": 1, "killed": 5})
    record = go(world, ("resubmit", 0), WORK)
    assert states(record)[1:] == ["cancelled", "cancelled", "started", "waiting", "waiting"]
    assert play_out(world)[0].status is Status.COMPLETED
    assert dags(world) == ["1 2", "2 3", "4 5", "6"]


def test_a_pack_whose_post_script_still_runs_at_a_kill_is_shown_as_killed(world_with):
    world = world_with()
    go(world, ("submit", ["slow-ok"] * 4, None, "alice", 100, False, 2), WORK, ("kill", 0), ("serve",))
    [post] = world.dags[0].nodes[0].moves()
    post()
    assert go(world, WORK, WORK, WORK).counts == {"killed": 4}


def test_a_recovery_gets_the_jobs_that_waited(world_with):
    world = world_with()
    go(world, ("submit", ["ok", *["slow-ok"] * 4]), WORK, WORK, ("kill", 0), WORK, WORK, WORK, ("recover", 0))
    killed, recovery = play_out(world)
    assert (killed.status, recovery.status, recovery.counts) == ("KILLED", "COMPLETED", {"finished": 4})


def test_a_waiting_job_is_killed_at_once_and_left_out_of_its_dag(world_with):
    world = world_with()
    name = go(world, ("submit", ["slow-ok"] * 6), WORK).name
    world.ledger.tasks[name].kill_asked = True
    record = world.service.command("kill_jobs", name, ["3", "5", "6"])
    assert (states(record)[1:], record.counts["killed"]) == (["waiting", "cancelled"], 3)
    world.service.command("resubmit", name, ResubmitRequest(job_ids=("3",), memory_mb=2100))
    [record] = play_out(world)
    assert dags(world) == ["1 2", "3", "4"]
    assert record.failure.startswith("2 of 6 job(s) failed, 2 of them by being killed")


@pytest.mark.parametrize("copied_after", [0, 1, 2, 3])
def test_a_restored_record_learns_of_the_rounds_that_ran_and_of_those_that_wait(world_with, copied_after):
    world = world_with()
    events = [("submit", ["ok"] * 2 + ["slow-ok"] * 4), ("serve", 1), ("serve", 2), ("serve",), *[WORK] * 5]
    events.insert(copied_after + 1, ("back_up",))
    assert states(go(world, *events)) == ["ended", "started", "waiting"]
    go(world, ("restore",), *[("recur", "LookAtSchedds"), ("recur", "CatchUp")] * (copied_after % 2 == 0))
    assert play_out(world)[0].status is Status.COMPLETED
    assert dags(world) == ["1 2", "3 4", "5 6"]


def test_a_waiting_job_that_a_restore_finds_in_a_later_round_does_not_run_twice(world_with):
    world = world_with()
    name = go(world, ("submit", ["slow-ok"] * 4), WORK, ("back_up",)).name
    world.ledger.tasks[name].kill_asked = True
    world.service.command("kill_jobs", name, ["4"])
    world.service.command("resubmit", name, ResubmitRequest())
    go(world, WORK, WORK, ("restore",))
    assert play_out(world)[0].status is Status.COMPLETED
    assert dags(world) == ["1 2", "4", "3"]


def test_waiting_rounds_outlast_an_outage_of_all_schedds(world_with):
    world = world_with()
    go(world, ("submit", ["ok"] * 6), WORK, ("wait", 30), ("pool",), *[("recur", "LookAtSchedds")] * 2)
    record = go(world, ("outage", "north"), ("outage", "south"), *[("work", 10 * MINUTE)] * 14)
    assert states(record) == ["ended", "planned", "waiting"]
    assert any("Round 1 will be tried again" in event.text for event in record.events)
    assert play_out(world)[0].status is Status.COMPLETED


def test_no_round_begins_after_the_end_of_the_tasks_life(world_with):
    world = world_with()
    go(world, ("submit", ["slow-ok"] * 4), WORK, ("hold", 0), WORK, ("work", 31 * DAY))
    [record] = play_out(world)
    assert (record.status, states(record), dags(world)) == ("FAILED", ["ended", "cancelled"], ["1 2"])


def test_the_limit_of_failed_jobs_stops_the_waiting_rounds(world_with):
    world = world_with(failed_node_limit=5)
    go(world, ("submit", ["slow-ok"] * 4), WORK)
    [dag] = world.dags
    dag.disturbed = True
    dag._remove_nodes("DAG Abort")
    dag._exit(2)
    record = go(world, WORK, WORK, WORK)
    assert (record.status, states(record), record.counts) == ("FAILED", ["ended", "cancelled"], {"failed": 4})
    assert go(world, ("resubmit", 0), *[("work", 6 * HOUR)] * 8).status is Status.COMPLETED


def test_a_failing_destination_stops_the_waiting_rounds(world_with):
    world = world_with()
    record = go(world, ("submit", ["slow-ok"] * 4), WORK)
    before = world.checks.nodes[record.name][0]
    full = {"state": JobState.FAILED, "attempts": (Attempt(retry=0, exit_code=60323),)}
    after = {job_id: replace(node, **full) for job_id, node in before.items()}
    settings = replace(world.settings, stageout=replace(world.settings.stageout, failure_limit=2))
    [_, waited] = with_attempts(record, 0, before, after, settings).rounds
    assert (waited.state, waited.reason) == (RoundState.CANCELLED, NOT_STARTED)


@pytest.mark.parametrize("generates", [False, True])
def test_the_brief_ledger_and_the_sampled_status_agree_with_the_whole(world_with, monkeypatch, generates):
    world = world_with()
    plots = ["ok", "final", "skip skip", "ok", "ok", "final", "ok"]
    record = go(world, ("submit", plots, None, "alice", 100, generates), *[WORK] * 30)
    services = world.service.client
    with world.faults.suspended():
        whole, brief = (ledger_of(services, record.name, in_brief=each) for each in (False, True))
        monkeypatch.setattr(view, "SAMPLED", 1)
        sample = view.view_of(services, record.name, may_sample=True)
        text = "\n".join(task_lines(sample))
    assert (record.status, brief.tasks[0].settled_jobs) == (Status.FAILED, 4)
    assert (brief.selected, brief.missing, brief.verdict()) == (
        whole.selected,
        whole.missing,
        whole.verdict(),
    )
    assert brief.owed(brief.tasks[0]) == whole.owed(whole.tasks[0])
    assert Counter(job.state for job in sample.jobs.values())["failed"] == 1
    assert "(6/8)" in text and "(2/8)" in text and f"resubmit {record.name}" in text


def test_input_that_two_rounds_have_read_fails_the_task(world_with, monkeypatch):
    from plugins.splitting.files_and_events import FileBased

    def split_badly(self, request, dataset, split=FileBased.split):
        made = split(self, request, dataset)
        made.plan.jobs.extend(replace(made.plan.jobs[at], id=job_id) for at, job_id in [(0, "5"), (3, "6")])
        return made

    monkeypatch.setattr(FileBased, "split", split_badly)
    record = go(world_with(), ("submit", ["ok"] * 4), *[WORK] * 15)
    assert record.status is Status.FAILED and "Read more than once: 4 file(s)" in record.failure


def test_sets_of_ids_are_written_as_they_were_read():
    ids = IdSet.of_ranges("0-1:2,1:3", "5,2-7:8")
    assert (ids.as_ranges(), " ".join(ids)) == ("0-1:2,1:3,5,2-7:8", "0-1 0-2 1 2 3 5 2-7 2-8")
    padded = IdSet.of(["098", "099", "100", "101", "0", "9" * 20]) - IdSet.of(["99"])
    assert from_ranges(padded.as_ranges()) == {*padded} == {"0", "098", "099", "100", "101", "9" * 20}
