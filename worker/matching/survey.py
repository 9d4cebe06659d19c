"""Asks the collector what the pool offers."""

import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from worker.matching.collector import query_shapes
from worker.matching.matcher import Group, Offers, wanted_attributes
from worker.matching.shapes import Shape

if TYPE_CHECKING:
    from worker.services import Services

_MAX_REMEMBERED = 8
_remembered: dict[tuple[str | None, tuple[str, ...]], tuple[float, list[Shape]]] = {}


def survey(
    services: "Services", groups: Sequence[Group], known: Iterable[str] = (), *, max_age_s: float = 0
) -> Offers:
    """Return the live slots and the described queues. Raises Retry if the collector does not answer."""
    collector = groups[0].request.collector or services.settings.collector
    key = (collector, tuple(wanted_attributes(groups)))
    asked, shapes = _remembered.get(key, (None, []))
    if asked is None or time.monotonic() - asked >= max_age_s:
        shapes = services.condor.with_collector(query_shapes, key[1], collector=collector)
        if len(_remembered) >= _MAX_REMEMBERED:
            _remembered.clear()
        _remembered[key] = (time.monotonic(), shapes)
    return Offers(services.settings, shapes, known)
