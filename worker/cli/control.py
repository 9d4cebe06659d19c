"""`taskworker resubmit`, `kill` and `abandon`."""

import re
import sys

import click

from worker.cli.common import exit_status, job_ids, json_option, note, say, wait_for_end
from worker.cli.views import show, view_of
from worker.errors import Refuse
from worker.model.record import Record
from worker.model.request import ResubmitRequest
from worker.model.states import Status
from worker.services import Services
from worker.settings.loading import load_settings


def _sites(text: str | None) -> tuple[str, ...] | None:
    return None if text is None else tuple(re.findall(r"[^,\s]+", text))


def _resubmit(services: Services, name: str, wish: ResubmitRequest) -> tuple[Record, str]:
    before = services.store.require(name)
    if before.status is Status.SUBMITFAILED:
        if wish != ResubmitRequest():
            raise Refuse("The task was never submitted. Resubmit it without options, or submit a new one.")
        return services.commands.restart(name), "The submission starts again."
    record = services.commands.resubmit(name, wish)
    for warning in record.warnings:
        if warning not in before.warnings:
            note(f"Warning: {warning}")
    ids = record.resubmits[-1].job_ids
    return record, f"{len(ids)} job(s) will run again: {', '.join(ids[:20])}{', ...' * (len(ids) > 20)}"


@click.command()
@click.argument("name")
@click.option("--jobids", help="Such as 2,7.  [default: all failed jobs]")
@click.option("--maxmemory", type=int, help="MB.")
@click.option("--maxjobruntime", type=int, help="Minutes.")
@click.option("--priority", type=int)
@click.option("--sitewhitelist", help="Sites with commas; '' clears the list.")
@click.option("--siteblacklist", help="Sites with commas; '' clears the list.")
@click.option("--wait", is_flag=True, help="Return when the task has ended, with its exit status.")
@json_option
def resubmit(
    name: str,
    jobids: str | None,
    maxmemory: int | None,
    maxjobruntime: int | None,
    priority: int | None,
    sitewhitelist: str | None,
    siteblacklist: str | None,
    wait: bool,
    as_json: bool,
) -> None:
    """Run failed jobs again. What is not given stays as each job last had it."""
    services = Services(load_settings())
    wish = ResubmitRequest(
        job_ids=job_ids(jobids),
        memory_mb=maxmemory,
        runtime_min=maxjobruntime,
        priority=priority,
        whitelist=_sites(sitewhitelist),
        blacklist=_sites(siteblacklist),
    )
    record, outcome = _resubmit(services, name, wish)
    if not as_json:
        say(outcome)
    if wait:
        record = wait_for_end(services, name)
    if wait or as_json:
        show(view_of(services, name), as_json=as_json)
    sys.exit(exit_status(record) if wait else 0)


@click.command()
@click.argument("name")
@click.option("--wait", is_flag=True, help="Return when the schedds show that nothing is left.")
@json_option
def kill(name: str, wait: bool, as_json: bool) -> None:
    """Stop a task, whatever its state."""
    services = Services(load_settings())
    record = services.commands.kill(name)
    if wait:
        record = wait_for_end(services, name)
    if as_json:
        show(view_of(services, name), as_json=True)
    elif record.status is Status.KILLFAILED:
        say(f"The kill failed: {record.failure}")
    elif record.ended:
        say(f"The task is {record.status}. Nothing of it is running.")
    else:
        say("The kill is recorded. The task becomes KILLED when its jobs have left the queue.")
    sys.exit(record.status is Status.KILLFAILED)


@click.command()
@click.argument("schedd")
@click.argument("names", nargs=-1)
@click.option("--yes", is_flag=True, help="Accept the risk.")
def abandon(schedd: str, names: tuple[str, ...], yes: bool) -> None:
    """Move tasks on from a schedd that is gone for good: those named, or all that it has."""
    services = Services(load_settings())
    records = [services.store.require(name) for name in names or services.store.watched(schedd)]
    stranded = [r.name for r in records if names or any(round_.schedd == schedd for round_ in r.live_rounds)]
    if not stranded:
        raise Refuse(f"No task has a live round at {schedd}.")
    if not services.stats.get(schedd).unreachable:
        raise Refuse(f"{schedd} answers, so there is no need to abandon it. Drain it, or kill the tasks.")
    risk = (
        f"This gives up on {len(stranded)} task(s) at {schedd}. Their unfinished jobs run again elsewhere, "
        "and a pending kill ends without confirmation. If that schedd is still running jobs or comes back, "
        "a job can run twice and overwrite its stored output, until we reach it and remove the old DAG."
    )
    if not yes:
        raise Refuse(f"{risk} Add --yes to accept that risk.")
    say(risk)
    for name in stranded:
        services.commands.abandon(name, schedd)
        say(f"Moved on: {name}")
