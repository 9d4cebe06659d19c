"""Makes the writes that a guarantee depends on wait for a replica, so that no failover undoes them.

Replication keeps the order of writes, so a confirmed write confirms all before it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from redis import ConnectionError, Redis, ResponseError, TimeoutError
from redis.sentinel import SentinelConnectionPool

from worker.model.record import Record
from worker.settings.core import StorageSettings
from worker.store import keys
from worker.store.sentinel import Address, sentinel_replies

T = TypeVar("T")


class Unreplicated(ConnectionError):
    """The caller must not act on its write."""


class NoReplica(Unreplicated):
    """Nothing was written."""


class Unconfirmed(Unreplicated):
    """The write may be on the master, and may be lost in a failover."""


def carries_guarantee(old: Record | None, new: Record) -> bool:
    return old is None or _guaranteed_part(old) != _guaranteed_part(new)


def _guaranteed_part(record: Record) -> object:
    """Return what must not be undone: users' requests, each round's token, commit and end, the task's end."""
    rounds = [
        (round_.number, round_.token, round_.cluster, "live" if round_.live else round_.state)
        for round_ in record.rounds
        if round_.token or round_.cluster is not None
    ]
    return record.ended, record.kill, record.killed_jobs, record.resubmits, rounds


def replicas_online(redis: Any) -> int:
    try:
        state = redis.info("replication")
    except ResponseError:  # INFO is forbidden, so count the replicas that answer WAIT
        return int(redis.wait(0, 1))
    return sum(isinstance(one, dict) and one.get("state") == "online" for one in state.values())


def behind_sentinel(redis: Redis) -> bool:
    return isinstance(redis.connection_pool, SentinelConnectionPool)


def wants_replica(redis: Redis, settings: StorageSettings) -> bool:
    return behind_sentinel(redis) or settings.without_replica == "stop"


class Replicas:
    def __init__(self, redis: Redis, settings: StorageSettings) -> None:
        self._redis: Any = redis
        self._settings = settings
        self._silent: set[Address] = set()
        """Sentinels that did not answer. They are asked last, or each write would wait for their timeout."""

    def confirmed(self, write: Callable[[Redis], T]) -> T:
        """Call `write` with a client, and return once a replica has what it wrote.

        WAIT covers only the writes of its own connection, so the client has just one.
        """
        wait_s = self._settings.replica_wait_s
        with self._redis.client() as master:
            awaited = replicas_online(master) > 0
            if not awaited:
                self._check_going_alone(master)
            with _in_doubt():
                result = write(master)
                confirmed = not awaited or master.wait(1, int(wait_s * 1000))
            if not confirmed:
                raise Unconfirmed(f"No replica of Redis confirmed the write within {wait_s:g} s.")
            return result

    def confirm(self) -> None:
        """Return once a replica has all that has been written so far, by anybody."""
        self.confirmed(lambda master: master.set(keys.CONFIRMED, 1, ex=60))

    def _check_going_alone(self, master: Any) -> None:
        if self._settings.without_replica == "stop":
            raise NoReplica('Redis has no replica, and storage.without_replica is "stop".')
        if behind_sentinel(self._redis) and not self._sentinels_agree(master.connection):
            raise NoReplica(
                "Redis's master has no replica, and most Sentinels have yet to agree that it stands alone."
            )

    def _sentinels_agree(self, connection: Any) -> bool:
        """Ask the Sentinels, since a master that is cut off and being replaced also sees no replica."""
        agreeing, known = 0, len(self._redis.connection_pool.sentinel_manager.sentinels)
        for opinion in sentinel_replies(self._redis, last=self._silent):
            (self._silent.add if opinion.error else self._silent.discard)(opinion.sentinel)
            agreeing += opinion.master == (connection.host, connection.port) and not opinion.replicas
            known = max(known, opinion.sentinels)
            if 2 * agreeing > known:
                return True
        return False


@contextmanager
def _in_doubt() -> Iterator[None]:
    try:
        yield
    except (ConnectionError, TimeoutError) as error:
        raise Unconfirmed(f"Redis went away before it had confirmed the write: {error}") from None
    except ResponseError as error:
        if not str(error).startswith(("UNBLOCKED", "WAIT cannot")):
            raise
        raise Unconfirmed("Redis's master was replaced before it had confirmed the write.") from None
