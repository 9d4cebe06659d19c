"""What tasks wait for, other than their jobs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from worker.model.record import Record
from worker.model.states import Status
from worker.model.waiting import Waiting, waiting_for
from worker.monitoring.task_checks import unreachable_schedds
from worker.services import Services

WORKER = "worker"
LABELS: dict[str, str] = {
    WORKER: "A worker",
    Waiting.ROOM: "Room at a schedd",
    Waiting.RETRY: "Another try",
    Waiting.ACTION: "An action that is not ready",
    Waiting.KILL: "A kill to complete",
    Waiting.RELEASE: "A held DAG's release",
    Waiting.SCHEDD: "A schedd that does not answer",
    Waiting.RESULTS: "Results to be fetched",
    Waiting.DELIVERY: "Outputs to be delivered",
    Waiting.FAULT: "A fault of this service to be fixed",
}


def label(kind: str) -> str:
    return LABELS.get(kind, kind.capitalize())


def waits_of(record: Record, unreachable: Mapping[str, str]) -> list[tuple[str, str]]:
    """Return the kind of each of a task's waits, with a sentence."""
    found: list[tuple[str, str]] = list(waiting_for(record, unreachable))
    if not found and record.status is Status.NEW:
        return [(WORKER, "No worker has begun on the task yet.")]
    return found


def all_waits(services: Services) -> dict[str, dict[str, str]]:
    """Return the waiting tasks by kind, oldest first, each with its sentence."""
    store, unreachable = services.store, unreachable_schedds(services)
    records = {record.name: record for record in store.held_up()}
    others: list[Iterable[str]] = [store.names(status=Status.NEW), *map(store.watched, unreachable)]
    records |= {record.name: record for record in store.get_many(set().union(*others) - records.keys())}
    by_kind: dict[str, dict[str, str]] = defaultdict(dict)
    for record in sorted(records.values(), key=lambda record: record.created):
        for kind, sentence in waits_of(record, unreachable):
            by_kind[kind].setdefault(record.name, sentence)
    return dict(by_kind)
