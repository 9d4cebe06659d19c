"""Plans a further round from jobs that have ended."""

from collections.abc import Mapping
from typing import NamedTuple

from worker.api import Context, JobHistory, JobState, Node, Nodes, Plan, Resources, Round, RoundState, replace
from worker.model.gaps import jobs_for
from worker.model.ledger import Ledger
from worker.store.ledger import ledger_of

Jobs = Mapping[str, JobHistory]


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


def _elsewhere(asked: Resources, job: JobHistory) -> Resources:
    site = job.last_attempt and job.last_attempt.site
    return replace(asked, avoid=tuple(dict.fromkeys((*asked.avoid, site)))) if site else asked
