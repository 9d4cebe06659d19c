"""The list of tasks with what they wait for. Filters use the indexes, so only one page of records is read."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Generic, TypeVar

from worker.engine.waiting_tasks import unreachable_schedds
from worker.errors import Fail
from worker.model.record import Record
from worker.model.request import merge_name
from worker.model.states import Status
from worker.model.waiting import Waiting, waiting_for
from worker.services import Services
from worker.store import keys
from worker.store.campaigns import whole_name

T = TypeVar("T")

PAGE_SIZE = 50
MAX_CAMPAIGNS = 12


@dataclass(frozen=True)
class Paged(Generic[T]):
    items: Sequence[T]
    number: int
    pages: int
    total: int
    size: int = PAGE_SIZE

    @property
    def span(self) -> str:
        first = (self.number - 1) * self.size
        return f"{first + 1:,} to {first + len(self.items):,} of {self.total:,}"


def paged(items: Sequence[T], number: int, size: int = PAGE_SIZE) -> Paged[T]:
    """A number past the end gives the last page, since lists shrink while they are read."""
    pages = max(1, -(-len(items) // size))
    number = min(number, pages)
    return Paged(items[(number - 1) * size : number * size], number, pages, len(items), size)


WORKER = "worker"
LABELS: dict[str, str] = {
    WORKER: "A worker",
    Waiting.ROOM: "Room at a schedd",
    Waiting.RETRY: "Another try",
    Waiting.ACTION: "An action that is not ready",
    Waiting.KILL: "A kill to complete",
    Waiting.RELEASE: "A held DAG's release",
    Waiting.COOL_DOWN: "A DAG's cool-down to end",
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


@dataclass(frozen=True)
class Search:
    """The fields are the page's query parameters."""

    q: str = ""
    """Words that must all be in the name."""
    status: tuple[str, ...] = ()
    user: str = ""
    schedd: str = ""
    waiting: str = ""

    def toggled(self, status: str) -> list[str]:
        return sorted({*self.status} ^ {status})


@dataclass(frozen=True)
class Row:
    name: str
    record: Record | None
    """None if it cannot be read."""
    remark: str


@dataclass(frozen=True)
class Listing:
    search: Search
    counts: dict[Status, int]
    names: Paged[str]
    rows: list[Row]
    waiting_label: str
    campaigns: list[tuple[str, str]]
    """The user and the name of each."""


def status_counts(services: Services) -> dict[Status, int]:
    return dict(zip(Status, services.store.sizes([keys.in_status(s) for s in Status]), strict=True))


def listing(services: Services, search: Search, page: int) -> Listing:
    found, counts = _matching(services, search)
    names = paged(found, page)
    records = {record.name: record for record in services.store.get_many(names.items)}
    unreachable = unreachable_schedds(services)
    rows = []
    for name in names.items:
        if record := records.get(name):
            waits = [sentence for _, sentence in waits_of(record, unreachable)]
            remarks = filter(None, (record.failure, *waits, record.idle_reason))
            rows.append(Row(name, record, "\n".join(remarks)))
        else:
            rows.append(Row(name, None, "Its record cannot be read."))
    return Listing(search, counts, names, rows, label(search.waiting), _campaigns_among(services, found))


def _campaigns_among(services: Services, names: list[str]) -> list[tuple[str, str]]:
    """Return the campaigns of the newest of these tasks. One of many samples hides no other."""
    store, found, seen = services.store, list[tuple[str, str]](), set[str]()
    for _ in range(4):
        unseen = list(islice((name for name in names if name not in seen), PAGE_SIZE))
        seen.update(unseen)
        for record in store.get_many(unseen):
            if record.label and (campaign := (record.user, record.label.campaign)) not in found:
                with suppress(Fail):
                    entries = store.campaigns.entries(whole_name(*campaign)).values()
                    seen.update(name for e in entries if e.task for name in (e.task, merge_name(e.task)))
                    found += [campaign] * bool(entries)
            if len(found) == MAX_CAMPAIGNS:
                return found
    return found


def _matching(services: Services, search: Search) -> tuple[list[str], dict[Status, int]]:
    """Return the matching names, and for each status how many tasks match the other filters."""
    names = _in_any_status(services, search)
    is_narrowed = search != Search(status=search.status)
    members = {
        status: set(services.store.names(status=status)).intersection(names)
        for status in Status
        if is_narrowed or status in search.status
    }
    if search.status:
        chosen = set().union(*(members[Status(status)] for status in search.status))
        names = [name for name in names if name in chosen]
    counts = {status: len(found) for status, found in members.items()}
    return names, counts if is_narrowed else status_counts(services) | counts


def _in_any_status(services: Services, search: Search) -> list[str]:
    store, wanted = services.store, []
    if search.schedd:
        wanted.append(set(store.watched(search.schedd)))
    if search.waiting:
        wanted.append(set(all_waits(services).get(search.waiting, ())))
    names = store.names(user=search.user or None)
    for allowed in wanted:
        names = [name for name in names if name in allowed]
    for word in set(search.q.lower().replace("/", " ").split()):
        names = [name for name in names if word in name.lower()]
    return names
