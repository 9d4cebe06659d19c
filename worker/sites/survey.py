"""Surveys a collector's slots, and keeps the result in Redis for every process of the service.

A survey makes the collector scan all its slots many times, and others depend on that collector too.
"""

import hashlib
import math
import zlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
from redis.exceptions import LockError

from worker import clock
from worker.contracts.services import Services
from worker.errors import Busy, Fail, Retry
from worker.model.base import Frozen, dump, load
from worker.sites.matcher import Group, Offers, wanted_attributes
from worker.sites.slots import PROJECTION, Shape, query_shapes
from worker.store import keys

_USUAL = (
    *PROJECTION,
    *("Arch", "OpSys", "HasContainer", "HasDockerURL", "HasSIF", "HasSandboxImage"),
    *("QueueGridCE", "QueuePlatforms", "QueueJobTypes", "QueueTags"),
)
"""The slot attributes that our own requirements read. Jobs that read others get a survey of their own: an
attribute such as Machine makes each slot a shape, which would slow down everybody's matching."""


class _Survey(Frozen, frozen=True):
    time: float
    shapes: list[Shape]


def current_shapes(services: Services, groups: Sequence[Group]) -> list[Shape]:
    """Ask the collector, with no use of Redis. Raises Retry."""
    collector = groups[0].request.collector
    return services.condor.with_collector(query_shapes, _attributes(groups), collector=collector)


def survey(services: Services, groups: Sequence[Group], *, anew: bool = False) -> Offers:
    """Return the described queues, with the slots of the stored survey. If that is too old, take another.

    If none can be taken now, `Offers.outage` says why, and the slots are the last that were seen, if any.
    """
    settings = services.settings
    if not settings.sites.survey_slots:
        return Offers(settings, None, outage="The slots are not surveyed: sites.survey_slots is false.")
    surveys = _Surveys(services, groups)
    last, outage, is_awaited = surveys.stored(), "", False
    if anew or not surveys.is_recent(last):
        try:
            return Offers(settings, surveys.replacement_of(last).shapes)
        except (Retry, Busy) as error:
            outage, is_awaited = str(error), isinstance(error, Busy)
    shapes, since = (last.shapes, last.time) if last else (None, None)
    return Offers(settings, shapes, outage=outage, stored_since=since, is_awaited=is_awaited)


def _attributes(groups: Sequence[Group]) -> list[str]:
    usual = {name.lower() for name in _USUAL}
    return [*_USUAL, *(name for name in wanted_attributes(groups) if name.lower() not in usual)]


class _Surveys:
    def __init__(self, services: Services, groups: Sequence[Group]) -> None:
        self._services, self._groups, self._settings = services, groups, services.settings.sites
        self._redis: Any = services.redis
        collector = groups[0].request.collector or services.settings.collector
        digest = hashlib.sha256(" ".join(_attributes(groups)).lower().encode()).hexdigest()[:16]
        self._slots, self._lock, self._failed, self._count = (
            keys.survey(collector, part) for part in (f"slots:{digest}", "lock", "failed", "count")
        )

    def stored(self) -> _Survey | None:
        with suppress(zlib.error, msgspec.DecodeError, Fail):
            return load(zlib.decompress(self._redis.get(self._slots) or b""), _Survey)
        return None

    def is_recent(self, last: _Survey | None) -> bool:
        if last is None:
            return False
        refresh_s = self._settings.slots_refresh_s
        # A collector that has just restarted knows no slot yet.
        life_s = refresh_s if last.shapes else min(refresh_s, self._settings.collector_rest_s)
        return 0 <= clock.now() - last.time < life_s

    def replacement_of(self, last: _Survey | None) -> _Survey:
        """Return a survey that has ended since `last` was read, or raise Retry or Busy."""
        lock = self._redis.lock(self._lock, timeout=self._services.settings.schedds.call_deadline_s + 5)
        if not lock.acquire(blocking=False):
            raise Busy("The pool's slots are being surveyed.")
        try:
            newest = self.stored()
            return newest if newest and newest != last else self._take()
        finally:
            with suppress(LockError):
                lock.release()

    def _take(self) -> _Survey:
        settings, began = self._settings, clock.now()
        if failure := self._redis.get(self._failed):
            raise Retry(failure.decode())
        counting = self._redis.pipeline().set(self._count, 0, nx=True, ex=math.ceil(settings.slots_refresh_s))
        if counting.incr(self._count).execute()[-1] > settings.max_surveys:
            raise Retry("The slots have been surveyed as often as sites.max_surveys allows for now.")
        try:
            taken = _Survey(began, current_shapes(self._services, self._groups))
        except Retry as error:
            self._redis.set(self._failed, str(error), ex=math.ceil(settings.collector_rest_s))
            raise
        kept_s = settings.slots_refresh_s + self._services.settings.schedds.collector_copy_s
        self._redis.set(self._slots, zlib.compress(dump(taken)), ex=math.ceil(kept_s))
        return taken
