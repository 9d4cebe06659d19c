"""Learns what the pool offers, without asking the collector for every task."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from worker.errors import Retry
from worker.matching.collector import query_shapes
from worker.matching.matcher import Group, Offers, wanted_attributes
from worker.matching.shapes import Shape

if TYPE_CHECKING:
    from worker.services import Services

_MAX_REMEMBERED = 16


@dataclass
class _Memory:
    """What a process has heard from one collector."""

    shapes: dict[tuple[str, ...], tuple[float, list[Shape]]] = field(default_factory=dict)
    """With their time, by the attributes that were asked for."""
    failed_at: float = -math.inf
    failure: str = ""


_memories: "WeakKeyDictionary[Services, dict[str | None, _Memory]]" = WeakKeyDictionary()


def survey(
    services: "Services", groups: Sequence[Group], known: Iterable[str] = (), *, max_age_s: float = 0
) -> Offers:
    """Return the described queues, with the live slots as they were at most `max_age_s` ago.

    A collector that fails is left alone for a while. Then `Offers.outage` says so, and the slots are the
    last that were seen, if any.
    """
    settings = services.settings
    collector = groups[0].request.collector or settings.collector
    memory = _memories.setdefault(services, {}).setdefault(collector, _Memory())
    attributes = tuple(wanted_attributes(groups))
    seen_at, shapes = memory.shapes.get(attributes, (-math.inf, None))
    now = time.monotonic()
    if now - seen_at < max_age_s:
        return Offers(settings, shapes, known)
    if now - memory.failed_at >= settings.sites.collector_rest_s:
        try:
            shapes = services.condor.with_collector(query_shapes, attributes, collector=collector)
        except Retry as error:
            memory.failed_at, memory.failure = time.monotonic(), str(error)
        else:
            if len(memory.shapes) >= _MAX_REMEMBERED:
                memory.shapes.clear()
            memory.shapes[attributes] = (now, shapes)
            return Offers(settings, shapes, known)
    recent = now - seen_at < settings.schedds.collector_copy_s
    return Offers(settings, shapes if recent else None, known, outage=memory.failure)
