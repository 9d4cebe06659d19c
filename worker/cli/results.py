"""`taskworker getoutput`, `getlog` and `outputs`."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from worker.cli.common import (
    CrabStyleCommand,
    ignored_flags,
    json_option,
    listed,
    note,
    reading,
    require_running_stack,
    say,
    table,
    unmerged_option,
)
from worker.cli.file_lists import XROOTD, Lists, list_options
from worker.cli.many import ChosenTasks, Outcome, for_each, for_samples, takes_tasks, whole_or_not
from worker.client.campaign import no_job_ids
from worker.client.client import Client
from worker.client.fetch import Fetched
from worker.client.names import is_campaign, job_ids
from worker.client.view import TaskView
from worker.errors import Fail, Refuse, Retry, printable
from worker.model.jobs import JobState
from worker.model.lumis import count
from worker.model.request import merge_name
from worker.results.logs import job_log
from worker.results.output_folder import lost_folder
from worker.results.outputs import Outputs, chosen_attempts, stored_names
from worker.store.ledger import ledger_of

JOBS_PRINTED = 10


def _local_folder(_context: click.Context, _option: click.Parameter, text: str | None) -> Path | None:
    if text and "://" in text.removeprefix("file://"):
        raise click.BadParameter("it must be a folder on this machine.")
    return None if text is None else Path(text.removeprefix("file://"))


def _fetch_options(out_help: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def add(function: Callable[..., None]) -> Callable[..., None]:
        folder = click.Path(file_okay=False)
        for option in (
            ignored_flags("--parallel", "--wait", "--checksum", "--command"),
            click.option("--quantity", metavar="N|all", help="Only the first N jobs that have any to fetch."),
            click.option("--jobids", help="Only these jobs, such as 2,7-9."),
            click.option("--out", "--outputpath", type=folder, callback=_local_folder, help=out_help),
        ):
            function = option(function)
        return function

    return add


def _wanted(view: TaskView, jobids: str | None, quantity: str | None, *, outputs: bool) -> tuple[str, ...]:
    if jobids is not None or quantity in (None, "all", "-1"):
        return job_ids(jobids, view)
    if not (quantity and quantity.isdecimal() and len(quantity) < 10 and int(quantity)):
        raise Refuse("--quantity must be a number of jobs, or all.")
    ended = [job.id for job in view.jobs.values() if (job.has_succeeded if outputs else job.state.final)]
    return tuple(ended[: int(quantity)])


@click.command(cls=CrabStyleCommand)
@takes_tasks
@_fetch_options("Folder for the outputs.  [default: .]")
@click.option("--dump", is_flag=True, help="Fetch nothing; print the LFNs of files at a storage site.")
@click.option("--xrootd", is_flag=True, help="As --dump, but print XRootD URLs.")
@unmerged_option
@json_option
def getoutput(
    chosen: ChosenTasks,
    out: Path | None,
    jobids: str | None,
    quantity: str | None,
    dump: bool,
    xrootd: bool,
    unmerged: bool,
    as_json: bool,
) -> None:
    """Fetch the accepted outputs of a task and its recoveries. Several tasks or samples get a folder each."""
    with reading() as client:

        def act(name: str, into: Path | None = None) -> Outcome:
            if is_campaign(name):
                no_job_ids(jobids)
                return for_samples(
                    client, name, lambda s, task: act(task, chosen.folder(out, name, client) / s)
                )
            view = client.status(client.result_of(name, unmerged=unmerged or jobids is not None))
            ids = _wanted(view, jobids, quantity, outputs=True)
            if view.record.name != name and not view.jobs:
                raise Fail(
                    f"Nothing has been merged: {view.record.name} is {view.status}. {view.record.note} "
                    "--unmerged fetches the files as they are."
                )
            if dump or xrootd:
                return _dump(client, view.record.name, ids, XROOTD if xrootd else "", as_json=as_json)
            if into:
                return _fetch(client, view, ids, into, apart=False, as_json=as_json)
            project = None if out else chosen.project_folder(name, client)
            folder = project / "results" if project else out or Path()
            return _fetch(client, view, ids, folder, apart=chosen.many and not project, as_json=as_json)

        names = chosen.first_tasks(client, lambda record: "finished" in record.counts)
        for_each(names, act, many=chosen.many, as_json=as_json)


def _dump(client: Client, name: str, ids: tuple[str, ...], prefix: str, *, as_json: bool) -> Outcome:
    ledger = ledger_of(client.services, name)
    if lost := lost_folder(ledger):
        raise Fail(lost)
    accepted = chosen_attempts(ledger, ids)
    files = [
        lfn if attempt.task.request.output.folder else prefix + lfn
        for attempt in accepted
        for lfn in [f.lfn for f in attempt.report.outputs] or stored_names(attempt)
    ]
    if not files:
        raise Fail(f"No job has written to a storage site. Try `taskworker getoutput {name}`.")
    if not as_json:
        say("\n".join(files))
    return Outcome(files, {"name": name, "files": files})


def _fetch(
    client: Client, view: TaskView, ids: tuple[str, ...], out: Path, *, apart: bool, as_json: bool
) -> Outcome:
    name = view.record.name
    fetched = client.fetch(name, out, ids or None, apart=apart, unmerged=True)
    if not (fetched.files or fetched.damaged or fetched.changed or fetched.finished_jobs):
        raise Fail(f"There is no output, since no job has finished. The task is {view.status}.")
    if not as_json:
        say(
            f"Wrote {len(fetched.files)} file(s) to {fetched.folder}; "
            f"{fetched.finished_jobs} of {fetched.jobs} {'chosen ' * bool(ids)}job(s) have finished."
        )
        if fetched.storage_site and not fetched.files:
            say(
                f"The outputs went to {fetched.storage_site}; "
                f"`taskworker getoutput {name} --dump` shows where."
            )
        if fetched.verdict:
            say(fetched.verdict)
    return _outcome(name, fetched)


def _outcome(name: str, fetched: Fetched) -> Outcome:
    json: dict[str, object] = {"name": name, "files": list(map(str, fetched.files))}
    if fetched.damaged:
        note(f"taskworker: not all was fetched. Lost or damaged: {listed(list(fetched.damaged))}.")
        json["damaged"] = fetched.damaged
    if fetched.changed:
        json["changed"] = list(map(str, fetched.changed))
    return Outcome(fetched, json, int(bool(fetched.damaged or fetched.changed)))


@click.command(cls=CrabStyleCommand)
@takes_tasks
@_fetch_options("Write all logs, and DAGMan's files, to this folder.")
@click.option("--follow", "-f", is_flag=True, help="Print one job's log as it grows, until the job ends.")
@click.option("--short", is_flag=True, hidden=True, expose_value=False)
def getlog(
    chosen: ChosenTasks, out: Path | None, jobids: str | None, quantity: str | None, follow: bool
) -> None:
    """Print a task's log and its jobs' logs, also of jobs that are running."""
    if follow and (out or chosen.many):
        raise Refuse("--follow prints one job of one task, and writes to no folder.")
    with reading() as client:

        def act(name: str, into: Path | None = None) -> Outcome:
            if is_campaign(name) and out:
                no_job_ids(jobids)
                return for_samples(
                    client, name, lambda s, task: act(task, chosen.folder(out, name, client) / s)
                )
            if is_campaign(name):
                raise Refuse("getlog needs --out for a campaign. A sample's task is CAMPAIGN_SAMPLE.")
            view = _once_split(client, name) if follow else client.status(name)
            ids = _wanted(view, jobids, quantity, outputs=False)
            if follow:
                return _follow(client, view, ids)
            if out or chosen.project_folder(name, client):
                fetched = client.fetch_logs(name, into or chosen.folder(out, name, client), ids or None)
                say(f"Wrote the logs to {fetched.folder}.")
                return _outcome(name, fetched)
            if chosen.many:
                say(f"=== {name}")
            return _print(client, view, ids)

        for_each(chosen.names(client), act, many=chosen.many, as_json=False)


def _print(client: Client, view: TaskView, ids: tuple[str, ...]) -> Outcome:
    first = {JobState.FAILED: 0, JobState.RUNNING: 1}
    jobs = sorted((view.jobs[job_id] for job_id in ids or view.jobs), key=lambda job: first.get(job.state, 2))
    if not ids:
        say(client.log(view.record.name))
    status = 0
    for job in jobs if ids else jobs[:JOBS_PRINTED]:
        say(f"--- Job {job.id}: {job.state}" + (f", {job.cause}" if job.state is JobState.FAILED else ""))
        try:
            if text := job_log(client.services, view.record.name, job):
                say(text)
        except (Fail, Retry) as error:
            note(f"Warning: {error}")
            # An unreadable log of a running job is an error only if the user named that job.
            status = max(status, bool(ids) or job.state is not JobState.RUNNING)
    if not ids and len(jobs) > JOBS_PRINTED:
        note(f"These are {JOBS_PRINTED} of {len(jobs)} jobs. Use --jobids or --out for the others.")
    return Outcome(status=int(status))


def _once_split(client: Client, name: str) -> TaskView:
    if not client.services.store.require(name).ended:
        require_running_stack()
        next((record for record in client.follow(name) if record.rounds), None)
    return client.status(name)


def _follow(client: Client, view: TaskView, ids: tuple[str, ...]) -> Outcome:
    name = view.record.name
    running = [job.id for job in view.jobs.values() if job.state is JobState.RUNNING]
    choice = list(ids or running or view.jobs)
    if not choice:
        raise Refuse(f"The task is {view.status}, and has no job to follow.")
    if len(choice) > 1:
        raise Refuse(
            f"--follow takes one job, as in `taskworker getlog {name} --follow --jobids {choice[0]}`."
        )
    for piece in client.follow_log(name, choice[0]):
        click.echo(printable(piece), nl=False)
    note(f"--- Job {choice[0]}: {client.status(name).jobs[choice[0]].state}")
    return Outcome()


@click.command(cls=CrabStyleCommand)
@takes_tasks
@click.option("--verify", is_flag=True, help="Check each output. A job whose output is gone becomes failed.")
@unmerged_option
@list_options
@json_option
def outputs(chosen: ChosenTasks, verify: bool, unmerged: bool, as_json: bool, **options: Any) -> None:
    """List the outputs of a task and its recoveries, and say whether the data is whole.

    The exit status is 1 if it is not.
    """
    with reading() as client:
        if (lists := Lists(**options)).are_wanted():
            names = chosen.first_tasks(client, lambda _: True)
            return lists.write(client, names, verify=verify, unmerged=unmerged, as_json=as_json)

        def act(name: str, sample: str = "") -> Outcome:
            if is_campaign(name):
                return whole_or_not(for_samples(client, name, lambda s, task: act(task, s)), as_json=as_json)
            found = client.outputs(name, verify=verify, unmerged=unmerged)
            for problem in found.problems:
                note(f"Warning: {problem}")
            if not as_json:
                say(
                    "\n".join(
                        [*[f"=== {sample or name}"] * (chosen.many or bool(sample)), *_lines(found, name)]
                    )
                )
            is_sound = found.complete and not found.problems
            return Outcome(found, as_json and {"name": name, **asdict(found)}, int(not is_sound))

        names = chosen.first_tasks(client, lambda record: bool(record.counts))
        return for_each(names, act, many=chosen.many, as_json=as_json)


def _lines(found: Outputs, name: str) -> list[str]:
    rows = [
        [
            file.job + ("" if file.task in (name, merge_name(name)) else f" of {file.task}"),
            file.name,
            "" if file.size is None else f"{file.size:,}",
            file.adler32 or "",
            "" if file.events is None else f"{file.events:,}",
            f"{count(file.lumis):,}" if file.lumis else "",
            str(len(file.inputs) or ""),
            str(file.version),
            file.location,
        ]
        for file in found.outputs
    ]
    head = ["Job", "Name", "Bytes", "Adler-32", "Events", "Lumis", "Inputs", "Version", "Location"]
    return [
        table([head, *rows]) if rows else "There is no accepted output.",
        "",
        *found.notices,
        found.verdict,
    ]
