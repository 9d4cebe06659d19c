"""Whether each schedd can take another DAG, and why not."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from worker import clock
from worker.contracts.picking import Offer
from worker.contracts.schedds import Stats
from worker.contracts.services import Services
from worker.model.ads import Ad
from worker.store import keys


class Fitness(Enum):
    READY = auto()
    CLOSED = auto()
    """Full or drained, which is no fault."""
    UNWELL = auto()
    """Resting after failures, or unhealthy by its own ad."""
    UNREACHABLE = auto()


@dataclass(frozen=True)
class Standing:
    offer: Offer
    stats: Stats
    queueing: int
    fitness: Fitness
    why: str


def standings(services: Services, collector: str | None = None) -> list[Standing]:
    return standings_of(services, services.directory.schedds(collector))


def standings_of(services: Services, ads: Mapping[str, Ad]) -> list[Standing]:
    settings = services.settings.schedds
    names = sorted(ads)
    stats = services.stats.get_many(names)
    sizes = services.store.sizes([index(name) for name in names for index in (keys.seats, keys.queue)])
    found = []
    for name, dags, queueing in zip(names, sizes[::2], sizes[1::2], strict=True):
        ad = ads[name]
        max_dags = min(settings.max_dags, _own_limit(ad, settings.max_dags))
        offer = Offer(name, ad, settings.weights.get(name, 1), dags, max_dags)
        found.append(Standing(offer, stats[name], queueing, *_fitness(offer, stats[name])))
    return found


def _own_limit(ad: Ad, otherwise: int) -> int:
    limit = ad.get("MaxRunningSchedulerJobsPerOwner")
    return limit if isinstance(limit, int) and limit >= 0 else otherwise


def _fitness(offer: Offer, stats: Stats) -> tuple[Fitness, str]:
    if stats.drained:
        return Fitness.CLOSED, "drained"
    if stats.unreachable:
        return Fitness.UNREACHABLE, "silent" if stats.silent else "unreachable"
    if offer.ad.get("IsOK") is False:
        return Fitness.UNWELL, "unhealthy (IsOK is false)"
    if stats.rest_until and stats.rest_until > clock.now():
        return Fitness.UNWELL, f"resting after {stats.failures_in_a_row} failures"
    if offer.dags >= offer.max_dags or offer.ad.get("StartSchedulerUniverse") is False:
        return Fitness.CLOSED, "full"
    return Fitness.READY, "to be probed" if stats.rest_until else "ready"
