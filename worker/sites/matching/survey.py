"""Learns what the pool offers, without asking the collector for every task."""

from collections.abc import Iterable, Sequence
from weakref import WeakKeyDictionary

from worker.contracts.services import Services
from worker.sites.matching.collector import query_shapes
from worker.sites.matching.matcher import Group, Offers, wanted_attributes
from worker.sites.matching.shapes import Shape
from worker.store.last_good import LastGood

_by_collector: WeakKeyDictionary[Services, dict[str | None, LastGood[list[Shape]]]] = WeakKeyDictionary()


def survey(
    services: Services, groups: Sequence[Group], known: Iterable[str] = (), *, max_age_s: float = 0
) -> Offers:
    """Return the described queues, with the live slots as they were at most `max_age_s` ago.

    A collector that fails is not asked again for a while. Meanwhile `Offers.outage` has the error, and the
    slots are the last that were seen, if any.
    """
    settings = services.settings
    collector = groups[0].request.collector or settings.collector
    cached = _by_collector.setdefault(services, {}).setdefault(
        collector, LastGood(settings.sites.collector_rest_s)
    )
    attributes = tuple(wanted_attributes(groups))

    def ask() -> list[Shape]:
        return services.condor.with_collector(query_shapes, attributes, collector=collector)

    answer, failure = cached.get(attributes, ask, max_age_s)
    if answer and (not failure or answer.is_younger_than(settings.schedds.collector_copy_s)):
        return Offers(settings, answer.value, known, outage=str(failure or ""))
    return Offers(settings, None, known, outage=str(failure))
