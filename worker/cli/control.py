"""`taskworker resubmit`, `recover`, `kill` and `abandon`."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

from worker.cli.common import (
    CrabStyleCommand,
    ignored_flags,
    json_option,
    listed,
    note,
    refused,
    say,
    show_option,
    split_at_commas,
)
from worker.cli.many import (
    Acting,
    ChosenTasks,
    Outcome,
    acting,
    for_each,
    status_for,
    takes_tasks,
    wait_option,
    yes_option,
)
from worker.client.campaign import BySample, has_failures
from worker.client.client import Client
from worker.client.names import is_campaign, job_ids, one_task
from worker.client.view import task_json
from worker.errors import Refuse
from worker.model.history import JobHistory
from worker.model.jobs import JobState
from worker.model.record import Record
from worker.model.states import Status
from worker.schedds.task_dags import known_schedds, silent_schedds
from worker.services import Services
from worker.store import keys
from worker.store.restarts import Restarts

_JOB_OPTIONS = (
    click.option("--maxmemory", "memory_mb", type=int, help="Memory for each job, in MB."),
    click.option("--maxdisk", "disk_mb", type=int, help="Disk space for each job, in MB."),
    click.option("--maxjobruntime", "runtime_min", type=int, help="Run time for each job, in minutes."),
    click.option("--priority", type=int, help="Of your jobs, those with a higher one start first."),
    click.option("--sitewhitelist", "whitelist", help="Run only at these sites, as A,B. '' clears the list."),
    click.option(
        "--siteblacklist", "blacklist", help="Do not run at these sites, as A,B. '' clears the list."
    ),
    click.option("--send-files", is_flag=True, help="Send the script and input files as they now are."),
)


def _takes_job_options(function: Callable[..., None]) -> Callable[..., None]:
    for option in reversed((*_JOB_OPTIONS, wait_option, yes_option, show_option, json_option)):
        function = option(function)
    return function


@dataclass
class _Mending:
    """Goes on with a campaign although some samples have refused, and counts that in the exit status."""

    at: Acting
    statuses: dict[str, int] = field(default_factory=dict)

    def tell(self, name: str, done: BySample[Any], line: Callable[[Any], str], *, as_json: bool) -> Outcome:
        self.statuses[name] = max(map(status_for, done.errors.values()), default=0)
        for sample, value in () if as_json else done.items():
            say(f"{sample}: {line(value)}")
        return Outcome()

    def outcome(self, name: str, **how: Any) -> Outcome:
        outcome = self.at.outcome(name, **how)
        return dataclasses.replace(outcome, status=max(outcome.status, self.statuses.get(name, 0)))


def _running_again(ids: Sequence[str]) -> str:
    return f"{len(ids)} job(s) will run again: {listed(ids)}" if ids else "The task goes on."


@click.command(cls=CrabStyleCommand)
@takes_tasks
@click.option("--jobids", help="Such as 2,7-9.  [default: all failed and killed jobs]")
@_takes_job_options
@refused("--publication", "resubmit only runs jobs again.", is_flag=True)
@click.option("--force", is_flag=True, help="Run the finished ones among --jobids again too.")
def resubmit(
    chosen: ChosenTasks,
    jobids: str | None,
    wait: bool,
    yes: bool,
    folders: tuple[Path, ...],
    as_json: bool,
    **job_options: Any,
) -> None:
    """Run failed and killed jobs again, and retry unread input. Omitted options keep their values."""
    with acting("resubmit", chosen, has_failures, yes=yes, shown=folders) as at:
        mending = _Mending(at)

        def act(name: str) -> Outcome:
            if is_campaign(name):
                done = at.client.campaign(name).resubmit(jobids, **job_options)
                return mending.tell(name, done, _running_again, as_json=as_json)
            begins = at.client.status(name).never_started
            ids = at.client.resubmit(name, jobids, **job_options)
            if not as_json:
                said = "The submission starts again." if begins else _running_again(ids)
                say(f"{name}: " * chosen.many + said)
            return Outcome()

        def then(name: str) -> Outcome:
            return mending.outcome(name, wait=wait or at.must_wait, as_json=as_json)

        for_each(at.names, act, then, many=chosen.many, as_json=as_json)


@click.command(cls=CrabStyleCommand)
@takes_tasks
@click.option("--unitsperjob", "units_per_job", type=int, help="The new task's Data.unitsPerJob.")
@click.option(
    "--excludefiles",
    "exclude_files",
    multiple=True,
    metavar="NAMES",
    callback=split_at_commas,
    help="Give up these missing files: names, patterns or a text file of them, as A,B.",
)
@click.option(
    "--mergecommand", "merge_command", metavar="COMMAND", help="Another Merge.command, for a failed merge."
)
@_takes_job_options
@click.option("--strategy", type=click.Choice(["notFinished"]), hidden=True, expose_value=False)
@ignored_flags("--destinstance")
@ignored_flags("--forcekill", is_flag=True)
def recover(
    chosen: ChosenTasks, wait: bool, yes: bool, folders: tuple[Path, ...], as_json: bool, **job_options: Any
) -> None:
    """Submit the work that an ended task has not done as a new task, and print the new name."""
    new_names = {}

    def has_failed(record: Record) -> bool:
        return record.status is Status.FAILED and not record.recovered_as

    with acting("recover", chosen, has_failed, yes=yes, shown=folders) as at:
        mending = _Mending(at)

        def act(name: str) -> Outcome:
            if is_campaign(name):
                new_names[name] = name
                return mending.tell(
                    name, at.client.campaign(name).recover(**job_options), str, as_json=as_json
                )
            new_names[name] = at.client.recover(name, **job_options)
            if not as_json:
                say(new_names[name])
            return Outcome()

        def then(name: str) -> Outcome:
            return mending.outcome(new_names[name], wait=wait or at.must_wait, as_json=as_json, tell=note)

        for_each(at.names, act, then, many=chosen.many, as_json=as_json)


@click.command(cls=CrabStyleCommand)
@takes_tasks
@click.option("--jobids", help="Stop only these jobs, such as 2,7-9.")
@click.option("--transfers", is_flag=True, help="With --jobids: also give up outputs that wait for Rucio.")
@click.option("--killwarning", "reason", help="A reason, which status shows.")
@click.option("--wait", is_flag=True, help="Return when no job is left at the schedds.")
@yes_option
@json_option
def kill(
    chosen: ChosenTasks,
    jobids: str | None,
    transfers: bool,
    reason: str | None,
    wait: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Stop tasks, whatever their state, or single jobs."""
    with acting("kill", chosen, lambda record: not record.ended, yes=yes) as at:
        mending = _Mending(at)

        def act(name: str) -> Outcome:
            if is_campaign(name):
                done = at.client.campaign(name).kill(jobids, reason=reason, transfers=transfers)
                if not (done or done.errors or as_json):
                    say(f"Nothing of {name} is running.")
                return mending.tell(name, done, _killed, as_json=as_json)
            return Outcome(at.client.kill(name, jobids, reason=reason, transfers=transfers))

        def then(name: str) -> Outcome:
            if is_campaign(name):
                outcome = at.outcome(name, wait=wait or at.must_wait, as_json=as_json)
                samples = at.client.campaign(name).status().samples.values()
                has_failed = any(Status.KILLFAILED in (s.status, s.merge_status) for s in samples)
                return Outcome(name, outcome.json, max(mending.statuses[name], has_failed))
            view = at.client.status(name)
            ids = job_ids(jobids, view)
            awaited = [job_id for job_id in ids if transfers or not view.jobs[job_id].has_succeeded]
            if (wait or at.must_wait) and (awaited or not ids):
                at.client.wait(name, job_ids=awaited or None)
            view = at.client.status(name)
            if not as_json:
                said = _killed_jobs([view.jobs[i] for i in ids], transfers) if ids else _killed(view.record)
                say(f"{name}: " * (name not in chosen.typed or chosen.many) + said)
            return Outcome(name, as_json and task_json(view), view.status is Status.KILLFAILED)

        for_each(at.names, act, then, many=chosen.many, as_json=as_json)


def _killed(record: Record) -> str:
    if record.status is Status.KILLFAILED:
        return f"The kill failed: {record.failure}"
    if record.ended:
        coming = record.counts.get(JobState.TRANSFERRING)
        files = f" The files of {coming} job(s) are still on their way." * bool(coming)
        return f"The task is {record.status}. Nothing of it is running.{files}"
    return "The kill is recorded. The task becomes KILLED when its jobs have left the queue."


def _killed_jobs(jobs: list[JobHistory], transfers: bool) -> str:
    by_sentence = defaultdict(list)
    for job in jobs:
        if job.state is JobState.FINISHED:
            sentence = "Job(s) {} have already finished."
        elif job.has_succeeded and transfers:
            sentence = "Job(s) {} have succeeded. Their pending transfers are given up."
        elif job.has_succeeded:
            sentence = (
                "Job(s) {} have succeeded, and keep their files. --transfers gives up pending transfers."
            )
        elif job.state.final:
            sentence = "Job(s) {} are not running. To run them again, use `taskworker resubmit`."
        else:
            sentence = "The kill is recorded. Job(s) {} are being stopped."
            if job.node.asked.per_slot > 1:
                sentence += " The other jobs of their slots that have not finished will start again."
        by_sentence[sentence].append(job.id)
    return " ".join(sentence.format(listed(ids)) for sentence, ids in by_sentence.items())


@click.command()
@click.argument("schedd")
@click.argument("names", nargs=-1)
@click.option("--yes", is_flag=True, help="Accept the risk.")
def abandon(schedd: str, names: tuple[str, ...], yes: bool) -> None:
    """Give up a schedd that is gone for good, so that its tasks go on elsewhere.

    With NAMES, only those tasks do.
    """
    client = Client()
    services = client.services
    client.has_workers()
    stranded = [one_task(client.find(name, own=True)) for name in names] or _tasks_at(services, schedd)
    if not stranded and schedd not in known_schedds(services):
        raise Refuse(f"{schedd} is not among the schedds, and no task has anything there.")
    if not silent_schedds(services, [schedd]):
        raise Refuse(f"{schedd} answers, so there is no need to abandon it. Drain it, or kill the tasks.")
    risk = (
        f"This gives up on {len(stranded)} task(s) at {schedd}. Their unfinished jobs, and those whose "
        "results are only there, run again elsewhere, and a pending kill ends without confirmation. "
        "If that schedd is still running jobs or comes back, a job can run twice and overwrite its stored "
        "output, until we reach it and remove the old DAG."
    )
    if not yes:
        raise Refuse(f"{risk} Add --yes to accept that risk.")
    say(risk)
    if not names:
        Restarts(services.redis).note_abandoned(schedd)
        say(f"Tasks no longer wait for {schedd} to say which DAGs it has.")

    def act(name: str) -> Outcome:
        services.commands.abandon(name, schedd)
        say(f"Moved on: {name}")
        return Outcome()

    if stranded:
        for_each(stranded, act, many=True, as_json=False)


def _tasks_at(services: Services, schedd: str) -> list[str]:
    """Return the tasks with a live DAG or uncollected files there, and unreadable ones, which may too."""
    store = services.store
    names = dict.fromkeys((*store.watched(schedd), *store.up_to(keys.TO_COLLECT, math.inf, -1)))
    elsewhere = {record.name for record in store.get_many(names) if not record.rounds_left_at(schedd)}
    return [name for name in names if name not in elsewhere]
