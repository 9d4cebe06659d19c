"""Polls tasks' records for a command that waits, also across a restart of Redis."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from redis import ConnectionError as RedisAway

from worker.model.record import Record
from worker.store.tasks import TaskStore

POLL_S = 0.25
POLLED_PER_S = 200
REDIS_PATIENCE_S = 60


def changes(
    store: TaskStore,
    names: Sequence[str],
    between_polls: Callable[[], None],
    is_over: Callable[[Record], bool],
) -> Iterator[Record]:
    """Yield each record when it changes. If the caller resubmits a task that has ended, follow it further."""
    revisions = dict.fromkeys(names, -1)
    last_answer = time.monotonic()
    while revisions:
        try:
            for name, revision in list(revisions.items()):
                record, last_answer = store.require(name), time.monotonic()
                if record.revision != revision:
                    revisions[name] = record.revision
                    yield record
                if is_over(record) and is_over(store.require(name)):
                    del revisions[name]
            if revisions:
                between_polls()
        except RedisAway:
            if time.monotonic() - last_answer > REDIS_PATIENCE_S:
                raise
            with suppress(RedisAway):
                between_polls()  # which may start Redis again
        time.sleep(max(POLL_S, len(revisions) / POLLED_PER_S) if revisions else 0)
