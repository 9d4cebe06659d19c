"""Whether each schedd can take another DAG, and which of those that can is chosen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from worker import clock
from worker.contracts.condor import Stats
from worker.contracts.plugins import Offer
from worker.contracts.registry import PICKERS
from worker.contracts.services import Services
from worker.errors import Fail
from worker.model.ads import Ad
from worker.store import keys
from worker.store.schedds import Sample


class Availability(Enum):
    READY = auto()
    CLOSED = auto()
    """Full or drained, which is no fault."""
    UNWELL = auto()
    """Resting after failures, or unhealthy by its own ad."""
    UNREACHABLE = auto()


@dataclass(frozen=True)
class ScheddStatus:
    offer: Offer
    stats: Stats
    queueing: int
    availability: Availability
    why: str


def schedd_statuses(services: Services, collector: str | None = None) -> list[ScheddStatus]:
    return statuses_from_ads(services, services.directory.schedds(collector))


def statuses_from_ads(services: Services, ads: Mapping[str, Ad]) -> list[ScheddStatus]:
    settings = services.settings.schedds
    names = sorted(ads)
    stats = services.stats.get_many(names)
    sizes = services.store.sizes([index(name) for name in names for index in (keys.dag_slots, keys.queue)])
    found = []
    for name, dags, queueing in zip(names, sizes[::2], sizes[1::2], strict=True):
        ad = ads[name]
        max_dags = min(settings.max_dags, _own_limit(ad, settings.max_dags))
        offer = Offer(name, ad, settings.weights.get(name, 1), dags, max_dags)
        found.append(ScheddStatus(offer, stats[name], queueing, *_availability(offer, stats[name])))
    return found


def _own_limit(ad: Ad, otherwise: int) -> int:
    limit = ad.get("MaxRunningSchedulerJobsPerOwner")
    return limit if isinstance(limit, int) and limit >= 0 else otherwise


def _availability(offer: Offer, stats: Stats) -> tuple[Availability, str]:
    if stats.drained:
        return Availability.CLOSED, "drained"
    if stats.unreachable:
        return Availability.UNREACHABLE, "silent" if stats.silent else "unreachable"
    if offer.ad.get("IsOK") is False:
        return Availability.UNWELL, "unhealthy (IsOK is false)"
    if stats.rest_until and stats.rest_until > clock.now():
        return Availability.UNWELL, f"resting after {stats.failures_in_a_row} failures"
    if offer.dags >= offer.max_dags or offer.ad.get("StartSchedulerUniverse") is False:
        return Availability.CLOSED, "full"
    return Availability.READY, "to be probed" if stats.rest_until else "ready"


def choose(services: Services, ready: Sequence[ScheddStatus], user: str) -> tuple[ScheddStatus, str] | None:
    """Return a schedd and why it was chosen.

    Return None if every candidate has just rested, and another task is already probing it.
    """
    picker = services.plugin(PICKERS, services.settings.schedds.picker)
    left = {candidate.offer.name: candidate for candidate in ready}
    while left:
        choice = picker.pick([candidate.offer for candidate in left.values()], user)
        if choice.name not in left:
            raise Fail(f"The schedd picker chose {choice.name!r}, which was not on offer.")
        chosen = left.pop(choice.name)
        if chosen.stats.rest_until is None:
            return chosen, choice.reason
        if services.stats.claim_probe(choice.name):
            return chosen, f"{choice.reason}; this task probes it after its rest"
    return None


def last_known(services: Services) -> list[ScheddStatus]:
    """Return every schedd that a collector lists, that has our DAGs, or that the settings name.

    This reads only Redis, so a silent collector or schedd cannot delay it.
    """
    settings = services.settings.schedds
    ads: dict[str, Ad] = {name: {} for name in (*services.store.watched_schedds(), *settings.weights)}
    for copy in map(services.directory.copy, (None, *settings.other_collectors)):
        ads |= copy.ads if copy else {}
    return [
        found if found.offer.ad else replace(found, availability=Availability.UNREACHABLE, why="not listed")
        for found in statuses_from_ads(services, ads)
    ]


def sample_of(status: ScheddStatus) -> Sample:
    def jobs(state: str) -> int:
        count = status.offer.ad.get(f"Total{state}Jobs")
        return count if isinstance(count, int) else 0

    return Sample(
        time=clock.now(),
        state=status.why,
        ready=status.availability is Availability.READY,
        reachable=status.availability is not Availability.UNREACHABLE,
        dags=status.offer.dags,
        waiting=status.queueing,
        running=jobs("Running"),
        idle=jobs("Idle"),
        held=jobs("Held"),
        failures=status.stats.failures,
    )
