"""Passes a change of a task on to the tasks that read its outputs.

This only saves time. A waiting task also asks by itself, and a ledger is always derived from the input's.
"""

from worker.contracts.services import Services
from worker.engine import steps
from worker.engine.each_task import only_this_task
from worker.engine.outcome import update_from_ledger
from worker.model.record import Record
from worker.model.waiting import INPUT_FAILED
from worker.store.chains import readers_of, with_merge
from worker.store.ledger import ledger_of


def matters_to_readers(before: Record, after: Record) -> bool:
    def seen(record: Record) -> object:
        return record.step and record.step.wait_code == INPUT_FAILED, len(record.rounds)

    return seen(before) != seen(after)


def tell_readers(services: Services, record: Record) -> None:
    """Wake the readers that have not ended. Those that have are FAILED if their input has changed."""
    readers = []
    with only_this_task(services, record.name, "The tasks that read its outputs were not told of it"):
        tasks = [task.name for task in with_merge(services.store, record)]
        readers = [reader for name in tasks for reader in readers_of(services.store, name)]
        if record.input_task in tasks:  # A merge is among the readers of the task that it merges.
            readers = [reader for reader in readers if reader not in tasks]
    for name in readers:
        with only_this_task(services, name, "It was not told of a change of its input"):
            _tell(services, services.store.require(name))


def _tell(services: Services, reader: Record) -> None:
    if not reader.ended:
        services.dispatcher.update_and_wake(
            reader.name, lambda record: record if record.ended else steps.wake(record, services.settings)
        )
    elif reader.rounds:
        ledger = update_from_ledger(services, ledger_of(services, reader.name))
        updated = services.store.require(reader.name)
        if updated.revision != reader.revision or ledger.is_outdated:
            tell_readers(services, updated)
