"""`taskworker repair`."""

from contextlib import suppress

import click

from worker import clock
from worker.cli.common import say
from worker.contracts.store import Unreadable
from worker.engine import steps
from worker.engine.commands import new_record
from worker.errors import Refuse
from worker.model.base import replace
from worker.model.jobs import JobState
from worker.model.record import Record
from worker.model.states import Command
from worker.schedds.task_dags import dags_of_task
from worker.services import Services
from worker.settings.loading import load_settings
from worker.store.bookkeeping import Bookkeeping
from worker.store.repair import replace_record

_MOST_ROUNDS = 200
"""That are searched. Only the record knew how many there are."""
_WHAT_FOLLOWS = (
    "The task starts again from its request, and takes up the DAGs that the schedds have of it. "
    "If it has run no job, it is submitted, even if its user had killed it."
)


@click.command()
@click.argument("name")
@click.option("--yes", is_flag=True, help="Do not ask.")
def repair(name: str, yes: bool) -> None:
    """Rebuild a task whose record is damaged. NAME is its whole name, as `doctor` gives it."""
    services = Services(load_settings())
    if not yes:
        click.confirm(f"{_WHAT_FOLLOWS} Go on?", abort=True)
    rebuild(services, name)
    say(f"Rebuilt {name}. It now catches up from the schedds.")


def rebuild(services: Services, name: str) -> None:
    request = services.store.request(name)
    with suppress(Unreadable):
        services.store.snapshot(name)
        raise Refuse(f"The record of {name} can be read, and needs no repair.")
    at_schedds = {dag.get("CRAB_Attempt", 0) for _, dag in dags_of_task(services, name, request.collector)}
    if gone := _rounds_with_successes(services, name) - at_schedds:
        raise Refuse(
            f"Jobs of round {min(gone)} have succeeded, and no schedd that answers has its DAG, so they "
            "would run again. Nothing was changed. Try again when all schedds answer, or give the task "
            f"up with `taskworker purge --unreadable {name} --yes`."
        )

    def fresh(created: float | None) -> Record:
        record = new_record(request, services.settings).with_event("An operator rebuilt its damaged record.")
        created = created or record.created
        # No message or step from before can have such a number.
        numbered = replace(record, turns=int(clock.now()), lease=int(clock.now()))
        dated = replace(numbered, created=created, expires=record.expires - record.created + created)
        return steps.begin(dated, Command.SUBMIT, services.settings)

    services.dispatcher.publish(replace_record(services.redis, services.store, name, fresh))
    Bookkeeping(services.redis).note_behind([name])


def _rounds_with_successes(services: Services, name: str) -> set[int]:
    found = set()
    for number in range(_MOST_ROUNDS):
        with suppress(Unreadable):
            nodes = services.store.nodes(name, [number]).get(number, {})
            if any(node.state is JobState.FINISHED for node in nodes.values()):
                found.add(number)
    return found
