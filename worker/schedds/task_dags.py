"""Finds a task's DAGs at all the schedds, whatever its record says."""

from collections.abc import Collection

from worker.condor.dags import BUNDLE, IS_DAG, ROUND_ENDED, TOKEN
from worker.condor.writer import all_of, equals
from worker.contracts.services import Services
from worker.errors import Retry, Wait
from worker.logs import get_logger
from worker.model.ads import Ad
from worker.model.record import Record, RoundState
from worker.store.restarts import Restarts

ASK_AGAIN_S = 10

Found = tuple[str, Ad]
"""A schedd, and a DAG there."""

ATTRIBUTES = (
    *("ClusterId", "JobStatus", "HoldReasonCode", "NumJobStarts", "QDate", "EnteredCurrentStatus"),
    *("CRAB_DAGType", "CRAB_Attempt", "RemoveReason", "LastJobStatus", TOKEN, BUNDLE, ROUND_ENDED),
)


def dags_of_task(
    services: Services, record: Record, collector: str | None, own: str | None = None
) -> list[Found]:
    """Return the task's DAGs at every schedd that answers.

    Raise Retry if the schedd `own` does not answer. Raise Wait if one does not that may have a DAG which the
    record lacks.
    """
    dags, silent = ask_schedds(services, record.name, collector, own, abandoned_by(record))
    if silent:
        raise Wait(awaiting(silent), seconds=min(ASK_AGAIN_S, services.settings.schedds.look_interval_s))
    return dags


def ask_schedds(
    services: Services,
    name: str,
    collector: str | None,
    own: str | None = None,
    given_up: Collection[str] = (),
) -> tuple[list[Found], set[str]]:
    """Return the task's DAGs, and the silent schedds that may have a DAG which the record lacks."""
    in_doubt = Restarts(services.redis).in_doubt(name, known_schedds(services).difference(given_up))
    listed = services.stats.get_many(sorted({*services.directory.schedds(collector), *in_doubt}))
    others = [schedd for schedd, stats in listed.items() if not stats.unreachable and schedd != own]
    constraint = all_of(equals("CRAB_ReqName", name), IS_DAG)
    answers = services.condor.query_each([own, *others] if own else others, constraint, ATTRIBUTES)
    dags = []
    for schedd, answer in answers.items():
        if not isinstance(answer, Retry):
            dags += [(schedd, ad) for ad in answer]
            in_doubt.discard(schedd)
        elif schedd == own:
            raise answer
        else:
            get_logger().warning(f"Could not ask for other DAGs of this task: {answer}", task=name)
    return dags, in_doubt


def known_schedds(services: Services) -> set[str]:
    """Return every schedd that is listed or has had a DAG of ours, unless the settings now exclude it."""
    used, named = Restarts(services.redis).used_schedds(), services.settings.schedds.weights
    ours = used & named.keys() if named else used
    return {*ours, *services.directory.listed(), *services.store.watched_schedds()}


def silent_schedds(services: Services, schedds: Collection[str]) -> set[str]:
    """Return the schedds that did not answer their last poll, or are not polled. This reads only Redis."""
    polled = {*services.directory.listed(), *services.store.watched_schedds()}
    stats = services.stats.get_many(sorted(schedds))
    return {schedd for schedd in schedds if stats[schedd].unreachable or schedd not in polled}


def abandoned_by(record: Record) -> set[str]:
    return {r.schedd for r in record.rounds if r.schedd and r.state is RoundState.ABANDONED and not r.swept}


def awaiting(silent: Collection[str]) -> str:
    return (
        f"{', '.join(sorted(silent))} does not answer. Redis has been restarted or the task repaired, so a "
        "DAG may be there that the record lacks. The task waits for an answer, or for `taskworker abandon`."
    )


def note_compared(services: Services, schedd: str) -> None:
    Restarts(services.redis).note_compared(schedd)
