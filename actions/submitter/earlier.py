"""DAGs of this task that may exist already: our committed one, and those that the record does not know."""

import time

from worker.api import (
    Ad,
    Context,
    Done,
    Fail,
    Record,
    Retry,
    RoundState,
    Status,
    Wait,
    all_of,
    equals,
    replace,
)
from worker.condor.dags import IS_DAG, NEVER_SPOOLED, TOKEN, JobStatus, has_started, jobs_of
from worker.condor.gateway import ScheddError
from worker.schedds.standing import standings

ASK_AGAIN_S = 10
HELD_AGAIN_S = 60
CLOCK_SLACK_S = 3600

_ATTRIBUTES = (
    "ClusterId",
    "JobStatus",
    "HoldReasonCode",
    "NumJobStarts",
    "CRAB_DAGType",
    "CRAB_Attempt",
    TOKEN,
)


def submitted(record: Record, number: int) -> Record:
    record = record.with_round(number, state=RoundState.SPOOLED, spooled_at=time.time())
    return replace(record, status=Status.SUBMITTED)


def resolve_commit(context: Context, number: int) -> Done | None:
    """Adopt the committed DAG, or make sure that it will never run and clear the commit."""
    round_, condor = context.record.rounds[number], context.services.condor
    assert round_.schedd
    ours = jobs_of(context.record, round_)
    try:
        condor.remove(round_.schedd, all_of(ours, NEVER_SPOOLED), "Its files never arrived")
        ads = condor.query(round_.schedd, ours, _ATTRIBUTES)
        if not ads:
            # A DAG that has started stays in the queue, unless somebody forces it out.
            ads = condor.history(round_.schedd, ours, _ATTRIBUTES, context.record.created - CLOCK_SLACK_S)
    except ScheddError as error:
        raise Wait(
            f"Schedd {round_.schedd} does not answer, and only it knows whether the DAG of round {number} "
            f"has started. Nothing is submitted elsewhere until it does. ({error})",
            seconds=min(ASK_AGAIN_S, context.settings.schedds.look_interval_s),
        ) from None
    if any(
        has_started(ad) or ad["JobStatus"] != JobStatus.REMOVED or ad["CRAB_DAGType"] == "Job" for ad in ads
    ):
        return Done(
            f"Found the DAG of round {number} at {round_.schedd}, as cluster {round_.cluster}.",
            change=lambda record: submitted(record, number),
        )
    cleared = {"state": RoundState.PLANNED, "cluster": None, "spooled_at": None, "adopted": False}
    context.task.update(lambda record: record.without_token(number).with_round(number, **cleared))
    if round_.spooled_at:
        raise Retry(
            f"Schedd {round_.schedd} took the DAG's files, but never started it.", schedd=round_.schedd
        )
    return None


def adopt_foreign(context: Context, number: int) -> Done | None:
    """Never double a DAG of this task that the record does not know, such as another TaskWorker's."""
    foreign = [
        (schedd, ad)
        for schedd, ad in _dags_of_task(context, number)
        if not _is_known(context.record, schedd, ad)
    ]
    if not foreign:
        return None
    schedd, ad = min(
        foreign, key=lambda found: (found[1]["JobStatus"] > JobStatus.RUNNING, -found[1]["JobStatus"])
    )
    status, cluster = JobStatus(ad["JobStatus"]), ad["ClusterId"]
    found = f"{schedd} already has a DAG of this task (cluster {cluster}) that this service did not submit"
    if status is JobStatus.HELD:
        raise Wait(
            f"{found}. It is held; waiting until it is released or removed.", seconds=_held_pause(context)
        )
    if status not in (JobStatus.IDLE, JobStatus.RUNNING) or number > 0:
        raise Fail(
            f"{found}, and it is {status.name.lower()}. So that no job runs twice, nothing was submitted."
        )

    def adopt(record: Record) -> Record:
        taken = {"schedd": schedd, "cluster": cluster, "token": ad.get(TOKEN), "adopted": True}
        return submitted(record.without_token(number).with_round(number, **taken), number)

    return Done(
        f"Adopted cluster {cluster} at {schedd}.", warnings=[f"{found}; it was adopted."], change=adopt
    )


def _held_pause(context: Context) -> float:
    return min(HELD_AGAIN_S, 6 * context.settings.schedds.look_interval_s)


def _dags_of_task(context: Context, number: int) -> list[tuple[str, Ad]]:
    """Ask the round's own schedd, which must answer, and for a first round all others that do."""
    own = context.record.rounds[number].schedd
    assert own
    others = []
    if number == 0:
        listed = standings(context.services, context.request.collector)
        others = [s.offer.name for s in listed if s.offer.name != own and not s.stats.unreachable]
    constraint = all_of(equals("CRAB_ReqName", context.record.name), IS_DAG)
    dags = []
    for schedd in (own, *others):
        try:
            dags += [(schedd, ad) for ad in context.services.condor.query(schedd, constraint, _ATTRIBUTES)]
        except ScheddError as error:
            if schedd == own:
                raise
            context.log.warning(f"Could not look for another DAG of this task: {error}")
    return dags


def _is_known(record: Record, schedd: str, ad: Ad) -> bool:
    if ad.get(TOKEN):
        return ad[TOKEN] in (*record.retired_tokens, *(round_.token for round_ in record.rounds))
    return any((round_.schedd, round_.cluster) == (schedd, ad["ClusterId"]) for round_ in record.rounds)
