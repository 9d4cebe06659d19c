"""`taskworker status` and `taskworker list`."""

from dataclasses import asdict
from datetime import datetime

import click

from worker import clock
from worker.cli.campaign_text import campaign_exit_status, campaign_lines
from worker.cli.common import (
    CrabStyleCommand,
    exit_status,
    ignored_flags,
    json_option,
    note,
    print_json,
    reading,
    require_running_stack,
    say,
    stack_is_stopped,
    table,
)
from worker.cli.many import STATUSES, ChosenTasks, Outcome, for_each, keep, takes_tasks
from worker.cli.task_text import BRIEF, ORDERS, AdviceContext, Detail, summary_rows, task_lines
from worker.client.campaign import Campaign, no_job_ids
from worker.client.names import is_campaign, job_ids, tasks_in
from worker.client.view import summary_json, task_json, view_of
from worker.model.base import DAY
from worker.settings.loading import other_pool


@click.command(cls=CrabStyleCommand)
@takes_tasks
@click.option("--wait", is_flag=True, help="Return when the task has ended, with its exit status.")
@click.option("--long", is_flag=True, help="Show every attempt, and the task's timeline.")
@click.option("--jobids", help="Show the attempts of these jobs, such as 2,7-9.")
@click.option("--sort", type=click.Choice(list(ORDERS)), help="Show the attempts in this order.")
@click.option("--summary", is_flag=True, help="Count finished and failed attempts by site.")
@click.option("--verboseErrors", "verbose", is_flag=True, help="Show every failure, with its whole message.")
@json_option
def status(
    chosen: ChosenTasks,
    wait: bool,
    long: bool,
    jobids: str | None,
    sort: str | None,
    summary: bool,
    verbose: bool,
    as_json: bool,
) -> None:
    """Show how tasks or campaigns are doing."""
    situation = AdviceContext(stack_is_stopped())
    with reading() as client:

        def for_campaign(campaign: Campaign) -> Outcome:
            no_job_ids(jobids)
            view = campaign.status()
            if wait and not view.ended:
                require_running_stack()
                view = campaign.wait()
            if not as_json:
                detail = Detail(long=long, order=sort, sites=summary, all_errors=verbose)
                for task in tasks_in(client.services.store, view.name) if detail != BRIEF else ():
                    say("\n".join(task_lines(client.status(task), detail, situation)) + "\n")
                say("\n".join(campaign_lines(view, situation)) + "\n" * chosen.many)
            return Outcome(view, as_json and asdict(view), campaign_exit_status(view) if wait else 0)

        def act(name: str) -> Outcome:
            if is_campaign(name):
                return for_campaign(client.campaign(name))
            is_brief = not (long or jobids is not None or sort or summary or verbose or as_json)
            view = view_of(client.services, client.find(name), may_sample=is_brief)
            if wait and not (view.record.ended and view.outcome.ended):
                require_running_stack()
                view = client.wait(name)
            ids = job_ids(jobids, view)
            if not as_json:
                detail = Detail(long=long, ids=ids, order=sort, sites=summary, all_errors=verbose)
                say("\n".join(task_lines(view, detail, situation)) + "\n" * chosen.many)
            return Outcome(view, as_json and task_json(view, ids), exit_status(view.outcome) if wait else 0)

        for_each(chosen.names(client), act, many=chosen.many, as_json=as_json)


@click.command("list", cls=CrabStyleCommand)
@click.argument("parts", nargs=-1)
@click.option("--user", help="Only this user's tasks.")
@click.option(
    "--status",
    "--state",
    "statuses",
    type=STATUSES,
    multiple=True,
    help="Only tasks in this status. May be repeated.",
)
@click.option(
    "--days", type=click.IntRange(0, 100_000), help="Only tasks submitted in the last so many days."
)
@click.option("--fromdate", type=click.DateTime(["%Y-%m-%d"]), help="Only tasks submitted since this day.")
@click.option("--limit", type=click.IntRange(0, 2**31), default=50, show_default=True, help="0 shows all.")
@ignored_flags("--instance", "--proxy")
@json_option
def list_tasks(
    parts: tuple[str, ...],
    user: str | None,
    statuses: tuple[str, ...],
    days: int | None,
    fromdate: datetime | None,
    limit: int,
    as_json: bool,
) -> None:
    """List tasks, newest first: all, or those with one of these PARTS in their name."""
    since = max(0 if days is None else clock.now() - days * DAY, fromdate.timestamp() if fromdate else 0)
    with reading() as client:
        found = client.tasks(user, statuses, limit and limit + 1, parts=parts)
        if unreadable := client.services.store.unreadable():
            note(f"Warning: {len(unreadable)} task(s) cannot be read. `taskworker doctor` names them.")
    found = [record for record in found if record.created >= since]
    records = found[: limit or None]
    keep(*records)
    if as_json:
        print_json([summary_json(record) for record in records])
    else:
        say(table(summary_rows(records)) if records else "No tasks.")
    if len(found) > len(records):
        note(f"These are the newest {limit}; --limit 0 shows all.")
    if other := other_pool():
        note(f"`taskworker list --pool {other}` shows the tasks of the {other} pool.")
