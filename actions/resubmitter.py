"""DagmanResubmitter: the last action. It waits for jobs to end, then starts a round or ends the task."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from itertools import islice
from typing import NamedTuple

from actions.following.destination import keeps_failing
from worker import clock
from worker.api import (
    SPLITTERS,
    SUBMISSION,
    Action,
    Change,
    Command,
    Context,
    Done,
    End,
    JobHistory,
    JobState,
    NextRound,
    Node,
    Nodes,
    Plan,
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
from worker.engine.outcome import announce_failures, fail_lost_jobs, failure_of, with_incomplete_jobs
from worker.engine.reruns import STAGES_BEFORE_TAIL, Rerun, chosen_by_user, reruns_for, still_wanted
from worker.engine.waiting_rounds import next_waiting_round
from worker.model.dataset import some_of
from worker.model.gaps import jobs_for
from worker.model.history import count_states, failing_site_warning, failing_sites, ids_with
from worker.model.jobs import as_ranges, from_ranges
from worker.model.ledger import Ledger
from worker.model.request import LOCAL
from worker.model.waiting import FOR_JOBS
from worker.store.ledger import ledger_of, ran_elsewhere
from worker.store.task_jobs import TaskJobs

Jobs = Mapping[str, JobHistory]

HUNG = (
    "Some jobs ran out of time having used almost no CPU. They seem to hang, so they were not given more "
    "time. Their logs show where they stood; if they do need longer, resubmit with --maxjobruntime."
)


class Planned(NamedTuple):
    round: Round
    nodes: Nodes
    later: tuple[str, ...]
    """Jobs that belong to another plan. A round has only one plan, so these wait for the next round."""
    without_work: tuple[str, ...] = ()
    """Jobs that are not run, because other jobs now have all their input."""


def round_of(context: Context, jobs: Jobs, asked: Mapping[str, Resources], reason: str) -> Planned:
    """Run jobs again with the work that they last had."""
    source = jobs[next(iter(asked))].round
    nodes = {job_id: Node(asked=asked[job_id]) for job_id in asked if jobs[job_id].round.plan == source.plan}
    given_up = source.schedd if source.state is RoundState.ABANDONED else None
    round_ = Round(
        number=len(context.record.rounds),
        plan=source.plan,
        stage=source.stage,
        size=len(nodes),
        reason=reason,
        exhausted=(given_up,) if given_up else (),
        refused_by=tuple(dict.fromkeys(schedd for job_id in nodes for schedd in jobs[job_id].refused_by)),
        sandbox=context.record.sent_sandbox,
    )
    return Planned(round_, nodes, tuple(job_id for job_id in asked if job_id not in nodes))


def round_by_ledger(
    context: Context,
    asked: Mapping[str, Resources],
    reason: str,
    *,
    force: bool = False,
    ledger: Ledger | None = None,
) -> Planned:
    """Like `round_of`, for jobs that have succeeded before, whose input other jobs may now share.

    Input that a finished job left unread goes to a new job, at another site if there is one. A failed job, or
    with `force` a finished one, runs again itself, without the input that other jobs have taken over.
    """
    ledger = ledger or ledger_of(context.services, context.record.name)
    task = ledger.tasks[0]
    round_, nodes, later, _ = round_of(context, task.jobs, asked, reason)
    again = {job_id for job_id in nodes if force or task.jobs[job_id].state is not JobState.FINISHED}
    shares, owed = ledger.shares(task), ledger.owed(task)
    work = {job_id: part for job_id in nodes if (part := (shares if job_id in again else owed).get(job_id))}
    planned = jobs_for(task, work, again)
    new_nodes = {
        spec.id: Node(asked=asked[old] if old in again else _elsewhere(asked[old], task.jobs[old]))
        for old, spec in planned
    }
    plan = context.artifacts.save(Plan(jobs=[spec for _, spec in planned], stage=round_.stage))
    round_ = replace(round_, plan=plan, size=len(new_nodes))
    return Planned(round_, new_nodes, later, tuple(job_id for job_id in nodes if job_id not in work))


def _may_share_input(job: JobHistory, record: Record) -> bool:
    """Whether jobs of a later round may have been given input that this job left unread.

    A restored record can have such a round without knowing of this job's success.
    """
    later = [round_ for round_ in record.rounds[job.round.number + 1 :] if round_.plan != job.round.plan]
    return job.round.stage != "probe" and any(job.once_succeeded or round_.caught_up for round_ in later)


def _excusing(jobs: Jobs, without_work: Iterable[str]) -> Change:
    excused = [job_id for job_id in without_work if jobs[job_id].state is not JobState.FINISHED]
    return lambda record: replace(record, excused=(*record.excused, *excused))


def _elsewhere(asked: Resources, job: JobHistory) -> Resources:
    site = job.last_attempt and job.last_attempt.site
    return replace(asked, avoid=tuple(dict.fromkeys((*asked.avoid, site)))) if site else asked


class DagmanResubmitter(Action):
    needs = (SUBMISSION,)
    makes = ()
    last = True

    def run(self, context: Context) -> Done:
        if context.record.unsent_round:
            return NextRound(f"Round {context.round.number} has yet to be submitted.")
        record = context.record
        jobs = _jobs_that_matter(context)
        announce_failures(context, _without_replacement(jobs, context))
        _warn_of_hung_jobs(context, jobs.values())
        if any(round_.paused for round_ in record.live_rounds):
            raise _wait_for_jobs()  # start no new round while one of the task's DAGs is on hold
        # Waiting rounds come first, but leave room for one DAG of reruns. So neither waits for the other.
        if begun := _waiting_round(context, at_most=context.settings.jobs.max_live_rounds - 1):
            return begun
        if record.resubmits:
            _wait_below_round_limit(context)
            _avoid_failing_sites(context)
            return _users_round(context, jobs)
        can_store = not keeps_failing(record, context.settings)
        # The next stage is planned in any case: only its jobs let a resubmit reach the input that is left.
        further_round = _further_round if can_store else _next_stage
        if _may_rerun_automatically(record) and (further := further_round(context, jobs)):
            _avoid_failing_sites(context)
            return further
        if begun := _waiting_round(context, at_most=1):  # for a task that may have only one live DAG
            return begun
        if record.live_rounds or record.files_on_their_way:
            raise _wait_for_jobs()
        ledger = None if ran_elsewhere(record) else ledger_of(context.services, record.name, in_brief=True)
        if ledger and (lost := ledger.tasks[0].lost):
            fail_lost_jobs(context.services, ledger.tasks[0], lost)
            raise _wait_for_jobs(seconds=0.1)
        _avoid_failing_sites(context)
        if can_store and ledger and (rest := _round_for_unread_input(context, ledger)):
            return rest
        jobs = ledger.tasks[0].jobs if ledger else jobs
        announce_failures(context, jobs.values())
        return _end(record, jobs, ledger)


def _waiting_round(context: Context, *, at_most: int) -> Done | None:
    if begun := next_waiting_round(context, at_most=at_most):
        _avoid_failing_sites(context)
    return begun


def _wait_for_jobs(seconds: float | None = None) -> Wait:
    return Wait("Following the jobs.", seconds=seconds, code=FOR_JOBS)


def _may_rerun_automatically(record: Record) -> bool:
    """Whether automatic rounds are allowed. After `recover` they are not: the recovery has that input."""
    return clock.now() < record.expires and not record.recovered_as


def _jobs_that_matter(context: Context) -> Jobs:
    record = context.record
    if record.is_large and record.rounds[0].stage == "jobs":
        asked_for = record.resubmits[0].job_ids if record.resubmits else ()
        return TaskJobs(context.services.store, record).chosen(asked_for, JobState.FAILED)
    return _failed_jobs(context) if _only_failures_matter(record) else context.histories()


def _only_failures_matter(record: Record) -> bool:
    """Whether the failed jobs are enough to decide what is next.

    The others, maybe thousands, are not read.
    """
    summed_up = all(r.live or (r.state is RoundState.ENDED and r.ids is not None) for r in record.rounds)
    goes_on = bool(record.live_rounds or record.files_on_their_way)
    return goes_on and summed_up and not record.resubmits and record.rounds[0].stage == "jobs"


def _failed_jobs(context: Context) -> Jobs:
    record = context.record
    ids = set().union(*(ids_with(round_, JobState.FAILED) for round_ in record.rounds))
    return job_histories(
        record, {r.number: context.services.store.jobs(record.name, r.number, ids) for r in record.rounds}
    )


def _warn_of_hung_jobs(context: Context, jobs: Collection[JobHistory]) -> None:
    share = context.settings.jobs.hung_below
    hung = {job.id for job in jobs if job.state is JobState.FAILED and job.hung(share)}

    def warned(record: Record) -> Record:
        stays_failed = hung.difference(*(request.job_ids for request in record.resubmits))
        return record.with_warnings([HUNG], until_resubmit=True) if stays_failed else record

    if hung and HUNG not in context.record.warnings:
        context.task.update(warned)


def _avoid_failing_sites(context: Context) -> None:
    """Note the sites that new rounds should avoid.

    This reads every job, so it is done only before a new round and at the end.
    """
    if context.record.is_large:
        batches: Iterable[Jobs] = TaskJobs(context.services.store, context.record).in_batches()
    else:
        batches = [context.histories()]
    sites = failing_sites(job for jobs in batches for job in jobs.values())

    def avoiding(record: Record) -> Record:
        record = record.without_warnings([*map(failing_site_warning, record.avoided_sites)])
        return replace(record.with_warnings(map(failing_site_warning, sites)), avoided_sites=sites)

    if sites != context.record.avoided_sites:
        context.task.update(avoiding)


def _reruns(jobs: Iterable[JobHistory], context: Context) -> dict[str, Rerun]:
    return reruns_for(jobs, context.record, context.request, context.settings)


def _wait_below_round_limit(context: Context) -> None:
    """Wait if the task has as many live DAGs as it may. The end of a round wakes it."""
    if len(context.record.live_rounds) >= (limit := context.settings.jobs.max_live_rounds):
        raise Wait(f"Some jobs wait for a new round until one of the task's {limit} running DAGs has ended.")


def _further_round(context: Context, jobs: Jobs) -> Done | None:
    if any(rerun.before_next_stage for rerun in _reruns(jobs.values(), context).values()):
        return _automatic_round(context, jobs)
    return _next_stage(context, jobs) or _automatic_round(context, jobs)


def _without_replacement(jobs: Jobs, context: Context) -> list[JobHistory]:
    """Return the jobs whose failure would be final: neither a rerun nor a later stage will replace them."""
    reruns = _reruns(jobs.values(), context)
    return [
        job for job in jobs.values() if job.round.stage not in STAGES_BEFORE_TAIL and job.id not in reruns
    ]


def _users_round(context: Context, jobs: Jobs) -> Done:
    request = context.record.resubmits[0]
    try:
        check_access(context.record.user, Command.RESUBMIT, context.settings)
        # An automatic round may have taken some of the jobs since the request was accepted.
        request = still_wanted(request, context.record, jobs)
        reruns, warnings = chosen_by_user(request, context.record, jobs, context.settings)
    except Refuse as refusal:
        return Done(
            "Dropped a resubmit request.",
            warnings=[f"A resubmit request was not carried out. {refusal}"],
            until_resubmit=True,
            change=lambda record: replace(record, resubmits=record.resubmits[1:]),
        )
    reason = "a resubmission was asked for"
    round_, nodes, later, without_work = (
        round_by_ledger(context, reruns, reason, force=request.force)
        if any(jobs[i].once_succeeded or _may_share_input(jobs[i], context.record) for i in reruns)
        else round_of(context, jobs, reruns, reason)
    )
    round_ = replace(round_, sandbox=request.sandbox or round_.sandbox, resubmitted=True)
    left = (replace(request, job_ids=later),) if later else ()
    taken = sorted(
        {*context.record.resubmits[0].job_ids} - {*reruns} - from_ranges(context.record.killed_jobs)
    )
    if taken:
        warnings.append(
            f"Job(s) {', '.join(taken[:20])} were already running again, and keep their resources."
        )
    if without_work:
        warnings.append(f"Job(s) {some_of(without_work)} did not run again: other jobs have all their input.")

    def carried_out(record: Record) -> Record:
        return replace(
            _excusing(jobs, without_work)(record),
            resubmits=(*left, *record.resubmits[1:]),
            incomplete_jobs=as_ranges(from_ranges(record.incomplete_jobs) - (reruns.keys() - {*later})),
        )

    if not nodes:
        return Done("No job had to run again.", warnings, change=carried_out, until_resubmit=True)
    return NextRound(
        f"Round {round_.number} reruns {len(nodes)} job(s): {round_.reason}.",
        warnings=warnings,
        until_resubmit=True,
        new_round=(round_, nodes),
        change=carried_out,
    )


def _next_stage(context: Context, jobs: Jobs) -> Done | None:
    if not context.record.rounds or context.record.rounds[0].stage == "jobs":
        return None
    name = next(
        name for name in SPLITTERS.entries() if name.lower() == context.request.data.splitting.lower()
    )
    stage = context.services.plugin(SPLITTERS, name).next_stage(context, jobs)
    if stage is None:
        return None

    def excuse(record: Record) -> Record:
        return replace(record, excused=tuple(dict.fromkeys((*record.excused, *stage.excused))))

    if stage.plan is None:
        context.task.update(excuse)
        return None
    _wait_below_round_limit(context)
    return NextRound(stage.reason, new_round=round_for(context, stage.plan, stage.reason), change=excuse)


def _automatic_round(context: Context, jobs: Jobs) -> Done | None:
    reruns = _reruns(jobs.values(), context)
    if not reruns:
        return None
    left_s = {
        i: jobs[i].node.since + rerun.delay_s - clock.now() for i, rerun in reruns.items() if rerun.delay_s
    }
    if left_s.keys() == reruns.keys() and (first_s := min(left_s.values())) > 0:
        raise Wait(
            "Retries, and jobs that a schedd has refused again, wait for their round.", seconds=first_s
        )
    reruns = {i: rerun for i, rerun in reruns.items() if left_s.get(i, 0) <= context.settings.jobs.gather_s}
    _wait_below_round_limit(context)
    # Wait a little: other jobs of the round are likely to fail in the same way, and can share the DAG.
    waited = clock.now() - min(jobs[job_id].node.since for job_id in reruns)
    if waited < context.settings.jobs.gather_s and any(jobs[job_id].round.live for job_id in reruns):
        raise Wait("Gathering failed jobs for a new round.", seconds=context.settings.jobs.gather_s - waited)
    why = ", ".join(sorted({rerun.why for rerun in reruns.values()}))
    asked = {job_id: rerun.asked for job_id, rerun in reruns.items()}
    round_, nodes, _, without_work = (
        round_by_ledger(context, asked, why)
        if any(_may_share_input(jobs[job_id], context.record) for job_id in asked)
        else round_of(context, jobs, asked, why)
    )
    if not nodes:
        return Done("No job had to run again.", change=_excusing(jobs, without_work))
    refused = (jobs[job_id] for job_id in asked if job_id in nodes and jobs[job_id].refused_by)
    return NextRound(
        f"Round {round_.number} reruns {len(nodes)} job(s): {why}.",
        warnings=[f"At {job.round.schedd}: {job.attempts[-1].message}" for job in islice(refused, 1)],
        until_resubmit=True,
        new_round=(round_, nodes),
        change=_excusing(jobs, without_work),
    )


def _round_for_unread_input(context: Context, ledger: Ledger) -> Done | None:
    """Try once more the input that finished jobs have skipped.

    That takes new job ids, so it is not done for a task from a front end.
    """
    task = ledger.tasks[0]
    if context.record.origin != LOCAL or clock.now() >= context.record.expires:
        return None
    asked = {
        job_id: task.jobs[job_id].last_asked
        for job_id in ledger.owed(task)
        if (attempt := task.accepted.get(job_id)) and not attempt.spec.rest_of and not attempt.is_in_doubt
    }
    if not asked:
        return None
    whole = None if task.settled_jobs else ledger
    round_, nodes, *_ = round_by_ledger(context, asked, "finished jobs left input unread", ledger=whole)
    return NextRound(
        f"Round {round_.number} has {len(nodes)} job(s) for what job(s) {some_of(asked)} left unread.",
        new_round=(round_, nodes),
    )


def _end(record: Record, jobs: Jobs, ledger: Ledger | None) -> End:
    failure, jobs_failed = failure_of(record, jobs, ledger)
    counts = Counter(count_states(jobs)) + Counter(finished=ledger.tasks[0].settled_jobs if ledger else 0)

    def ended(record: Record) -> Record:
        record = replace(record.with_failure(failure, jobs_failed=jobs_failed), counts=dict(counts))
        return with_incomplete_jobs(record, ledger) if ledger else record

    return End(
        failure or f"All {counts.total()} job(s) are done.",
        status=Status.FAILED if failure else Status.COMPLETED,
        change=ended,
    )
