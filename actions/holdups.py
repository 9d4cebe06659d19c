"""Shows the user an error that a recurring action meets with their task."""

from contextlib import AbstractContextManager

from worker.contracts.services import Services
from worker.engine.each_task import only_this_task
from worker.model.record import Change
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
    """Like `only_this_task`, and also store the error in the record, where `status` and Flower show it."""

    def note(sentence: str) -> None:
        services.store.update(name, lambda record: also(with_holdup(record, kind, sentence)))

    return only_this_task(services, name, what, queue=queue, note=note)
