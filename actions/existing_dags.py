"""Checks for existing DAGs of a task before a submission, so that no job runs twice."""

from actions.following.attempts import CLOCK_SLACK_S
from actions.following.catch_up import catch_up, copy_of
from actions.following.removals import kill_if_removed
from worker import clock
from worker.api import (
    Ad,
    Context,
    Done,
    Fail,
    Record,
    Refuse,
    Retry,
    RoundState,
    Status,
    Wait,
    all_of,
    equals,
    replace,
)
from worker.condor.dags import NEVER_SPOOLED, TOKEN, JobStatus, awaits_spool, has_started, jobs_of
from worker.condor.gateway import ScheddError
from worker.errors import LeaseLost
from worker.schedds.task_dags import ATTRIBUTES, Found, dags_of_task

_ASK_SCHEDD_AGAIN_S = 10
HELD_AGAIN_S = 60


def submitted(record: Record, number: int) -> Record:
    record = record.with_round(number, state=RoundState.SPOOLED, spooled_at=clock.now())
    return replace(record, status=Status.SUBMITTED)


def resolve_commit(context: Context, number: int) -> Done | None:
    """Find out whether a committed DAG got its files. If not, remove it and clear the commit."""
    round_, condor = context.record.rounds[number], context.services.condor
    assert round_.schedd
    ours = jobs_of(context.record, round_)
    is_unknown = False
    try:
        removed = condor.remove(round_.schedd, all_of(ours, NEVER_SPOOLED), "Its files never arrived")
        ads = condor.query(round_.schedd, ours, ATTRIBUTES)
        if not ads and not removed:
            # A DAG that has started stays in the queue, unless somebody forces it out.
            ads = condor.history(round_.schedd, ours, ATTRIBUTES, context.record.created - CLOCK_SLACK_S)
            is_unknown = not ads and not ads.is_whole
    except ScheddError as error:
        raise Wait(
            f"Schedd {round_.schedd} does not answer, and only it knows whether the DAG of round {number} "
            f"has started. Nothing is submitted elsewhere until it does. ({error})",
            seconds=min(_ASK_SCHEDD_AGAIN_S, context.settings.schedds.look_interval_s),
        ) from None
    _stop_if_removed(context, [(round_.schedd, ad) for ad in ads])
    if is_unknown:
        # The poll ends the round, as it does for any DAG that has started and vanished.
        return Done(
            f"The DAG of round {number} has left {round_.schedd}, whose history does not say whether it ran.",
            change=lambda record: submitted(record, number).with_round(number, state=RoundState.STARTED),
        )
    if any(
        has_started(ad) or ad["JobStatus"] != JobStatus.REMOVED or ad["CRAB_DAGType"] == "Job" for ad in ads
    ):
        ran = any(has_started(ad) or ad["CRAB_DAGType"] == "Job" for ad in ads)
        state = RoundState.STARTED if ran else RoundState.SPOOLED
        return Done(
            f"Found the DAG of round {number} at {round_.schedd}, as cluster {round_.cluster}.",
            change=lambda record: submitted(record, number).with_round(number, state=state),
        )
    cleared = {"state": RoundState.PLANNED, "cluster": None, "spooled_at": None, "adopted": False}
    if _is_superseded(context, number):
        reason = "It never started, and a later round has taken over."
        cancelled = cleared | {"state": RoundState.CANCELLED, "reason": reason}
        return Done(
            f"Round {number} is not submitted again. {reason}",
            change=lambda record: record.without_token(number).with_round(number, **cancelled),
        )
    context.task.update(lambda record: record.without_token(number).with_round(number, **cleared))
    if round_.spooled_at:
        raise Retry(
            f"Schedd {round_.schedd} took the DAG's files, but never started it.", schedd=round_.schedd
        )
    return None


def _stop_if_removed(context: Context, found: list[Found]) -> None:
    """No poll may have seen yet that somebody has removed one of the task's DAGs."""
    ads = {(schedd, ad["ClusterId"]): ad for schedd, ad in found}
    for round_ in context.record.live_rounds:
        dag = ads.get((round_.schedd or "", round_.cluster))
        if kill_if_removed(context.services, context.record, round_, dag).kill:
            raise LeaseLost("the task was killed")


def _is_superseded(context: Context, number: int) -> bool:
    """Whether a later round has some of this round's jobs.

    After a restore, the record can learn of the later round without learning that this one has ended.
    """
    later = [round_.number for round_ in context.record.rounds[number + 1 :] if round_.cluster is not None]
    if not later:
        return False
    own = [job_id for job_id, node in context.task.nodes([number])[number].items() if not node.state.final]
    return any(context.services.store.jobs(context.record.name, other, own) for other in later)


def adopt_foreign(context: Context, number: int) -> Done | None:
    """Look for a DAG of this task that the record does not know, such as another TaskWorker's.

    Adopt it, wait for it or fail, but never submit a second DAG beside it.
    """
    services, record = context.services, context.task.record
    dags = dags_of_task(services, record, context.request.collector, record.rounds[number].schedd)
    if _remove_unsent(context, dags):
        dags = dags_of_task(services, record, context.request.collector, record.rounds[number].schedd)
    if catch_up(services, record, dags):
        raise LeaseLost("the record was behind")
    _stop_if_removed(context, dags)
    foreign = [(schedd, ad) for schedd, ad in dags if not _is_known(record, schedd, ad)]
    if not foreign:
        return None
    schedd, ad = min(
        foreign, key=lambda found: (found[1]["JobStatus"] > JobStatus.RUNNING, -found[1]["JobStatus"])
    )
    status, cluster = JobStatus(ad["JobStatus"]), ad["ClusterId"]
    found = f"{schedd} already has a DAG of this task (cluster {cluster}) that this service did not submit"
    # The new token has been at no schedd, so it needs no retiring.
    context.task.update(lambda record: record.with_round(number, token=None))
    if status is JobStatus.HELD and clock.now() < record.expires:
        raise Wait(
            f"{found}. It is held; waiting until it is released or removed.", seconds=_held_pause(context)
        )
    if status not in (JobStatus.IDLE, JobStatus.RUNNING) or number > 0 or record.is_large:
        raise Fail(
            f"{found}, and it is {status.name.lower()}. So that no job runs twice, nothing was submitted."
        )

    def adopt(record: Record) -> Record:
        taken = {"schedd": schedd, "cluster": cluster, "token": ad.get(TOKEN), "adopted": True}
        return submitted(record.without_token(number).with_round(number, **taken), number)

    return Done(
        f"Adopted cluster {cluster} at {schedd}.", warnings=[f"{found}; it was adopted."], change=adopt
    )


def check_recovered_tasks(context: Context) -> None:
    """Before a recovery's first DAG, check that the input that it was given is still missing.

    After a restore, `recover` may have used a record that lacked a round.
    """
    services, recovery = context.services, context.record
    while recovery.recovers and all(round_.cluster is None for round_ in recovery.rounds):
        if (origin := services.store.get(recovery.recovers)) is None:
            return
        catch_up(services, origin, dags_of_task(services, origin, context.request.collector))
        origin = services.store.require(origin.name)
        for round_ in origin.rounds:
            was_sent = round_.spooled_at is not None and round_.spooled_at < recovery.created
            if was_sent and (round_.live or (round_.ended_at or 0) > recovery.created):
                raise Refuse(
                    f"The record of {origin.name} was behind when it was recovered: its round "
                    f"{round_.number} may do the same work. Nothing was submitted. "
                    "Recover that task again when it has ended."
                )
        recovery = origin


def _remove_unsent(context: Context, dags: list[Found]) -> bool:
    """Remove our uncommitted DAGs that wait for their files. A restored record cannot tell if those come."""
    record = context.record
    committed = {round_.token for round_ in record.rounds if round_.cluster is not None}
    unsent = [
        (schedd, ad[TOKEN])
        for schedd, ad in dags
        if awaits_spool(ad) and ad.get(TOKEN) not in (None, *committed)
        if ad[TOKEN] in record.retired_tokens or copy_of(context.services, record, ad)
    ]
    for schedd, token in unsent:
        context.services.condor.remove(schedd, all_of(equals(TOKEN, token), NEVER_SPOOLED), "Never committed")
    return bool(unsent)


def _held_pause(context: Context) -> float:
    return min(HELD_AGAIN_S, 6 * context.settings.schedds.look_interval_s)


def _is_known(record: Record, schedd: str, ad: Ad) -> bool:
    if ad.get(TOKEN):
        ours = (*record.retired_tokens, *record.disowned_tokens, *(round_.token for round_ in record.rounds))
        return ad[TOKEN] in ours or (ad["JobStatus"] == JobStatus.REMOVED and not has_started(ad))
    return any((round_.schedd, round_.cluster) == (schedd, ad["ClusterId"]) for round_ in record.rounds)
