"""Deletes ended tasks, and the files of a new task that could not be stored.

An ended task is deleted when it expires, when an operator asks, or to free space if the settings allow it.
"""

import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from uuid import uuid4

from redis import RedisError

from worker.contracts.registry import FRONTENDS
from worker.contracts.services import Services
from worker.contracts.storage import ArtifactStore, StoreFull, is_lack_of_room
from worker.engine.each_task import only_this_task
from worker.errors import Fail, TaskWorkerError
from worker.logs import get_logger
from worker.model.base import DAY, replace
from worker.model.record import Record
from worker.model.request import TASK_NAME
from worker.settings import Settings
from worker.store import keys
from worker.store.chains import other_readers, with_merge
from worker.store.connection import time_at
from worker.store.deleted import deletion_commands
from worker.store.recoveries import last_change
from worker.store.repair import delete_unreadable
from worker.store.replicas import NoReplica, Unconfirmed
from worker.store.space import ARTIFACTS, FreeSpace, Space

_PAGE = 100
_SMALL_FILE = 1 << 20
"""A store that refuses a file of this size is full, whatever free space it reports."""

_DISCARD_AFTER_S = 60
"""Another submission of the same second may be storing its files under this name."""


def store_space(artifacts: ArtifactStore, settings: Settings) -> Space:
    capacity = artifacts.capacity()
    return Space.of(capacity.free, _reserve(artifacts, settings)) if capacity else Space()


def _reserve(artifacts: ArtifactStore, settings: Settings) -> float:
    wanted, capacity = settings.storage.artifacts_reserve_mb * 2**20, artifacts.capacity()
    return min(wanted, capacity.total / 10) if capacity else wanted


def _may_have_a_dag(record: Record) -> bool:
    return bool(record.disowned_tokens) or any(round_.watched for round_ in record.rounds)


class Cleanup:
    """Deletes a task's record before its artifacts and DAGs, so no task is ever shown without its files."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._settings = services.settings
        self._room = FreeSpace(services.redis, services.settings)

    def ended(self, days_ago: float) -> Iterator[list[Record]]:
        """Yield each task with its recoveries and merge, if all have ended and not changed for `days_ago`.

        Tasks that are another's input are left out.
        """
        store, cutoff = self._services.store, self._cutoff(days_ago)
        names, seen = store.up_to(keys.ENDED, cutoff, -1), set[str]()
        for start in range(0, len(names), _PAGE):
            for record in store.get_many(names[start : start + _PAGE]):
                family: list[Record] = []
                if record.name not in seen:
                    with only_this_task(self._services, record.name, "It is kept"):
                        family = with_merge(store, record)
                seen.update(member.name for member in family)
                if family and last_change(family) <= cutoff and not other_readers(store, family):
                    yield family

    def _cutoff(self, days_ago: float) -> float:
        """Use the earlier of Redis's and this host's clock, so that one wrong clock deletes nothing."""
        now = time_at(self._services.redis)
        return min(now, time.time()) - days_ago * DAY if days_ago else now

    def dispensable(self, days_ago: float) -> Iterator[list[Record]]:
        """Like `ended`, but leave out tasks that are yet to be reported to a front end, or may have a DAG."""
        services = self._services
        reported = any(services.plugin(FRONTENDS, name).empties_outbox() for name in FRONTENDS.entries())
        unreported = set(services.store.up_to(keys.OUTBOX, float("inf"), -1) if reported else ())
        for family in self.ended(days_ago):
            if not any(record.name in unreported or _may_have_a_dag(record) for record in family):
                yield family

    def delete(self, family: Sequence[Record], why: str) -> list[str]:
        """Return the names of the deleted tasks. Stop at a task that has changed since it was read.

        A task is deleted before its recovery. Otherwise it could be resubmitted and repeat the recovery's
        work.
        """
        deleted = []
        for record in family:
            unplaced = (*record.retired_tokens, *record.disowned_tokens)
            tokens = [*(round_.token for round_ in record.rounds if round_.token), *unplaced]
            schedds = {round_.schedd for round_ in record.rounds if round_.schedd and round_.token}
            remains = deletion_commands(
                record.name, why, schedds | self._schedds() if unplaced else schedds, tokens
            )
            if not self._services.store.delete(record, remains):
                break
            deleted.append(record.name)
        return deleted

    def delete_unreadable(self, name: str) -> None:
        why = "its record was damaged, and an operator purged it"
        delete_unreadable(self._services.redis, name, deletion_commands(name, why, self._schedds(), ()))

    def _schedds(self) -> set[str]:
        used: Any = self._services.redis.smembers(keys.SCHEDDS)
        return {*self._services.directory.listed(), *(name.decode() for name in used)}

    def discard_orphans(self, days_ago: float) -> None:
        """Artifacts are stored before their record, so a crash can leave them behind."""
        artifacts, cutoff = self._services.artifacts, self._cutoff(days_ago)
        for name in set(artifacts.tasks()) - set(self._services.store.names()):
            # Every task's name has a colon. Other folders that somebody keeps in the store are spared.
            if TASK_NAME.fullmatch(name) and ":" in name and artifacts.last_write(name) < cutoff:
                self._room.discard(name)

    def delete_files(self) -> None:
        """Delete the artifacts of deleted tasks, and of submissions that were refused half way."""
        for name in self._room.discarded():
            if not self._services.store.exists(name):
                # Move it to the back of the queue first, so that a failure here blocks no other task.
                self._room.discard(name)
                self._services.artifacts.delete(name)
            self._room.forget_discarded(name)

    def free_space_in_redis(self) -> None:
        if not self._room.in_redis().low:
            return
        for family in self._deletable_early():
            self._delete_early(family, "Redis")
            if not self._room.in_redis().low:
                return

    def _deletable_early(self) -> Iterable[list[Record]]:
        days = self._settings.storage.min_keep_days
        return () if days is None else self.dispensable(days)

    def _delete_early(self, family: Sequence[Record], store: str) -> list[str]:
        why = f"the service's {store} was nearly full"
        deleted = self.delete(family, why)
        for name in deleted:
            get_logger().warning(f"Deleted a task early: {why}.", expired=name)
        return deleted

    def free_space_in_store(self) -> None:
        """Delete tasks early if the settings allow it, then record the store's free space in Redis."""
        artifacts = self._services.artifacts
        reserve, capacity = _reserve(artifacts, self._settings), artifacts.capacity()
        refused = self._room.take_refused() or [_SMALL_FILE] * self._room.in_artifacts().low
        # No deletion would help a file that is larger than the whole store.
        wanted = max((size for size in refused if not capacity or size < capacity.total - reserve), default=0)
        free = capacity.free if capacity else 0
        missing = 2 * reserve - free if capacity else 0
        if wanted and not self._accepts_file_of(wanted):
            missing = max(missing, wanted + reserve - (free if free < wanted else 0))
        lacking = missing > 0 and self._free(missing) < missing
        space = self.measure(probe=bool(refused))
        self._room.note_in_artifacts(replace(space, low=space.low or lacking))

    def measure(self, *, probe: bool) -> Space:
        space = store_space(self._services.artifacts, self._settings)
        if probe and not space.full and not self._accepts_file_of(_SMALL_FILE):
            return Space(low=True, full=True)
        return space

    def note_free_space(self) -> None:
        """Record the store's free space in Redis, after an operator has deleted something."""
        self._room.note_in_artifacts(self.measure(probe=self._room.in_artifacts().full))

    def _free(self, missing: float) -> int:
        freed = 0
        for family in self._deletable_early():
            sizes = {record.name: self._services.artifacts.size(record.name) for record in family}
            freed += sum(sizes[name] for name in self._delete_early(family, "artifact store"))
            self.delete_files()
            if freed >= missing:
                break
        return freed

    def _accepts_file_of(self, size: int) -> bool:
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


@contextmanager
def storing(services: Services, name: str) -> Iterator[None]:
    """Wrap the writing of a new task's files and record. On a failure, discard the files."""
    room = FreeSpace(services.redis, services.settings)
    room.check()
    with suppress(OSError):  # the first write reports the same error
        if store_space(services.artifacts, services.settings).full:
            raise room.refusal(ARTIFACTS)
    try:
        yield
    except Unconfirmed as error:
        raise Fail(
            f"The task may or may not have been stored. {error} Before you submit it again, wait until "
            f"`taskworker doctor` passes, and run `taskworker status {name}`. "
            "If that knows the task, it will run."
        ) from None
    except (TaskWorkerError, NoReplica) as error:
        with suppress(RedisError):
            room.discard(name, _DISCARD_AFTER_S)
        if isinstance(error, StoreFull):
            raise room.refusal(ARTIFACTS) from None
        if isinstance(error, NoReplica):
            raise Fail(f"The task was not stored. {error} Try again later.") from None
        raise
