"""Keeps an error in one task from stopping a recurring action's work on the others."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache

from redis import RedisError

from worker.contracts.services import Services
from worker.errors import TaskWorkerError
from worker.logs import get_logger
from worker.model.record import Change
from worker.model.waiting import Waiting, with_wait_reason
from worker.store.connection import is_wrong_type

_LOG_AGAIN_S = 600


def for_each_task(
    services: Services,
    names: Iterable[str],
    work: Callable[[str], object],
    what: str,
    *,
    queue: str | None = None,
) -> None:
    """Call `work` with each name. See `only_this_task` for what becomes of an error."""
    for name in names:
        with only_this_task(services, name, what, queue=queue):
            work(name)


@contextmanager
def only_this_task(
    services: Services,
    name: str,
    what: str,
    *,
    queue: str | None = None,
    note: Callable[[str], object] | None = None,
) -> Iterator[None]:
    """Catch an error in the block, and log it as "`what`: error". Only errors of Redis itself are raised.

    `queue` is a sorted set of tasks by due time. After an error the task is postponed there, so that it does
    not block the tasks behind it. `note` is called with the logged message, to show it to the user.
    """
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, RedisError) and not is_wrong_type(error):
            raise
        is_bug = not isinstance(error, TaskWorkerError)
        sentence = f"{what}: " + (f"unexpected {type(error).__name__}: {error}" if is_bug else str(error))
        if _is_first(_logged(int(time.monotonic() // _LOG_AGAIN_S)), (name, sentence)):
            get_logger().warning(sentence, task=name, exc_info=is_bug)
        if queue:
            services.store.put_off(name, queue)
        if note:
            with only_this_task(services, name, "The fault cannot be noted on its task"):
                note(sentence)


@lru_cache(maxsize=1)
def _logged(_period: int) -> set[tuple[str, str]]:
    """The errors logged in this period. An action can meet the same one several times a second."""
    return set()


def _is_first(seen: set[tuple[str, str]], fault: tuple[str, str]) -> bool:
    is_first = fault not in seen
    seen.add(fault)
    return is_first


def record_errors(
    services: Services,
    name: str,
    kind: Waiting,
    what: str,
    also: Change = lambda record: record,
    *,
    queue: str | None = None,
) -> AbstractContextManager[None]:
    """Like `only_this_task`, and also store the error in the record, where `status` and Flower show it."""

    def note(sentence: str) -> None:
        services.store.update(name, lambda record: also(with_wait_reason(record, kind, sentence)))

    return only_this_task(services, name, what, queue=queue, note=note)
