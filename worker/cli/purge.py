"""`taskworker purge`."""

import math

import click

from worker.cli.common import json_option, print_json, say
from worker.client.client import Client
from worker.client.names import find_campaign, tasks_in
from worker.contracts.storage import Unreadable
from worker.engine.cleanup import Cleanup
from worker.errors import Fail, Refuse
from worker.model.record import Record
from worker.services import Services
from worker.store.chains import other_readers, with_merge

USUAL_DAYS = 7


@click.command()
@click.argument("names", nargs=-1)
@click.option(
    "--older-than",
    "days",
    type=click.FloatRange(min=0),
    metavar="DAYS",
    help="Only tasks that ended this long ago.  [default: storage.min_keep_days or else 7; 0 with NAMES]",
)
@click.option("--user", help="Only this user's tasks.")
@click.option(
    "--unreadable", is_flag=True, help="NAMES are tasks that cannot be read. Their jobs are removed."
)
@click.option("--yes", is_flag=True, help="Delete them. Without it they are only listed.")
@json_option
def purge(
    names: tuple[str, ...], days: float | None, user: str | None, unreadable: bool, yes: bool, as_json: bool
) -> None:
    """Delete ended tasks and their outputs before they expire, by name, by campaign or by age.

    A task, its recoveries and its merge are deleted together, unless they are another task's input.
    A worker then removes their DAGs from the schedds.
    """
    services = click.get_current_context().with_resource(Client()).services
    cleanup = Cleanup(services)
    if unreadable:
        if not names or days is not None or user:
            raise Refuse(
                "--unreadable needs the names of the tasks, and goes with neither --older-than nor --user."
            )
        chosen = [_unreadable(services, name) for name in dict.fromkeys(names)]
        for name in chosen if yes else ():
            cleanup.delete_unreadable(name)
    else:
        chosen = []
        whole = (find_campaign(services.store, name, user, own=True) or name for name in names)
        if names and not (names := tuple(task for name in whole for task in tasks_in(services.store, name))):
            raise Refuse("Nothing was deleted: the campaign has no task.")
        for chain in _ended(services, names, days, user):
            chosen += cleanup.delete(chain, "an operator purged it") if yes else [r.name for r in chain]
    if as_json:
        print_json({"deleted": yes, "tasks": chosen})
    else:
        outcome = "were deleted" if yes else "would be deleted with their outputs. Add --yes to do that"
        say("\n".join([*chosen, f"{len(chosen)} task(s) {outcome}."]))
        if not chosen:
            say("--older-than 0 selects all tasks that have ended.")
    if yes:
        try:
            cleanup.delete_files()
            cleanup.note_free_space()
        except OSError as error:
            raise Fail(f"The artifact store failed, so a worker deletes the files later: {error}") from None


def _ended(
    services: Services, names: tuple[str, ...], days: float | None, user: str | None
) -> list[list[Record]]:
    if days is None:
        days = 0 if names else services.settings.storage.min_keep_days
        days = USUAL_DAYS if days is None else days
    if not math.isfinite(days):
        raise Refuse("--older-than must be a number of days.")
    chosen = [
        chain
        for chain in Cleanup(services).dispensable(days)
        if all(user in (None, record.user) and (not names or record.name in names) for record in chain)
    ]
    if kept := sorted(set(names) - {record.name for chain in chosen for record in chain}):
        raise Refuse(f"Nothing was deleted: {kept[0]} {_why_kept(services, kept[0], names)}.")
    return chosen


def _why_kept(services: Services, name: str, names: tuple[str, ...]) -> str:
    if (record := services.store.get(name)) is None:
        return (
            "has been deleted already"
            if services.store.deletions.of(name)
            else "is not the whole name of a task"
        )
    chain = with_merge(services.store, record)
    if readers := other_readers(services.store, chain):
        return f"is the input of {', '.join(readers)}. Purge that first"
    if unnamed := [member.name for member in chain if member.name not in names]:
        why = "since one recovers or merges the other"
        return f"goes only together with {', '.join(unnamed)}, {why}. Name them all"
    if unended := next((member.name for member in chain if not member.ended and member.name != name), None):
        return f"goes only together with {unended}, which has not ended"
    if not record.ended or record.live_rounds:
        return "has not ended. Kill it first"
    if record.files_on_their_way:
        return "has outputs that are still on their way"
    return (
        "is left out by --older-than or --user, or its end has not been reported to its front end, "
        "or it has a DAG at an abandoned schedd"
    )


def _unreadable(services: Services, name: str) -> str:
    try:
        services.store.snapshot(name)
        services.store.request(name)
    except Unreadable:
        return name
    raise Refuse(f"Nothing was deleted: {name} can be read.")
