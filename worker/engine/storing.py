"""Explains to the user why a new task was not stored, or may not have been."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from redis import RedisError

from worker.contracts.artifacts import StoreFull
from worker.contracts.services import Services
from worker.engine.purging import store_space
from worker.errors import Fail, TaskWorkerError
from worker.store.replicas import NoReplica, Unconfirmed
from worker.store.room import ARTIFACTS, Room

_DISCARD_AFTER_S = 60
"""Another submission of the same second may be storing its files under this name."""


@contextmanager
def storing(services: Services, name: str) -> Iterator[None]:
    """Wrap the writing of a new task's files and record. On a failure, discard the files."""
    room = Room(services.redis, services.settings)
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
