"""Shows a task's user what holds it up in a recurring action."""

from contextlib import AbstractContextManager

from worker.api import Change, Services
from worker.engine.each_task import only_this_task
from worker.model.waiting import Waiting, with_holdup


def noting_faults(
    services: Services,
    name: str,
    kind: Waiting,
    what: str,
    also: Change = lambda record: record,
    *,
    queue: str | None = None,
) -> AbstractContextManager[None]:
    """As `only_this_task`, and the error is noted where the task's user and the operator see it."""

    def note(sentence: str) -> None:
        services.store.update(name, lambda record: also(with_holdup(record, kind, sentence)))

    return only_this_task(services, name, what, queue=queue, note=note)
