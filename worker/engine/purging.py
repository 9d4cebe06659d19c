"""Deleting ended tasks: when they expire, when room runs out, and when an operator asks."""

import tempfile
from collections.abc import Iterator
from uuid import uuid4

from worker.contracts.artifacts import ArtifactStore, is_lack_of_room
from worker.contracts.registry import FRONTENDS
from worker.contracts.services import Services
from worker.logs import get_logger
from worker.model.base import DAY, replace
from worker.model.record import Record
from worker.settings import Settings
from worker.store import keys
from worker.store.connection import time_at
from worker.store.repair import delete_unreadable
from worker.store.room import Room, Space

_PAGE = 100
_SMALL_FILE = 1 << 20
"""A store that refuses this much is full, whatever it says of its room."""


def store_space(artifacts: ArtifactStore, settings: Settings) -> Space:
    capacity = artifacts.capacity()
    return Space.of(capacity.free, _reserve(artifacts, settings)) if capacity else Space()


def _reserve(artifacts: ArtifactStore, settings: Settings) -> float:
    wanted, capacity = settings.storage.artifacts_reserve_mb * 2**20, artifacts.capacity()
    return min(wanted, capacity.total / 10) if capacity else wanted


class Purger:
    """A record goes first and its artifacts later, so no task is ever shown without its files."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._settings = services.settings
        self._room = Room(services.redis, services.settings)

    def ended(self, days_ago: float) -> Iterator[Record]:
        """Yield the tasks that had ended by then and have not changed since, oldest first."""
        store, cutoff = self._services.store, time_at(self._services.redis) - days_ago * DAY
        names = store.up_to(keys.ENDED, cutoff, -1)
        for start in range(0, len(names), _PAGE):
            for record in store.get_many(names[start : start + _PAGE]):
                if record.updated <= cutoff and (keys.ENDED, record.name) in keys.indexes(record):
                    yield record

    def dispensable(self, days_ago: float) -> Iterator[Record]:
        """Likewise, without those whose record the service still needs."""
        services = self._services
        reported = any(services.plugin(FRONTENDS, name).empties_outbox() for name in FRONTENDS.entries())
        unreported = set(services.store.up_to(keys.OUTBOX, float("inf"), -1) if reported else ())
        for record in self.ended(days_ago):
            may_return = any(round_.watched for round_ in record.rounds) or record.disowned_tokens
            if record.name not in unreported and not may_return:
                yield record

    def delete_record(self, record: Record) -> bool:
        """Return False if the task has changed meanwhile."""
        self._room.discard(record.name)
        return self._services.store.delete(record)

    def delete_unreadable(self, name: str) -> None:
        self._room.discard(name)
        delete_unreadable(self._services.redis, name)

    def delete_files(self) -> None:
        """Those of deleted records, and of submissions that were refused half way."""
        for name in self._room.discarded():
            if not self._room.has_record(name):
                self._services.artifacts.delete(name)
            self._room.forget_discarded(name)

    def make_room_in_redis(self) -> None:
        if not self._room.in_redis().low:
            return
        for record in self.dispensable(self._settings.storage.min_keep_days):
            if self.delete_record(record):
                get_logger().warning("Deleted a task early: Redis is nearly full.", expired=record.name)
            if not self._room.in_redis().low:
                return

    def make_room_in_store(self) -> None:
        """Also tells everybody how much room is left."""
        artifacts = self._services.artifacts
        reserve, capacity = _reserve(artifacts, self._settings), artifacts.capacity()
        refused = self._room.take_refused() or [_SMALL_FILE] * self._room.in_artifacts().low
        # No deletion would help a file that is larger than the whole store.
        wanted = max((size for size in refused if not capacity or size < capacity.total - reserve), default=0)
        free = capacity.free if capacity else 0
        missing = 2 * reserve - free if capacity else 0
        if wanted and not self._takes(wanted):
            missing = max(missing, wanted + reserve - (free if free < wanted else 0))
        lacking = missing > 0 and self._free(missing) < missing
        space = self.measure(probe=bool(refused))
        self._room.note_in_artifacts(replace(space, low=space.low or lacking))

    def measure(self, *, probe: bool) -> Space:
        space = store_space(self._services.artifacts, self._settings)
        if probe and not space.full and not self._takes(_SMALL_FILE):
            return Space(low=True, full=True)
        return space

    def note_room(self) -> None:
        """After an operator has made some."""
        self._room.note_in_artifacts(self.measure(probe=self._room.in_artifacts().full))

    def _free(self, missing: float) -> int:
        freed = 0
        for record in self.dispensable(self._settings.storage.min_keep_days):
            size = self._services.artifacts.size(record.name)
            if self.delete_record(record):
                self.delete_files()
                freed += size
                log = get_logger().bind(expired=record.name)
                log.warning("Deleted a task early: the artifact store is nearly full.")
            if freed >= missing:
                break
        return freed

    def _takes(self, size: int) -> bool:
        artifacts, name = self._services.artifacts, f"probe-{uuid4().hex}"
        self._room.discard(name, after_s=3600)  # in case of a crash
        try:
            with tempfile.TemporaryFile() as zeros:
                zeros.truncate(size)
                artifacts.write(name, "0" * 64, zeros)
        except OSError as error:
            if not is_lack_of_room(error):
                raise
            return False
        finally:
            artifacts.delete(name)
            self._room.forget_discarded(name)
        return True
