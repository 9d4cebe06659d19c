"""Whether each schedd can take another DAG, and which of those that can is chosen."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from worker import clock
from worker.contracts.condor import Offer, Stats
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
    """All that keeps DAGs away from it, or else that it is ready."""
    is_reachable: bool

    @property
    def is_usable(self) -> bool:
        """Whether a task that names no schedd can go there, now or when a DAG slot is free."""
        is_open = self.availability in (Availability.READY, Availability.CLOSED) and not self.stats.drained
        return is_open and self.offer.weight > 0 and self.offer.max_dags > 0


def schedd_statuses(services: Services, collector: str | None = None) -> list[ScheddStatus]:
    return statuses_from_ads(services, services.directory.schedds(collector))


def statuses_from_ads(
    services: Services, ads: Mapping[str, Ad], unlisted: Collection[str] = ()
) -> list[ScheddStatus]:
    settings = services.settings.schedds
    names = sorted(ads)
    stats = services.stats.get_many(names)
    sizes = services.store.sizes([index(name) for name in names for index in (keys.dag_slots, keys.queue)])
    found = []
    for name, dags, queueing in zip(names, sizes[::2], sizes[1::2], strict=True):
        ad = ads[name]
        max_dags = min(settings.max_dags, _own_limit(ad, settings.max_dags))
        offer = Offer(name, ad, settings.weights.get(name, 1), dags, max_dags)
        states = list(_states(offer, stats[name], is_listed=name not in unlisted))
        why = " and ".join(words for _, words in states) or (
            "to be probed" if stats[name].rest_until else "ready"
        )
        availability = states[0][0] if states else Availability.READY
        is_reachable = all(state is not Availability.UNREACHABLE for state, _ in states)
        found.append(ScheddStatus(offer, stats[name], queueing, availability, why, is_reachable))
    return found


def _own_limit(ad: Ad, otherwise: int) -> int:
    limit = ad.get("MaxRunningSchedulerJobsPerOwner")
    return limit if isinstance(limit, int) and limit >= 0 else otherwise


def _states(offer: Offer, stats: Stats, *, is_listed: bool) -> Iterator[tuple[Availability, str]]:
    """Yield each state that the schedd is in. The first decides whether it gets a DAG."""
    if stats.drained:
        yield Availability.CLOSED, "drained"
    if not is_listed:
        yield Availability.UNREACHABLE, "not listed"
    elif stats.unreachable:
        yield Availability.UNREACHABLE, "silent" if stats.silent else "unreachable"
    if offer.ad.get("IsOK") is False:
        yield Availability.UNWELL, "unhealthy (IsOK is false)"
    if stats.rest_until and stats.rest_until > clock.now():
        yield Availability.UNWELL, f"resting after {stats.failures_in_a_row} failures"
    if offer.dags >= offer.max_dags or offer.ad.get("StartSchedulerUniverse") is False:
        yield Availability.CLOSED, "full"
    if not offer.weight:
        yield Availability.READY, "weighted 0"  # it takes the tasks that name it


def choose(services: Services, ready: Sequence[ScheddStatus], user: str) -> tuple[ScheddStatus, str] | None:
    """Return a schedd and why it was chosen.

    Return None if every candidate has just rested, and another task is already probing it.
    """
    from worker.contracts.registry import PICKERS  # slow to import, which `status` would feel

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
    return statuses_from_ads(services, ads, unlisted=[name for name, ad in ads.items() if not ad])


def sample_of(status: ScheddStatus) -> Sample:
    def jobs(state: str) -> int:
        count = status.offer.ad.get(f"Total{state}Jobs")
        return count if isinstance(count, int) else 0

    return Sample(
        time=clock.now(),
        state=status.why,
        ready=status.availability is Availability.READY and status.is_usable,
        reachable=status.is_reachable,
        dags=status.offer.dags,
        waiting=status.queueing,
        running=jobs("Running"),
        idle=jobs("Idle"),
        held=jobs("Held"),
        failures=status.stats.failures,
    )
