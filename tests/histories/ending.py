"""Once the faults stop, every task must end, and end rightly."""

from tests.histories.ads import BY_USER, HELD, SPOOLING
from tests.histories.ledger import FULL_SPOOL, LOSSES
from tests.histories.story import DAY, HOUR
from worker.api import JobState, RoundState, Status
from worker.model.jobs import StoppedBy
from worker.store.restarts import unknown_dags

MOST_ROUNDS_OF_WORK = 120
SHORT_S = 35


def play_out(world):
    """The traps that have been laid still go off."""
    pause_s, before = SHORT_S, None
    for _ in range(MOST_ROUNDS_OF_WORK):
        world.happen("mend")
        for dag in world.dags:
            if dag.status == HELD and dag.values["HoldReasonCode"] == BY_USER:
                dag.release()
        world.happen("work", pause_s)
        if _is_over(world):
            break
        now = _progress(world)
        pause_s, before = min(pause_s * 12, 6 * HOUR) if now == before else SHORT_S, now
    else:
        notes = {r.name: (r.status, r.note, r.holdups, r.counts) for r in world.checks.records.values()}
        world.story.require(False, f"The service is stuck: {notes}")
    for task in world.ledger.tasks.values():
        _has_ended_rightly(world, task, world.checks.records.get(task.name))
    world.story.raise_if_broken()
    ended = list(world.checks.records.values())
    _leaves_nothing(world)
    return ended


def _progress(world):
    return [schedd.changes for schedd in world.schedds.values()], [
        (record.turns, record.counts, record.rounds) for record in world.checks.records.values()
    ]


def _is_over(world):
    for record in world.checks.records.values():
        task = world.ledger.tasks[record.name]
        behind = any(dag.has_run and dag.cluster in dag.schedd.queue for dag in task.unknown)
        if not record.ended or record.files_on_their_way or any(r.watched for r in record.rounds):
            return False
        if (behind and not task.excuse) or any(dag.startable() for dag in task.dags):
            return False
    return True


def _has_ended_rightly(world, task, record):
    require = world.story.require
    if record is None:
        expired = world.story.now > task.created + world.settings.engine.keep_days * DAY
        require(not task.accepted or expired or task.purged, f"{task} is lost.")
        return
    world.ledger.tally[f"tasks {record.status}"] += 1
    world.ledger.tally["tasks divided into rounds"] += record.is_large
    require(not record.waiting_rounds, f"{task} has ended, and a round of it waits.")
    world.audit.check(task, record)
    if task.excuse:
        return
    jobs = world.checks.jobs[task.name]
    runs = [*task.successes.values()]
    is_done = jobs.keys() == task.successes.keys() and {name for run in runs for name in run.read} == {
        *task.inputs
    }
    if record.status is Status.KILLED or task.kill_accepted or (task.must_be_killed and not task.abandoned):
        require(record.status is Status.KILLED, f"{task} was killed, and is {record.status}.")
    elif is_done:
        require(
            record.status is Status.COMPLETED, f"All jobs of {task} succeeded, and it is {record.status}."
        )
    elif record.status is Status.SUBMITREFUSED:
        require(record.recovers and not task.successes, f"{task} was refused: {record.failure}")
    elif record.status is Status.SUBMITFAILED:
        require(
            task.worn_out or task.abandoned or world.story.now > record.expires,
            f"{task} failed for no reason.",
        )
    elif record.status is not Status.COMPLETED:  # which the audit has judged
        require(record.status is Status.FAILED, f"{task} has work left, and is {record.status}.")
        for job in jobs.values():
            if job.id not in task.successes and not task.waived[job.id]:
                require(_may_fail(world, task, record, job), f"Job {job.id} of {task} failed for no reason.")
    for job in jobs.values():
        is_right = job.state is JobState.FINISHED if job.id in task.successes else job.state.final
        require(is_right, f"{task} has ended, and job {job.id} is {job.state}.")


def _may_fail(world, task, record, job):
    if world.story.now > record.expires or record.kill or task.kill_asked or record.recovered_as:
        return True
    if job.round.state is RoundState.CANCELLED or task.worn_out:
        return task.worn_out or task.abandoned
    if any(dag.disturbed for dag in task.dags if dag.token == job.round.token):
        return True
    fate, tries = task.last_fates.get(job.id), len(job.node.attempts)
    tries += any(node.stopped_by is StoppedBy.RETRY for _, node in job.parts[-2:-1])
    if fate == "memory":
        return job.node.asked.memory_mb == world.settings.limits.max_resubmit_memory_mb
    return fate in ("final", *LOSSES, "full-unlogged") or (
        fate in ("passing", *FULL_SPOOL) and tries > world.settings.jobs.retries
    )


def _leaves_nothing(world):
    require = world.story.require
    world.faults.clear()
    world.happen("recur", "LookAtSchedds")
    world.happen("recur", "SweepStrays")
    reported = {dag.task for dag in unknown_dags(world.redis)}
    for dag in world.dags:
        if dag.task.name not in world.checks.records:
            require(
                not dag.startable() or dag.task.name in reported, f"{dag} has no record, and is not reported."
            )
        elif dag.status == HELD and dag.values["HoldReasonCode"] == SPOOLING and not dag.has_files:
            require(world.ledger.tally["restores"], f"{dag} can never start, and stays in the queue.")
    world.wait((world.settings.engine.keep_days + 1) * DAY)
    world.happen("recur", "Expire")
    require(not world.checks.records, f"{list(world.checks.records)} did not expire.")
    world.story.raise_if_broken()
