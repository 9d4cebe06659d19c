"""DagmanResubmitter: the last link. It waits for jobs to end, then starts a round or ends the task."""

from collections import Counter
from collections.abc import Iterable, Mapping

from actions.failures import announce_failures
from actions.resubmitter.lessons import note_failing_sites, tell_of_hung_jobs
from worker import clock
from worker.api import (
    SPLITTERS,
    SUBMISSION,
    Action,
    Command,
    Context,
    Done,
    End,
    JobHistory,
    JobState,
    NextRound,
    Node,
    Nodes,
    Record,
    Refuse,
    Resources,
    Round,
    RoundState,
    Status,
    Wait,
    job_histories,
    replace,
    round_for,
)
from worker.engine.admission import check_access
from worker.engine.automatic_reruns import INTERRUPTED, LEFT_TO_THE_TAIL, Rerun, reruns_for
from worker.engine.reruns import chosen_by_user, still_wanted
from worker.model.failures import jobs_failure
from worker.model.history import count_states
from worker.model.id_ranges import from_ranges
from worker.model.progress import ids_with
from worker.model.waiting import FOLLOWING
from worker.store.job_reports import with_all_lumis

Jobs = Mapping[str, JobHistory]


class DagmanResubmitter(Action):
    needs = (SUBMISSION,)
    makes = ()
    last = True

    def run(self, context: Context) -> Done:
        if context.record.unsent_round:
            return NextRound(f"Round {context.round.number} has yet to be submitted.")
        record = context.record
        jobs = _failed_jobs(context) if _only_failures_matter(record) else context.histories()
        announce_failures(context, _given_up(jobs, context))
        tell_of_hung_jobs(context, jobs.values())
        if any(round_.paused for round_ in record.live_rounds):
            raise Wait(FOLLOWING)  # whoever holds one of the task's DAGs wants no other
        if record.resubmits:
            _await_room(context)
            note_failing_sites(context)
            return _users_round(context, jobs)
        if clock.now() < record.expires and (further := _further_round(context, jobs)):
            note_failing_sites(context)
            return further
        if record.live_rounds or record.files_on_their_way:
            raise Wait(FOLLOWING)
        announce_failures(context, jobs.values())
        note_failing_sites(context)
        return _end(record, jobs)


def _only_failures_matter(record: Record) -> bool:
    """Then the other jobs, which may be thousands, are not read."""
    summed_up = all(r.live or (r.state is RoundState.ENDED and r.ids is not None) for r in record.rounds)
    goes_on = bool(record.live_rounds or record.files_on_their_way)
    return goes_on and summed_up and not record.resubmits and record.rounds[0].stage == "jobs"


def _failed_jobs(context: Context) -> Jobs:
    record = context.record
    ids = set().union(*(ids_with(round_, JobState.FAILED) for round_ in record.rounds))
    return job_histories(
        record, {r.number: context.services.store.jobs(record.name, r.number, ids) for r in record.rounds}
    )


def _reruns(jobs: Iterable[JobHistory], context: Context) -> dict[str, Rerun]:
    return reruns_for(jobs, context.record, context.request, context.settings)


def _await_room(context: Context) -> None:
    """The end of a round wakes the task."""
    if len(context.record.live_rounds) >= (limit := context.settings.jobs.max_live_rounds):
        raise Wait(f"Some jobs wait for a new round until one of the task's {limit} running DAGs has ended.")


def _further_round(context: Context, jobs: Jobs) -> Done | None:
    # A later stage would take over the work of jobs that only a hold has stopped.
    if _reruns((job for job in jobs.values() if job.node.note == INTERRUPTED), context):
        return _automatic_round(context, jobs)
    return _next_stage(context, jobs) or _automatic_round(context, jobs)


def _given_up(jobs: Jobs, context: Context) -> list[JobHistory]:
    """Until the task ends, a later stage may still take over the work of a probe or processing job."""
    reruns = _reruns(jobs.values(), context)
    return [job for job in jobs.values() if job.round.stage not in LEFT_TO_THE_TAIL and job.id not in reruns]


def _users_round(context: Context, jobs: Jobs) -> Done:
    wish = context.record.resubmits[0]
    try:
        check_access(context.record.user, Command.RESUBMIT, context.settings)
        # An automatic round may have taken some of the jobs since the request was accepted.
        wish = still_wanted(wish, context.record, jobs)
        reruns, warnings = chosen_by_user(wish, context.record, jobs, context.settings)
    except Refuse as refusal:
        return Done(
            "Dropped a resubmit request.",
            warnings=[f"A resubmit request was not carried out. {refusal}"],
            change=lambda record: replace(record, resubmits=record.resubmits[1:]),
        )
    round_, nodes = _round_of(context.record, jobs, reruns, "a resubmission was asked for")
    rest = tuple(job_id for job_id in reruns if job_id not in nodes)
    left = (replace(wish, job_ids=rest),) if rest else ()
    taken = sorted(
        {*context.record.resubmits[0].job_ids} - {*reruns} - from_ranges(context.record.killed_jobs)
    )
    if taken:
        warnings.append(
            f"Job(s) {', '.join(taken[:20])} were already running again, and keep their resources."
        )
    return NextRound(
        f"Round {round_.number} reruns {len(nodes)} job(s): {round_.reason}.",
        warnings=warnings,
        new_round=(round_, nodes),
        change=lambda record: replace(record, resubmits=(*left, *record.resubmits[1:])),
    )


def _next_stage(context: Context, jobs: Jobs) -> Done | None:
    if not context.record.rounds or context.record.rounds[0].stage == "jobs":
        return None
    name = next(
        name for name in SPLITTERS.entries() if name.lower() == context.request.data.splitting.lower()
    )
    stage = context.services.plugin(SPLITTERS, name).next_stage(
        context, with_all_lumis(jobs, context.artifacts)
    )
    if stage is None:
        return None

    def excuse(record: Record) -> Record:
        return replace(record, excused=tuple(dict.fromkeys((*record.excused, *stage.excused))))

    if stage.plan is None:
        context.task.update(excuse)
        return None
    _await_room(context)
    return NextRound(stage.reason, new_round=round_for(context, stage.plan, stage.reason), change=excuse)


def _automatic_round(context: Context, jobs: Jobs) -> Done | None:
    reruns = _reruns(jobs.values(), context)
    if not reruns:
        return None
    _await_room(context)
    # Others of the same round are likely to fail alike, and can share the DAG.
    waited = clock.now() - min(jobs[job_id].node.since for job_id in reruns)
    if waited < context.settings.jobs.gather_s and any(jobs[job_id].round.live for job_id in reruns):
        raise Wait("Gathering failed jobs for a new round.", seconds=context.settings.jobs.gather_s - waited)
    why = ", ".join(sorted({rerun.why for rerun in reruns.values()}))
    round_, nodes = _round_of(context.record, jobs, {i: rerun.asked for i, rerun in reruns.items()}, why)
    return NextRound(f"Round {round_.number} reruns {len(nodes)} job(s): {why}.", new_round=(round_, nodes))


def _round_of(
    record: Record, jobs: Jobs, reruns: Mapping[str, Resources], reason: str
) -> tuple[Round, Nodes]:
    """A round has one plan. Jobs of another stage's plan are left for the next."""
    source = jobs[next(iter(reruns))].round
    nodes = {
        job_id: Node(asked=asked)
        for job_id, asked in reruns.items()
        if jobs[job_id].round.plan == source.plan
    }
    given_up = source.schedd if source.state is RoundState.ABANDONED else None
    round_ = Round(
        number=len(record.rounds),
        plan=source.plan,
        stage=source.stage,
        size=len(nodes),
        reason=reason,
        exhausted=(given_up,) if given_up else (),
    )
    return round_, nodes


def _end(record: Record, jobs: Jobs) -> End:
    excused = set(record.excused)
    unfinished = [
        job for job in jobs.values() if job.state is not JobState.FINISHED and job.id not in excused
    ]
    failure = None
    if unfinished:
        cause, count = Counter(job.cause for job in unfinished).most_common(1)[0]
        killed = sum(job.state is JobState.KILLED for job in unfinished)
        failure = jobs_failure(len(unfinished), len(jobs), cause, count, killed)
    return End(
        failure or f"All {len(jobs)} job(s) are done.",
        status=Status.FAILED if failure else Status.COMPLETED,
        change=lambda record: replace(record, failure=failure, counts=count_states(jobs)),
    )
