"""The list of tasks. Filters work on the indexes, so only the records of one page are read."""

from dataclasses import dataclass

from worker.model.record import Record
from worker.model.states import Status
from worker.monitoring.pages.paging import Paged, paged
from worker.monitoring.pages.waits import all_waits, label, waits_of
from worker.monitoring.task_checks import unreachable_schedds
from worker.services import Services
from worker.store import keys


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
    return Listing(search, counts, names, rows, label(search.waiting))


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
    for word in set(search.q.lower().split()):
        names = [name for name in names if word in name.lower()]
    return names
