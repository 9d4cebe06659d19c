"""Keeps one task's fault to that task, in recurring actions that work on many."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from redis import RedisError

from worker.api import Change, Record, Services, TaskWorkerError, get_logger
from worker.model.waiting import Waiting, with_holdup


@contextmanager
def noting_faults(
    services: Services, name: str, kind: Waiting, what: str, also: Change = lambda record: record
) -> Iterator[None]:
    """An error ends the block, and is noted where the task's user and the operator see it."""
    try:
        yield
    except RedisError:
        raise
    except (Exception, SystemExit) as error:
        is_bug = not isinstance(error, TaskWorkerError)
        sentence = f"{what}: " + (f"unexpected {type(error).__name__}: {error}" if is_bug else str(error))

        def noted(record: Record) -> Record:
            return also(with_holdup(record, kind, sentence))

        with suppress(TaskWorkerError):  # the store has noted a record that cannot be read
            if kind not in services.store.require(name).holdups:
                get_logger().warning(sentence, task=name, exc_info=is_bug)
            services.store.update(name, noted)
