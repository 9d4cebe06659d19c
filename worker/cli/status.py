"""`taskworker status` and `taskworker list`."""

import sys

import click

from worker.cli.common import clock, exit_status, json_option, print_json, reading, say, table, wait_for_end
from worker.cli.views import show, summary_json, view_of
from worker.errors import Fail
from worker.model.states import Status
from worker.settings.loading import load_settings


@click.command()
@click.argument("name")
@click.option("--wait", is_flag=True, help="Return when the task has ended, with its exit status.")
@click.option("--long", is_flag=True, help="Show every attempt, and the task's timeline.")
@json_option
def status(name: str, wait: bool, long: bool, as_json: bool) -> None:
    """Show how a task is doing."""
    with reading() as services:
        if wait and not services.store.require(name).ended:
            if not load_settings().redis_url:
                raise Fail(
                    "The task has not ended, and its stack is not running. `taskworker up` resumes it."
                )
            wait_for_end(services, name)
        view = view_of(services, name)
    show(view, as_json=as_json, long=long)
    if wait:
        sys.exit(exit_status(view.record))


@click.command("list")
@click.option("--user", help="Only this user's.")
@click.option(
    "--status", "--state", "status", type=click.Choice([s.value for s in Status], case_sensitive=False)
)
@click.option("--limit", type=click.IntRange(0), default=50, show_default=True, help="0 shows all.")
@json_option
def list_tasks(user: str | None, status: str | None, limit: int, as_json: bool) -> None:
    """List tasks, newest first."""
    with reading() as services:
        names = services.store.names(user=user, status=status and status.upper(), limit=limit and limit + 1)
        records = services.store.get_many(names[: limit or None])
    if as_json:
        print_json([summary_json(record) for record in records])
    elif records:
        rows = [
            [r.name, r.status, clock(r.created), ", ".join(f"{n} {state}" for state, n in r.counts.items())]
            for r in records
        ]
        say(table([["Task", "Status", "Submitted", "Jobs"], *rows]))
    else:
        say("No tasks.")
    if len(names) > len(records):
        click.echo(f"These are the newest {limit}; --limit 0 shows all.", err=True)
