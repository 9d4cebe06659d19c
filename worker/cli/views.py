"""A task as `status` shows it: as JSON, and as text."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from worker.cli.common import clock, print_json, say, table
from worker.model import exit_codes
from worker.model.history import JobHistory, job_histories
from worker.model.jobs import JobState, Resources
from worker.model.record import Record
from worker.model.states import Status
from worker.services import Services

MAX_CAUSES = 10


@dataclass(frozen=True)
class TaskView:
    record: Record
    jobs: Mapping[str, JobHistory]
    unreachable: list[str]
    """Schedds of live rounds that do not answer, so that job states may be old."""

    @property
    def failed(self) -> list[JobHistory]:
        excused = set(self.record.excused)
        return [job for job in self.jobs.values() if job.state is JobState.FAILED and job.id not in excused]


def view_of(services: Services, name: str) -> TaskView:
    record, nodes = services.store.snapshot(name)
    stats = services.stats.get_many(sorted({round_.schedd for round_ in record.live_rounds if round_.schedd}))
    return TaskView(record, job_histories(record, nodes), [name for name in stats if stats[name].unreachable])


def show(view: TaskView, *, as_json: bool, long: bool = False) -> None:
    if as_json:
        print_json(task_json(view))
    else:
        say("\n".join(task_lines(view, long=long)))


def summary_json(record: Record) -> dict[str, Any]:
    return {
        "name": record.name,
        "user": record.user,
        "status": record.status,
        "ended": record.ended,
        "kill_pending": record.kill is not None and not record.ended,
        "created": record.created,
        "schedd": record.schedd,
        "warnings": record.warnings,
        "failure": record.failure,
        "note": record.note,
        "counts": record.counts,
    }


def task_json(view: TaskView) -> dict[str, Any]:
    record = view.record
    return summary_json(record) | {
        "counts": Counter(job.state.value for job in view.jobs.values()),
        "idle_reason": record.idle_reason,
        "unreachable_schedds": view.unreachable,
        "schedd_errors": record.schedd_errors,
        "rounds": [
            {
                name: getattr(round_, name)
                for name in ("number", "stage", "state", "size", "reason", "schedd", "cluster")
            }
            for round_ in record.rounds
        ],
        "jobs": [_job_json(job, job.id in record.excused) for job in view.jobs.values()],
        "timeline": [{"time": event.time, "text": event.text} for event in record.events],
    }


def _job_json(job: JobHistory, excused: bool) -> dict[str, Any]:
    last = job.last_attempt
    return {
        "id": job.id,
        "state": job.state,
        "round": job.round.number,
        "site": job.node.site,
        "condor_id": job.node.condor_id,
        "asked": msgspec.structs.asdict(job.node.asked),
        "exit_code": last and last.exit_code,
        "note": job.node.note,
        "handed_on": excused,
        "attempts": [
            {"round": round_.number, "asked": msgspec.structs.asdict(node.asked)}
            | {
                key: value
                for key, value in msgspec.structs.asdict(attempt).items()
                if key not in ("lumis", "result")
            }
            for round_, node in job.parts
            for attempt in node.attempts
        ],
    }


def task_lines(view: TaskView, *, long: bool) -> Iterator[str]:
    record = view.record
    pending = " (kill pending)" if record.kill and not record.ended else ""
    head = [("Task", record.name), ("Status", record.status + pending)]
    head += [
        (
            f"Round {r.number}",
            f"{r.size} job(s), {r.state}"
            + (f", cluster {r.cluster} at {r.schedd}" if r.cluster else "")
            + (f": {r.reason}" if r.number else ""),
        )
        for r in record.rounds
    ]
    head += [("Now", record.note), ("Idle", record.idle_reason), ("Failure", record.failure or "")]
    head += [("Warning", warning) for warning in record.warnings]
    head += [
        ("Warning", f"{schedd} does not answer, so job states may be out of date.")
        for schedd in view.unreachable
    ]
    for label, text in head:
        if text:
            yield f"{label + ':':<10}" + text.replace("\n", "\n" + " " * 10)
    if record.status not in (Status.SUBMITREFUSED, Status.SUBMITFAILED):
        yield from _counts(view)
        yield from _causes(view.failed)
        yield from _reruns(view, long=long)
    if long:
        yield "\nTimeline:"
        yield from (f"  {clock(event.time)}  {event.text}" for event in record.events)
    if advice := _next_commands(view):
        yield "\nNext:"
        yield from (f"  taskworker {command}" for command in advice)


def _reruns(view: TaskView, *, long: bool) -> Iterator[str]:
    shown = [job for job in view.jobs.values() if long or len(job.parts) > 1 or len(job.node.attempts) > 1]
    if shown:
        yield "\nAttempts:" if long else "\nJobs that ran more than once:"
        yield _attempts(shown if long else shown[:MAX_CAUSES])
        if len(shown) > MAX_CAUSES and not long:
            yield f"  ... and {len(shown) - MAX_CAUSES} more jobs; --long shows all."


def _counts(view: TaskView) -> Iterator[str]:
    excused = set(view.record.excused)
    counts = Counter(
        "handed on" if job.id in excused and job.state is JobState.FAILED else job.state.value
        for job in view.jobs.values()
    )
    if counts:
        yield "\nJobs:"
    for state, count in counts.most_common():
        yield f"  {state:<13}{count / len(view.jobs):>6.1%}  ({count}/{len(view.jobs)})"


def _causes(failed: list[JobHistory]) -> Iterator[str]:
    by_cause: dict[int | str, list[JobHistory]] = defaultdict(list)
    for job in failed:
        by_cause[job.node.note or job.node.attempts[-1].exit_code].append(job)
    if by_cause:
        yield "\nFailures:"
    for jobs in sorted(by_cause.values(), key=len, reverse=True)[:MAX_CAUSES]:
        ids = ", ".join(job.id for job in jobs[:10]) + (", ..." if len(jobs) > 10 else "")
        yield f"  {len(jobs)} job(s) ({ids}), {jobs[0].cause}"
        if not jobs[0].node.note:
            yield from (
                f"      {line}" for line in jobs[0].node.attempts[-1].message.strip().splitlines()[1:][-5:]
            )


def _asked(asked: Resources) -> str:
    text = f"{asked.memory_mb} MB, {asked.runtime_min} min, {asked.cores} core(s), priority {asked.priority}"
    lists = {"at": asked.whitelist, "not at": (*(asked.blacklist or ()), *asked.avoid)}
    return text + "".join(f", {word} {' '.join(sites)}" for word, sites in lists.items() if sites)


def _attempts(jobs: list[JobHistory]) -> str:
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
            if node.note or not node.state.final:
                rows.append(
                    [*start, node.site or "-", "-", f"{node.state}: {node.note}" if node.note else node.state]
                )
    return table(rows)


def _next_commands(view: TaskView) -> list[str]:
    record, advice = view.record, []
    if record.status in (Status.SUBMITFAILED, Status.KILLFAILED):
        again = "resubmit" if record.status is Status.SUBMITFAILED else "kill"
        return [f"getlog {record.name}", f"{again} {record.name}"]
    if view.failed and record.status is not Status.SUBMITREFUSED:
        advice.append(f"getlog {record.name} --jobids {view.failed[0].id}")
        codes = {job.last_attempt.exit_code for job in view.failed if job.last_attempt}
        options = " --maxmemory MB" * (exit_codes.MEMORY in codes) + " --maxjobruntime MIN" * (
            exit_codes.WALL_TIME in codes
        )
        if not record.kill:
            advice.append(f"resubmit {record.name}{options}")
    if not record.ended:
        advice.append(f"status {record.name} --wait")
    elif any(job.state is JobState.FINISHED for job in view.jobs.values()):
        advice.append(f"getoutput {record.name} --out DIR")
    return advice
