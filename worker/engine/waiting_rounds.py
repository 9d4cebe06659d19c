"""A large task: jobs that are too many for one DAG are divided into rounds, which wait to begin.

All of these rounds are stored at once, so every job is in a round from the start.
"""

from worker import clock
from worker.contracts.actions import Context, NextRound
from worker.contracts.storage import TaskStore, Write
from worker.engine import steps
from worker.model.base import replace
from worker.model.history import id_set, summed_up, with_jobs
from worker.model.job_ids import IdSet
from worker.model.jobs import JobState, Nodes, job_order
from worker.model.record import Record, Round, RoundCopy, RoundState
from worker.model.request import LOCAL

_KILLED = "It was killed before its round began."
_TAKEN_OVER = "A later round has taken it over."


def divided(context: Context, round_: Round, nodes: Nodes) -> list[tuple[Round, Nodes]]:
    """Return a new round as it is, or else its parts. Only the first of them does not wait."""
    most = context.settings.limits.max_round_jobs
    if len(nodes) <= most or context.request.origin != LOCAL:
        return [(round_, nodes)]
    ids, parts = sorted(nodes, key=job_order), []
    starts = range(0, len(ids), most)
    for index, start in enumerate(starts):
        own = {job_id: nodes[job_id] for job_id in ids[start : start + most]}
        reason = f"{round_.reason}, part {index + 1} of {len(starts)}"
        part = summed_up(replace(round_, number=round_.number + index, reason=reason), own)
        copy = context.artifacts.save(RoundCopy(round=part, nodes=own))
        parts.append((replace(part, part=copy, state=RoundState.WAITING if index else part.state), own))
    return parts


def next_waiting_round(context: Context, *, at_most: int) -> NextRound | None:
    """Begin the first waiting round, if fewer than `at_most` such rounds are live, and the task has room."""
    record, store = context.record, context.services.store
    if not record.waiting_rounds:
        return None
    if clock.now() >= record.expires:
        context.task.update(lambda r: steps.cancel_waiting(r, "The task has reached the end of its life."))
        return None
    # After a restore, a task that has been recovered can learn of rounds whose input the recovery has.
    if record.recovered_as and not record.waiting_rounds[0].resubmitted:
        context.task.update(lambda r: steps.cancel_waiting(r, f"{record.recovered_as} has taken over."))
        return None
    live = record.live_rounds
    if len(live) >= context.settings.jobs.max_live_rounds or sum(bool(r.part) for r in live) >= at_most:
        return None
    store.update(record.name, lambda newest: without_unwanted_jobs(store, newest))
    begun = context.task.update(_with_first_planned).unsent_round
    return NextRound(f"Round {begun.number} begins: {begun.reason}.") if begun else None


def _with_first_planned(record: Record) -> Record:
    for round_ in record.waiting_rounds[:1]:
        record = record.with_round(round_.number, state=RoundState.PLANNED, sandbox=record.sent_sandbox)
    return record


def without_unwanted_jobs(store: TaskStore, record: Record) -> Write:
    """End the waiting jobs that are killed, or that a restored record has found in a later round.

    They stay in their round, and are left out of its DAG.
    """
    killed, ended = IdSet.of_ranges(record.killed_jobs), {}
    for round_ in record.waiting_rounds:
        later = IdSet.of_ranges(*(other.jobs for other in record.rounds[round_.number + 1 :]))
        waiting = id_set(round_, JobState.UNSUBMITTED)
        unwanted = waiting & (killed | later)
        notes = dict.fromkeys(waiting & later, _TAKEN_OVER)
        before = store.jobs(record.name, round_.number, unwanted)
        if after := {
            job_id: replace(node, state=JobState.KILLED, note=notes.get(job_id, _KILLED), since=clock.now())
            for job_id, node in before.items()
        }:
            record, ended[round_.number] = with_jobs(record, round_.number, before, after), after
        if not waiting - unwanted:
            record = record.with_round(round_.number, state=RoundState.CANCELLED, reason="No job was left.")
    return Write(record, jobs=ended)
