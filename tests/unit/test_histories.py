"""A few histories of `make chaos`, and some that are written out. Every event checks the guarantees."""

import errno
import os
from collections import Counter
from unittest.mock import Mock

import pytest

from actions.following.deliver import Deliver
from tests.histories import old_faults
from tests.histories.__main__ import own_redis
from tests.histories.ads import REMOVED, RUNNING, Job
from tests.histories.ending import play_out
from tests.histories.faults import GOOD_RUN, Trap
from tests.histories.ledger import FULL_SPOOL, LOSSES
from tests.histories.machine import explore, replay
from tests.histories.story import DAY, HOUR, MINUTE, Broken
from tests.histories.world import World
from worker.api import CREDENTIALS, Credential, Pending, Refuse, Status, replace
from worker.condor.processes import CallFailed
from worker.contracts.registry import DELIVERIES
from worker.model.outputs import temporary_sites_artifact
from worker.model.waiting import Waiting, waiting_for
from worker.store import keys

WORK = ("work", 30)
CRASH = Trap("script", 0, "crash after")
SCHEDD_ERROR, STORE_ERROR = Trap("schedd", 2, "refused"), Trap("store", 0, "refused")


@pytest.fixture(scope="module")
def server():
    with own_redis() as server:
        yield server


@pytest.fixture
def world(server):
    world = World(server)
    yield world
    world.close()


def go(world, *events):
    """Return the record of the first task."""
    for event in events:
        world.happen(*event)
    return next(iter(world.checks.records.values()))


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.slow
def test_drawn_histories_keep_the_guarantees(server, seed):
    tally = explore(server, 20, seed)
    assert tally["histories"] >= 20 and tally["tasks COMPLETED"] and tally["job runs"] > 40


@pytest.mark.parametrize(
    ("old_fault", "events", "found"),
    [
        (
            old_faults.only_the_journal_decides,
            [("submit", ["ok", "slow-ok"]), WORK, ("delay_posts", 0), WORK, ("remove", 0), WORK],
            "succeeded, and is shown as killed",
        ),
        (
            old_faults.an_exit_with_0_is_enough,
            [("submit", ["result-cut"])],
            "finished without the result",
        ),
        (old_faults.skipped_input_counts_as_read, [("submit", ["skip"])], "COMPLETED, and its outputs lack"),
        (
            old_faults.recover_redoes_finished_jobs,
            [("submit", ["ok", "final"]), *[WORK] * 4, ("recover", 0)],
            "hold too much",
        ),
        (old_faults.folders_are_not_claimed, [("submit_alike", ["ok"], ["ok"])], "hold too much"),
        (
            old_faults.crashes_add_up,
            [
                ("lay", "DagmanResubmitter", *[CRASH, GOOD_RUN] * 5),
                ("submit", ["slow-final"] * 8),
                *[WORK, WORK, ("end_job", 0), WORK] * 7,
            ],
            "too few faults of one kind in a row",
        ),
        (
            old_faults.errors_share_one_count,
            [("lay", "DagmanSubmitter", *[SCHEDD_ERROR] * 4, STORE_ERROR), ("submit", ["ok"])],
            "too few faults of one kind in a row",
        ),
    ],
)
def test_the_checks_find_an_old_fault_that_is_put_back(server, old_fault, events, found):
    replay(server, events)
    with old_fault(), pytest.raises(Broken, match=found):
        replay(server, events)


@pytest.mark.parametrize("schedd", ["north", "south"])
def test_a_plain_hold_removes_no_job_however_often_it_is_released(world, schedd):
    go(world, ("submit", ["ok", "slow-ok"], schedd), WORK, ("delay_posts", 0), WORK)
    go(world, *[("hold", 0), ("pool",), ("release", 0), ("pool",)] * 2)
    assert [(record.status, len(record.rounds)) for record in play_out(world)] == [(Status.COMPLETED, 1)]
    assert world.ledger.tally["job runs"] == 2


@pytest.mark.parametrize("forced", [False, True])
def test_the_removal_of_a_dag_is_a_kill_that_keeps_outputs_and_starts_no_round(world, forced):
    record = go(world, ("submit", ["ok", "memory", "slow-ok"]), *[WORK] * 3)
    assert record.counts == {"finished": 1, "failed": 1, "running": 1} and "Gathering" in record.note
    record = go(world, ("remove", 0, forced), WORK, ("work", HOUR), WORK)
    assert (record.status, len(record.rounds)) == (Status.KILLED, 1)
    assert record.counts == {"finished": 1, "failed": 1, "killed": 1}
    assert "via condor_rm (by user operator)" in record.warnings[-1]
    go(world, ("resubmit", 0))
    assert [record.status for record in play_out(world)] == [Status.COMPLETED]


def test_a_round_that_is_due_before_any_poll_has_seen_the_removal_is_not_submitted(world):
    go(world, ("submit", ["memory", "slow-ok"]), *[WORK] * 3, ("remove", 0), ("wait", HOUR))
    record = go(world, ("recur", "Reconcile"), ("serve",))
    assert [round_.state for round_ in record.rounds] == ["started", "cancelled"]
    assert [record.status for record in play_out(world)] == [Status.KILLED]


def test_the_removal_of_one_dag_stops_the_others_of_its_task(world):
    go(world, ("submit", ["memory slow-ok", "slow-ok"]), *[WORK] * 3, ("work", HOUR), WORK)
    assert [dag.status for dag in world.dags] == [RUNNING] * 2
    assert go(world, ("remove", 1), *[WORK] * 3).status is Status.KILLED
    assert [dag.status for dag in world.dags] == [REMOVED] * 2


@pytest.mark.parametrize("has_left", [False, True])
def test_a_dag_that_is_removed_before_its_start_is_not_submitted_again(world, has_left):
    go(world, ("submit", ["ok"]), ("serve",), ("remove", 0), *[("pool",)] * has_left)
    go(world, ("recur", "LookAtSchedds"))
    assert [record.status for record in play_out(world)] == [Status.KILLED]
    assert world.ledger.tally["DAGs"] == 1


@pytest.mark.parametrize("reason", ["Staging of job files failed", "Spooling is taking too long"])
def test_a_dag_whose_files_the_schedd_did_not_get_is_submitted_again(world, reason):
    go(world, ("submit", ["ok"]), ("serve",))
    world.dags[0].remove(reason)
    assert [record.status for record in play_out(world)] == [Status.COMPLETED]


def test_a_dag_that_its_own_policy_removes_is_no_kill(world):
    go(world, ("submit", ["slow-ok"]), WORK, WORK, ("hold", 0), ("wait", 38 * DAY), ("pool",))
    assert not world.dags
    assert [record.status for record in play_out(world)] == [Status.FAILED]


def test_the_removal_of_a_dag_that_has_ended_stops_nothing(world):
    go(world, ("submit", ["memory slow-ok"]), ("back_up",), *[WORK] * 6)
    assert len(world.dags) == 2
    go(world, ("remove", 1), WORK, ("restore",))
    assert [record.status for record in play_out(world)] == [Status.COMPLETED]


def test_a_removal_from_before_a_resubmit_kills_no_restored_task(world):
    go(world, ("submit", ["slow-ok"]), WORK, ("back_up",), ("remove", 0), WORK, WORK, ("resubmit", 0), WORK)
    go(world, ("restore",))
    assert [record.status for record in play_out(world)] == [Status.COMPLETED]


def old_workers_jobs(world, schedd, name):
    """Return its DAGs and a job, and last the job that writes its status file and moves its outputs."""
    jobs = []
    for kind in ("BASE", "PROCESSING", "TAIL", "Job", None):
        jobs.append(world.schedds[schedd].add(Job, {"MY.CRAB_ReqName": f'"{name}"'}))
        jobs[-1].enter(RUNNING, CRAB_DAGType=kind)
    return jobs


def failed_submission(world):
    go(world, ("outage", "north"), ("outage", "south"), ("submit", ["ok"]), *[("work", 300)] * 12)
    record = go(world, ("mend",), WORK)
    assert record.status is Status.SUBMITFAILED
    world.ledger.tasks[record.name].kill_asked = True
    return record.name


def test_a_kill_finds_what_the_old_worker_submitted_after_our_failure_and_spares_its_helper(world):
    name = failed_submission(world)
    *jobs, helper = old_workers_jobs(world, "south", name)
    jobs[-1].set(CurrentHosts=1)
    world.schedds["south"].outage = "silent"
    world.service.client.commands.kill(name, schedd="south")
    assert not go(world, *[("work", 300)] * 3).ended
    record = go(
        world, ("mend",), ("recur", "LookAtSchedds"), ("wait", 300), ("recur", "Reconcile"), ("serve",)
    )
    assert {job.status for job in jobs} == {REMOVED} and not record.ended
    jobs[-1].set(CurrentHosts=0)
    assert (go(world, WORK, WORK).status, helper.status) == (Status.KILLED, RUNNING)


def test_a_kill_at_a_schedd_that_is_not_ours_fails(world):
    world.service.client.commands.kill(failed_submission(world), schedd="west")
    record = go(world, WORK, WORK)
    assert record.status is Status.KILLFAILED and "west" in record.failure


def test_a_kill_finds_another_workers_dag_at_any_schedd(world):
    name = go(world, ("submit", ["slow-ok"], "north"), WORK, WORK).name
    *jobs, helper = old_workers_jobs(world, "south", name)
    assert go(world, ("kill", 0), *[WORK] * 4).status is Status.KILLED
    assert ({job.status for job in jobs}, helper.status) == ({REMOVED}, RUNNING)


def test_a_kill_of_an_adopted_dag_spares_its_helper(world):
    *jobs, helper = old_workers_jobs(world, "south", "270115_080000:alice_crab_task0")
    assert go(world, ("submit", ["ok"]), WORK).rounds[0].adopted
    assert go(world, ("kill", 0), *[WORK] * 4).status is Status.KILLED
    assert ({job.status for job in jobs}, helper.status) == ({REMOVED}, RUNNING)


def test_every_dag_has_the_ads_that_crabs_proxy_renewer_reads_unguarded(world):
    go(world, ("submit", ["ok"]), WORK)
    assert {type(world.dags[0].values.get(f"CRAB_{ad}")) for ad in ("ReqName", "UserDN", "UserHN")} == {str}


def test_transfers_that_stay_stuck_keep_a_task_from_starting_jobs_until_it_is_resubmitted(world):
    name = go(world, ("submit", [*["ok"] * 10, "slow-memory"], None, "bob"), ("serve",)).name
    worker, through_rucio = world.service.worker, {temporary_sites_artifact(0): "0" * 64}
    worker.store.update(name, lambda record: replace(record, artifacts=record.artifacts | through_rucio))
    courier, stuck = worker.hooks(DELIVERIES)["courier"], Pending("No quota.", failing=True)
    courier.deliver = lambda record, request, jobs: {job.id: stuck for job in jobs}
    assert not go(world, *[WORK] * 3).unstored_jobs
    record = go(world, ("work", 16 * MINUTE))
    assert record.rounds[0].starts_no_jobs and "10 jobs in a row" in record.warnings[-1]
    assert record.warnings[-1].endswith("No quota.") and record.counts["running"] == 1
    record = go(world, ("end_job", 0), WORK, ("work", HOUR))
    assert (len(record.rounds), record.counts) == (1, {"transferring": 10, "failed": 1})
    record = go(world, ("resubmit", 0), WORK, ("work", 2 * MINUTE))
    assert not record.rounds[1].starts_no_jobs and not record.unstored_jobs


def test_the_days_before_its_input_is_there_do_not_shorten_a_tasks_life(world):
    record = go(world, ("submit", ["ok"]), ("wait", 14 * DAY + HOUR), WORK)
    assert world.dags[0].values["CRAB_TaskEndTime"] == int(record.expires) == int(record.created) + 44 * DAY


def test_a_short_proxy_does_for_an_automatic_round_and_not_for_a_resubmit(world):
    record = go(world, ("submit", ["memory final"]), WORK)
    credentials, ends = world.service.worker.plugin(CREDENTIALS, "none"), world.story.now + DAY
    credentials.obtain = Mock(side_effect=Refuse("The proxy has 24 h left.", "short_proxy"))
    credentials.renew = lambda user: Credential(None, (), ends)
    assert (go(world, *[WORK] * 8).status, len(world.dags)) == (Status.FAILED, 2)
    assert float(world.redis.get(keys.proxy(record.name, 1))) == ends
    world.ledger.gives_up = Mock()
    assert "24 h left" in go(world, ("resubmit", 0), WORK).warnings[-1] and len(world.dags) == 2


def test_a_dag_asks_for_no_cool_down_and_one_that_happens_is_explained(world):
    go(world, ("submit", ["slow-ok"], "north"), WORK, WORK)
    [dag] = world.dags
    assert dag.values["DisableCoolDown"] is True
    dag.kill_dagman()
    dag.set(JobCoolDownExpiration=int(world.story.now) + 300)
    [(kind, sentence)] = waiting_for(go(world, ("recur", "LookAtSchedds")))
    assert kind is Waiting.COOL_DOWN and "north keeps its DAG in cool-down" in sentence
    assert waiting_for(go(world, ("wait", 301), ("recur", "LookAtSchedds"))) == []


def test_a_schedd_that_leaves_a_dagman_idle_is_prompted_once_each_time(world):
    go(world, ("submit", ["slow-ok"], "north"), WORK, WORK)
    [dag] = world.dags
    for times in (1, 2):
        dag.kill_dagman()
        go(world, *[("wait", 10), ("recur", "LookAtSchedds")] * 3, ("pool",))
        assert sum("CRAB_TidiesSpool" in job.values for job in dag.schedd.history) == times


def test_jobs_that_a_schedd_refuses_go_to_another(world):
    go(world, ("submit", ["ok", "ok"]), ("serve",))
    [dag] = world.dags
    dag.schedd.refusal = "Set +ProjectName"
    [record] = play_out(world)
    assert (record.status, record.counts, len(record.rounds)) == (Status.COMPLETED, {"finished": 2}, 2)
    assert record.schedd != dag.schedd.name
    assert record.warnings[-1] == f"At {dag.schedd.name}: The schedd refused the job: Set +ProjectName"


def test_jobs_that_every_schedd_refuses_fail_with_the_reason_after_three_rounds(world):
    for schedd in world.schedds.values():
        schedd.refusal = "Set +ProjectName"
    record = go(world, ("submit", ["ok"]), *[WORK] * 8)
    assert len(record.rounds) == 2 and "refused again" in record.note
    record = go(world, ("work", 15 * MINUTE), *[WORK] * 4)
    assert (record.status, len(record.rounds)) == (Status.FAILED, 3)
    assert record.failure.endswith("50669: The schedd refused the job: Set +ProjectName")
    assert [round_.schedd for round_ in record.rounds] == ["south", "north", "south"]
    world.schedds["north"].refusal = None
    go(world, ("resubmit", 0))
    assert [(record.status, record.schedd) for record in play_out(world)] == [(Status.COMPLETED, "north")]


def test_an_event_log_that_is_not_understood_starts_no_job_again(world):
    world.schedds["north"].node_line = "    Node = Job{}"
    go(world, ("submit", ["ok", "slow-ok"], "north"), WORK, ("delay_posts", 0), WORK)
    record = go(world, ("hold", 0, "SIGUSR1"), WORK, ("release", 0), WORK, WORK, WORK)
    assert (record.counts, len(record.rounds)) == ({"finished": 1, "failed": 1}, 1)
    assert "no submit event names the node of job 2.0" in record.warnings[-1]
    go(world, ("resubmit", 0))
    assert [record.status for record in play_out(world)] == [Status.COMPLETED]


def test_a_kill_that_only_an_earlier_round_tells_of_outlasts_a_restore(world):
    go(world, ("submit", ["memory slow-ok"], "north"), ("back_up",), *[WORK] * 3, ("work", HOUR), WORK)
    assert go(world, ("remove_job", 0), WORK, WORK, ("kill", 0), WORK).status is Status.KILLED
    assert len(world.dags) == 2
    go(world, ("restore",))
    assert [record.status for record in play_out(world)] == [Status.KILLED]


def test_a_dag_that_took_the_place_of_a_restored_commit_is_taken_up(world):
    go(
        world,
        ("lay", "DagmanSubmitter", Trap("schedd", 3, "refused")),
        ("submit", ["ok", "slow-ok"], "north"),
    )
    assert go(world, ("serve",), ("back_up",)).rounds[0].state == "committed"
    record = go(
        world, *[("work", 16 * MINUTE)] * 2, ("restore",), ("recur", "LookAtSchedds"), ("recur", "CatchUp")
    )
    assert (record.rounds[0].cluster, record.disowned_tokens) == (world.dags[-1].cluster, ())
    assert [record.counts for record in play_out(world)] == [{"finished": 2}]


@pytest.mark.parametrize("loss", ["abandon", "forced out"])
def test_a_job_whose_success_a_restore_has_undone_reruns_without_what_it_left_to_others(world, loss):
    go(world, ("submit", ["skip", "ok"], "north"), ("back_up",), *[WORK] * 8)
    [task] = world.ledger.tasks.values()
    assert len(task.dags) == 2 and go(world).status is Status.COMPLETED
    go(world, ("restore",), ("serve",))
    if loss == "abandon":
        go(world, ("abandon", 0), *[WORK] * 8)
    else:
        task.dags[0].disturbed = task.kill_asked = True
        task.dags[0].remove("via condor_rm (by user operator)")
        task.dags[0].force_out()
        go(world, *[WORK] * 4, ("resubmit", 0), *[WORK] * 4)
    assert [record.status for record in play_out(world)] == [Status.COMPLETED]
    assert len(task.dags) > 2


def test_a_job_counts_once_when_a_restore_finds_it_in_two_rounds(world):
    go(world, ("submit", ["ok", "slow-ok"], "north", "bob"), ("back_up",), WORK, ("wait", 30), ("pool",))
    go(world, ("abandon", 0), WORK, WORK, WORK, ("restore",))
    assert [record.counts for record in play_out(world)] == [{"finished": 2}]


@pytest.mark.parametrize("killed", [False, True])
def test_after_a_restore_a_task_waits_for_every_schedd(world, killed):
    go(world, ("submit", ["slow-ok"]), ("back_up",), WORK)
    [dag] = world.dags
    go(world, ("outage", dag.schedd.name, "silent"), ("restore",), *[("kill", 0)] * killed)
    [other] = world.schedds.keys() - {dag.schedd.name}
    record = go(world, ("submit", ["ok"], other), *[("work", 5 * MINUTE)] * 4)
    assert f"{dag.schedd.name} does not answer" in record.note and "abandon" in record.note
    assert dag.task.dags == [dag] and not record.ended
    assert list(world.checks.records.values())[1].status is Status.COMPLETED
    play_out(world)
    assert dag.task.dags == [dag] and not dag.task.excuse


def test_results_that_are_only_at_an_abandoned_schedd_are_made_again(world):
    go(world, ("submit", ["ok"]), ("serve",), ("pool",), ("wait", HOUR), ("pool",))
    [dag] = world.dags
    record = go(world, ("recur", "LookAtSchedds"), ("outage", dag.schedd.name, "silent"), WORK)
    assert record.files_on_their_way and not record.live_rounds
    world.ledger.excuse(dag.task, "its results are given up")
    world.service.command("abandon", record.name, dag.schedd.name)
    record = go(world, *[("work", 5 * MINUTE)] * 4)
    assert (record.status, record.counts) == (Status.COMPLETED, {"finished": 1})
    assert record.schedd != dag.schedd.name


def test_an_abandoned_dag_is_remembered_when_its_task_starts_again(world):
    go(world, ("lay", "DagmanSubmitter", Trap("schedd", 3, "reply lost")), ("submit", ["slow-ok"], "north"))
    go(world, ("serve",), ("pool",), ("outage", "north", "silent"), WORK, ("outage", "south"))
    record = go(world, ("abandon", 0), *[("work", 5 * MINUTE)] * 12)
    assert record.status is Status.SUBMITFAILED
    [old] = world.dags
    assert old.startable()
    go(world, ("restart",), ("mend",), WORK, WORK)
    assert not old.startable()
    assert [record.status for record in play_out(world)] == [Status.COMPLETED]


def test_a_task_has_few_live_dags_however_its_failures_are_spread(world):
    go(world, ("submit", ["slow-ok", *["slow-memory slow-ok"] * 4], "north"), WORK)
    for _ in range(4):
        go(world, ("end_job", 1), WORK, ("resubmit", 0), WORK)
    assert sum(dag.may_go_on for dag in world.dags) == world.settings.jobs.max_live_rounds
    assert [record.counts for record in play_out(world)] == [{"finished": 5}]


@pytest.mark.parametrize("fate", LOSSES)
def test_a_job_whose_files_are_lost_at_the_schedd_fails_and_can_be_resubmitted(world, fate):
    record = go(world, ("submit", ["ok", fate]), *[WORK] * 4, ("fetch", 0))
    assert (record.status, record.counts) == (Status.FAILED, {"finished": 1, "failed": 1})
    assert f"50117: The job exited with 0, but its {fate.partition('-')[0]} is" in record.failure
    go(world, ("resubmit", 0))
    assert [record.status for record in play_out(world)] == [Status.COMPLETED]


@pytest.mark.parametrize("fate", FULL_SPOOL)
@pytest.mark.parametrize("stop", ["kill", "remove"])
def test_a_job_that_met_a_full_spool_and_is_stopped_runs_again_on_resubmit(world, fate, stop):
    assert go(world, ("submit", ["ok", fate]), *[WORK] * 3).counts == {"finished": 1, "held": 1}
    record = go(world, (stop, 0), *[WORK] * 3, ("fetch", 0))
    assert record.ended and record.counts["finished"] == 1
    go(world, ("resubmit", 0))
    assert [record.status for record in play_out(world)] == [Status.COMPLETED]


def test_a_success_that_only_the_history_tells_of_is_not_finished(world):
    go(world, ("submit", ["ok", "slow-ok"]), WORK, ("wait", 30), ("pool",), ("remove", 0, True))
    record = go(world, *[WORK] * 4)
    assert (record.status, record.counts) == (Status.KILLED, {"failed": 1, "killed": 1})
    assert world.checks.jobs[record.name]["1"].last_attempt.exit_code == 50117
    play_out(world)


@pytest.mark.parametrize("seen_to_start", [False, True])
def test_a_dag_that_the_history_has_forgotten_may_have_run(world, seen_to_start):
    go(
        world,
        ("submit_alike", ["ok", "ok"]),
        ("serve",),
        ("pool",),
        *[("recur", "LookAtSchedds")] * seen_to_start,
    )
    [dag] = world.dags
    go(world, ("wait", 30), ("pool",), ("remove", 0, True), ("pool",))
    dag.schedd.history.clear()
    record = go(world, *[WORK] * 6)
    assert (record.status, record.counts, dag.task.dags) == (Status.FAILED, {"failed": 2}, [dag])
    assert "It is unknown whether this job ran" in record.failure
    assert go(world, ("recover", 0)).recovered_as is None  # that would double the outputs at the site
    go(world, ("resubmit", 0))
    assert [record.status for record in play_out(world)] == [Status.COMPLETED]


def test_an_old_dag_that_leaves_the_queue_hides_nothing_in_the_history(world):
    go(world, ("submit", ["ok"], "north"), *[WORK] * 3, ("wait", 2 * HOUR))
    [old] = world.dags
    go(world, ("submit", ["ok", "slow-ok"], "north"), WORK, ("wait", 30), ("pool",), ("remove", 0, True))
    old.set(LeaveJobInQueue=False)  # as when its task is deleted
    old.leave()
    go(world, *[WORK] * 4)
    ended, stopped = list(world.checks.jobs.values())[1].values()
    assert ended.last_attempt.exit_code == 50117
    assert stopped.cause == "The task was stopped."


@pytest.mark.parametrize("generates", [False, True])
def test_skipped_input_is_tried_once_more_and_then_recovered(world, generates):
    record = go(world, ("submit", ["ok", "skip skip"], None, "alice", 100, generates), *[WORK] * 8)
    assert (record.status, record.counts) == (Status.FAILED, {"finished": 3})
    go(world, ("fetch", 0), ("recover", 0), *[WORK] * 4, ("force", 3), *[WORK] * 4)
    first, recovery = world.ledger.tasks.values()
    assert recovery.inputs == first.inputs[-1:] and world.ledger.tally["job runs"] == 5
    assert world.audit.read_by(first) == Counter(first.inputs)
    assert {record.name: record.status for record in play_out(world)}[recovery.name] is Status.COMPLETED


@pytest.mark.parametrize("catches_up_first", [False, True])
def test_a_recovery_of_a_restored_record_does_no_work_twice(world, catches_up_first):
    go(world, ("submit", ["ok", "final", "final final"]), *[WORK] * 4, ("back_up",), ("resubmit", 0))
    go(world, *[WORK] * 4, ("restore",), ("recover", 0))
    go(world, *[("recur", "LookAtSchedds"), ("recur", "CatchUp")] * catches_up_first, *[WORK] * 4)
    first, refused = world.checks.records.values()
    assert (first.counts, refused.status) == ({"finished": 2, "failed": 1}, Status.SUBMITREFUSED)
    assert "Recover that task again" in refused.failure
    task = world.ledger.tasks[first.name]
    go(world, ("recover", 0), *[WORK] * 4)
    assert world.audit.read_by(task) == Counter(task.inputs)
    play_out(world)


def test_results_that_take_longer_than_the_deadline_arrive_and_silence_no_schedd(world):
    helpers, timeouts = world.service.worker.condor._helpers, []
    call = helpers.call

    def over_a_slow_link(name, arguments, deadline_s):
        if name == "fetch" and arguments[2].count(".zip") * 200 > deadline_s:
            timeouts.append(deadline_s)
            raise CallFailed("no answer", timed_out=True)
        return call(name, arguments, deadline_s)

    helpers.call = over_a_slow_link
    go(world, ("submit", ["ok"] * 4, "north", "alice", 2_000_000))
    for _ in range(12):
        record = go(world, ("work", MINUTE))
        assert not world.service.worker.stats.get("north").unreachable
    assert len(timeouts) > 1 and (record.status, record.counts) == (Status.COMPLETED, {"finished": 4})


def test_a_poll_reads_only_the_record_of_a_task_whose_jobs_stand_as_before(world, monkeypatch):
    go(world, *[("submit", ["slow-ok"] * 2)] * 3, WORK, WORK, WORK)
    store, read = world.service.worker.store, []
    loaded = store._loaded
    monkeypatch.setattr(store, "_loaded", lambda *arguments: read.append(arguments[:2]) or loaded(*arguments))
    world.wait(HOUR)
    world.recur("LookAtSchedds")
    assert [part for _, part in read] == ["record"] * 3
    world.end_job(0)
    world.pool()
    world.recur("LookAtSchedds")
    assert len({name for name, part in read if part != "record"}) == 1


def test_after_a_restore_a_round_that_never_started_leaves_its_jobs_to_the_later_one(world):
    go(world, ("submit", ["ok", "slow-ok"], "south"), ("serve",), ("back_up",), ("remove", 0), ("kill", 0))
    go(world, ("work", 16 * MINUTE), ("resubmit", 0), WORK, WORK, WORK)
    go(world, ("restore",), ("recur", "LookAtSchedds"), ("recur", "CatchUp"), WORK, WORK, WORK)
    record = go(world, ("work", 7 * HOUR), WORK, WORK)
    assert [round_.state for round_ in record.rounds] == ["cancelled", "ended"]
    assert (record.status, record.counts) == (Status.COMPLETED, {"finished": 2})


@pytest.mark.parametrize("error", [errno.EIO, errno.EACCES, errno.ENOENT])
def test_an_outage_of_the_artifact_store_fails_no_job_that_awaits_its_delivery(world, monkeypatch, error):
    go(world, ("submit", ["ok"], "north", "bob"), ("serve",), ("pool",), ("wait", 30), ("pool",))
    assert go(world, ("recur", "LookAtSchedds"), ("recur", "CollectResults")).rounds[0].undelivered
    with monkeypatch.context() as patch:
        patch.setattr(world.store, "open", Mock(side_effect=OSError(error, os.strerror(error))))
        record = world.service.worker.store.get(go(world).name)
        Deliver().run(world.service.worker, record.name)
    assert world.service.worker.store.get(record.name).counts == {"transferring": 1}
    assert [(record.status, len(record.rounds)) for record in play_out(world)] == [(Status.COMPLETED, 1)]


def packed(*plots, output_bytes=100):
    return "submit", plots, None, "alice", output_bytes, False, len(plots)


def attempts(world):
    jobs = next(iter(world.checks.jobs.values()))
    return {job.id: [attempt.exit_code for attempt in job.attempts] for job in jobs.values()}


def test_a_job_of_a_pack_has_the_usual_retries_after_the_usual_delay(world):
    record = go(world, packed("passing passing passing", "ok", "memory"), *[WORK] * 8)
    assert attempts(world) == {"1": [8001], "2": [0], "3": [50660, 0]} and not record.ended
    go(world, *[("work", 16 * MINUTE), WORK, WORK] * 3)
    assert attempts(world) == {"1": [8001] * 3, "2": [0], "3": [50660, 0]} and go(world).ended
    play_out(world)


def test_jobs_that_a_lost_slot_may_have_stored_are_rerun_and_never_recovered(world):
    go(world, ("submit_alike", ["ok"], ["ok", "slow-ok"]), *[WORK] * 3, ("evict", 0, False), ("kill", 0))
    go(world, *[WORK] * 3, ("recover", 0))
    assert len(world.checks.records) == 2 and len(world.ledger.at_the_site) == 2
    go(world, ("resubmit", 0))
    assert [record.status for record in play_out(world)] == [Status.COMPLETED] * 2


def test_a_restored_record_finds_the_results_of_a_tidied_pack(world):
    go(world, packed("ok", "final", "ok", output_bytes=2_000_000), WORK, ("back_up",), *[WORK] * 5)
    go(world, *[("work", HOUR)] * 2)
    assert (world.dags[0].folder / "jobs/result.1.0.zip").read_text().startswith("stored as 1=")
    go(world, ("restore",), *[WORK] * 5)
    assert attempts(world) == {"1": [0], "2": [8002], "3": [0]}
    play_out(world)
