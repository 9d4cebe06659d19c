"""A task as `status` and `list` print it: its state, the tables of attempts, and the commands to type next.

Each suggested command can be copied and run unchanged.
"""

import math
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from worker.cli.common import clock, listed, table
from worker.client.names import request_name
from worker.client.view import SAMPLED, TaskView, Usage
from worker.engine.admission import memory_cap
from worker.engine.reruns import more_disk
from worker.model import exit_codes
from worker.model.causes import by_cause
from worker.model.history import (
    JobHistory,
    failing_site_warning,
    failing_sites,
    state_after_attempts,
    status_in_words,
)
from worker.model.jobs import Attempt, JobState, Resources
from worker.model.record import Record
from worker.model.run_time import time_limit
from worker.model.states import Status
from worker.model.waiting import waiting_for
from worker.settings.loading import load_settings
from worker.store.task_jobs import state_to_show

_NO_ATTEMPT = Attempt(retry=0, exit_code=0)
_UNITS = {
    "maxMemoryMB": "MB",
    "maxJobRuntimeMin": "min",
    "numCores": "core(s)",
    "jobsPerSlot": "jobs to a slot",
}

MAX_CAUSES = 10


@dataclass(frozen=True)
class AdviceContext:
    """What the suggested commands depend on, besides the task."""

    stack_is_stopped: bool = False
    shown: tuple[Path, ...] = ()
    """The --show of the command that had started the stack."""
    out: Path | None = None
    """The folder to which `run` has fetched the outputs."""


def next_commands(view: TaskView, situation: AdviceContext) -> Iterator[str]:
    record, name = view.record, view.record.name
    show = "".join(f" --show {shlex.quote(str(path))}" for path in situation.shown)
    if record.status in (Status.SUBMITFAILED, Status.KILLFAILED):
        yield f"getlog {name}"
        if record.status is Status.KILLFAILED:
            yield f"kill {name}"
        elif not view.has_expired:
            yield f"resubmit {name}{show}"
        return
    if record.status is Status.SUBMITREFUSED:
        return
    if view.failed:
        yield f"getlog {name} --jobids {view.failed[0].id}"
    if record.recovered_as:
        yield f"status {record.recovered_as}"
    elif view.can_run_again and not view.has_expired:
        yield f"resubmit {name}{_higher_limits(view)}{show}"
    elif view.can_run_again and record.ended:
        yield f"recover {name}{show}"
    if view.outcome.ended and view.outcome is not record and view.outcome.status is not Status.COMPLETED:
        yield f"status {view.outcome.name}"
    elif not view.outcome.ended:
        yield f"up{show}" if situation.stack_is_stopped else f"status {name} --wait"
    elif any(job.state is JobState.FINISHED for job in view.jobs.values()):
        # getoutput fetches a task with its recoveries. Fetching a recovery elsewhere would double its data.
        first = name if situation.out else view.first_task  # after `run`, Redis may have stopped
        out = situation.out or Path("results", request_name(first))
        unmerged = " --unmerged" * bool(view.merges and not view.merges[0].rounds)
        if unmerged:  # The merged files will be refused a folder that has these.
            out = Path(f"{out if out.name else 'results'}_unmerged")
        yield f"getoutput {first} --out {shlex.quote(str(out))}{unmerged}"


def _higher_limits(view: TaskView) -> str:
    """Return options that give more memory, disk or time to jobs that ran out of it, within the limits."""
    settings, jobs = load_settings(), view.can_run_again
    options = ""
    if short := _removed_with(exit_codes.MEMORY, jobs):
        most = max(job.last_asked.memory_mb for job in jobs)
        cap = min(memory_cap(job.last_asked.cores, settings.limits, resubmit=True) for job in jobs)
        used = max(
            max(a.memory_mb or 0, job.last_asked.memory_mb) for job in short if (a := job.last_attempt)
        )
        wanted = math.ceil(min(used, cap) * settings.jobs.memory_factor / 100) * 100
        options += f" --maxmemory {min(max(wanted, most), cap)}" * (cap > most)
    if disks := [mb for job in jobs if (mb := more_disk(job, settings))]:
        options += f" --maxdisk {max(*disks, *(job.last_asked.disk_mb or 0 for job in jobs))}"
    if slow := [
        job for job in _removed_with(exit_codes.WALL_TIME, jobs) if not job.hung(settings.jobs.hung_below)
    ]:
        most, cap = max(job.last_asked.runtime_min for job in jobs), settings.limits.max_runtime_min
        wanted = math.ceil(max(job.last_asked.runtime_min for job in slow) * settings.jobs.runtime_factor)
        options += f" --maxjobruntime {min(max(wanted, most), cap)}" * (cap > most)
    return options


def _removed_with(code: int, jobs: list[JobHistory]) -> list[JobHistory]:
    return [job for job in jobs if job.last_attempt and job.last_attempt.exit_code == code]


def _last(job: JobHistory) -> Attempt:
    return job.last_attempt or _NO_ATTEMPT


def _cpu_share(attempt: Attempt) -> float:
    return ((attempt.cpu_user_s or 0) + (attempt.cpu_system_s or 0)) / (attempt.wall_s or 1)


ORDERS: dict[str, Callable[[JobHistory], Any]] = {
    "state": lambda job: job.state,
    "site": lambda job: job.node.site or "",
    "runtime": lambda job: _last(job).wall_s or 0,
    "memory": lambda job: _last(job).memory_mb or 0,
    "cpu": lambda job: _cpu_share(_last(job)),
    "retries": lambda job: len(job.attempts),
    "waste": lambda job: sum(attempt.wall_s or 0 for attempt in job.attempts if attempt.exit_code),
    "exitcode": lambda job: _last(job).exit_code,
}


def _asked(asked: Resources) -> str:
    minutes = f"{asked.runtime_min} min" if time_limit(asked.runtime_min) else "no time limit"
    text = f"{asked.memory_mb} MB, {minutes}, {asked.cores} core(s), priority {asked.priority}"
    text += f", {asked.disk_mb} MB of disk" if asked.disk_mb else ""
    text += f", {asked.per_slot} to a slot" * (asked.per_slot > 1)
    lists = {"at": asked.whitelist, "not at": (*(asked.blacklist or ()), *asked.avoid)}
    return text + "".join(f", {word} {' '.join(sites)}" for word, sites in lists.items() if sites)


def attempts_table(jobs: Iterable[JobHistory]) -> str:
    rows = [["  Job", "Round", "Asked for", "Site", "Used", "Outcome"]]
    for job in jobs:
        for round_, node in job.parts:
            start = [f"  {job.id}", str(round_.number), _asked(node.asked)]
            for attempt in node.attempts:
                used = f"{attempt.memory_mb or 0:.0f} MB, {attempt.wall_s or 0:.0f} s"
                outcome = f"exit code {attempt.exit_code}" if attempt.exit_code else "finished"
                message = attempt.message.strip().partition("\n")[0]
                rows.append(
                    [*start, attempt.site or "-", used, f"{outcome}: {message}" if message else outcome]
                )
            if state := state_after_attempts(node):
                rows.append([*start, node.site or "-", "-", state])
    return table(rows)


def sites_table(jobs: Iterable[JobHistory]) -> str:
    at: dict[str, list[Attempt]] = defaultdict(list)
    for job in jobs:
        for attempt in job.attempts:
            at[attempt.site or "unknown"].append(attempt)
    rows = [["  Site", "Finished", "Failed", "Wall time"]]
    for site, attempts in sorted(at.items()):
        failed = sum(attempt.exit_code != 0 for attempt in attempts)
        wall = duration(sum(attempt.wall_s or 0 for attempt in attempts))
        rows.append([f"  {site}", str(len(attempts) - failed), str(failed), wall])
    return table(rows)


def usage_lines(usage: Usage) -> Iterator[str]:
    yield f"\nUsed by {usage.jobs} finished job(s):"
    yield f"  Memory  {usage.median_memory_mb:.0f} MB as a rule, {usage.max_memory_mb:.0f} MB at most"
    yield f"  Time    {duration(usage.median_wall_s)} as a rule, {duration(usage.max_wall_s)} at most"
    yield f"  CPU     {usage.busy_cores:.0%} of one core"
    if usage.advised:
        advice = (f"{value} {_UNITS[key]} ({key})" for key, value in usage.advised.items())
        yield f"  For such jobs, ask for {', '.join(advice)}."


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


@dataclass(frozen=True)
class Detail:
    long: bool = False
    ids: tuple[str, ...] = ()
    order: str | None = None
    sites: bool = False
    all_errors: bool = False


BRIEF, RUNNING = Detail(), AdviceContext()


def summary_rows(records: Iterable[Record]) -> list[list[str]]:
    rows = (
        [
            r.name,
            status_in_words(r),
            clock(r.created),
            ", ".join(
                f"{r.counts[state]} {state}" for state in JobState if state in r.counts and r.shows_jobs
            ),
        ]
        for r in records
    )
    return [["Task", "Status", "Submitted", "Jobs"], *rows]


def task_lines(
    view: TaskView, detail: Detail = BRIEF, situation: AdviceContext = RUNNING, *, with_verdict: bool = True
) -> Iterator[str]:
    record = view.record
    for label, text in _head(view):
        if text:
            yield f"{label + ':':<10}" + text.replace("\n", "\n" + " " * 10)
    if record.shows_jobs:
        yield from _counts(view)
        yield from _causes(view.failed, everything=detail.all_errors)
        yield from _attempts(view, detail)
        if detail.sites:
            yield f"\nSites:\n{sites_table(view.jobs.values())}"
        if view.usage:
            yield from usage_lines(view.usage)
        if view.totals:
            yield from _of_a_sample(view)
        verdict = view.verdict if with_verdict and not view.totals else ""
        if verdict and (record.recovered_as or verdict not in (record.failure or "")):
            yield f"\n{verdict}"
    if detail.long:
        yield "\nTimeline:"
        yield from (f"  {clock(event.time)}  {event.text}" for event in record.events)
    if advice := list(next_commands(view, situation)):
        yield "\nNext:"
        yield from (f"  taskworker {command}" for command in advice)


def _of_a_sample(view: TaskView) -> Iterator[str]:
    """The verdict would take every job's report."""
    record, totals = view.record, view.totals or {}
    if max(totals.get(JobState.FINISHED, 0), totals.get(JobState.FAILED, 0)) > SAMPLED:
        yield (
            f"\nThe task is large, so failures and usage are those of at most {SAMPLED:,} failed and "
            f"{SAMPLED:,} finished jobs, drawn at random. --verboseErrors reads all."
        )
    if record.ended:
        yield f"\n`taskworker outputs {record.name}` lists the outputs, and says whether the data is whole."


def _head(view: TaskView) -> Iterator[tuple[str, str]]:
    record = view.record
    yield from (("Task", record.name), ("Status", status_in_words(record)))
    for r in record.rounds:
        place = f", cluster {r.cluster} at {r.schedd}" if r.cluster else ""
        yield (
            f"Round {r.number}",
            f"{r.size} job(s), {r.state}{place}" + (f": {r.reason}" if r.number else ""),
        )
    waits = [sentence for _, sentence in waiting_for(record)]
    yield "Now", "" if record.note in waits or any(r.paused for r in record.live_rounds) else record.note
    yield from (("Waiting", sentence) for sentence in waits)
    if killed := view.being_killed:
        yield "Waiting", f"The kill of job(s) {listed(killed)} is pending."
    if record.counts.get(JobState.HELD) and load_settings().uses_existing_pool:
        yield "Held", "`condor_q -hold` says why jobs are held, and `condor_release` lets them go on."
    yield from (("Idle", record.idle_reason), ("Failure", record.shown_failure))
    yield "Recovery", f"{record.recovered_as} was given what was missing." if record.recovered_as else ""
    yield "Recovers", f"{record.recovers}, which covers the data of both." if record.recovers else ""
    yield "Input", f"The outputs of {record.input_task}." if record.input_task else ""
    for merge in view.merges:
        yield "Merge", f"{merge.name} is {status_in_words(merge)}. {merge.failure or ''}".strip()
    if view.outputs_expire:
        what = "Then the task is deleted, with its logs and any outputs that are not at a storage site."
        yield "Expires", f"{clock(view.outputs_expire)}. {what}"
    yield "Outputs", record.rule_notice
    # The record's warnings name failing sites only as of the last new round, so find the current ones.
    sites = () if record.ended or view.totals else failing_sites(view.jobs.values())
    for warning in dict.fromkeys((*record.warnings, *map(failing_site_warning, sites))):
        yield "Warning", warning
    for schedd in view.unreachable:
        yield "Warning", f"{schedd} does not answer, so job states may be out of date."


def _attempts(view: TaskView, detail: Detail) -> Iterator[str]:
    jobs = [view.jobs[job_id] for job_id in detail.ids or view.jobs]
    if jobs and (detail.long or detail.ids or detail.order):
        yield "\nAttempts:"
        yield attempts_table(sorted(jobs, key=ORDERS[detail.order]) if detail.order else jobs)
    elif view.totals:
        return
    elif reruns := [job for job in jobs if job.attempts and len(job.parts) + len(job.node.attempts[1:]) > 1]:
        yield "\nJobs that ran more than once:"
        yield attempts_table(reruns[:MAX_CAUSES])
        if len(reruns) > MAX_CAUSES:
            yield f"  ... and {len(reruns) - MAX_CAUSES} more jobs; --long shows all."


def _counts(view: TaskView) -> Iterator[str]:
    excused = set(view.record.excused)
    counts = Counter(view.totals) or Counter(state_to_show(job, excused) for job in view.jobs.values())
    if counts:
        yield "\nJobs:"
    for state, count in counts.most_common():
        yield f"  {state:<13}{count / counts.total():>6.1%}  ({count}/{counts.total()})"


def _causes(failed: list[JobHistory], *, everything: bool) -> Iterator[str]:
    causes = by_cause(failed, word_for_word=everything)
    if causes:
        yield "\nFailures:"
    for cause in causes[: None if everything else MAX_CAUSES]:
        ids = listed([job.id for job in cause.jobs], len(cause.jobs) if everything else 10)
        yield f"  {len(cause.jobs)} job(s) ({ids}), {cause.jobs[0].cause}"
        yield from (f"      {line}" for line in cause.last_lines[0 if everything else -5 :])
    if not everything and (rarer := causes[MAX_CAUSES:]):
        yield f"  ... and {len(rarer)} rarer cause(s); --verboseErrors shows all."
