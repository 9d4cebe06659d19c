"""A task as `status` and `list` print it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from worker.cli.advice import Situation, next_commands
from worker.cli.common import clock, listed
from worker.cli.job_tables import ORDERS, attempts_table, sites_table, usage_lines
from worker.client.view import TaskView
from worker.model.failing_sites import failing_site_warning, failing_sites
from worker.model.history import JobHistory
from worker.model.jobs import JobState
from worker.model.progress import status_in_words
from worker.model.record import Record
from worker.model.states import Status
from worker.model.waiting import waiting_for

MAX_CAUSES = 10


@dataclass(frozen=True)
class Detail:
    long: bool = False
    ids: tuple[str, ...] = ()
    order: str | None = None
    sites: bool = False
    all_errors: bool = False


BRIEF, RUNNING = Detail(), Situation()


def summary_rows(records: Iterable[Record]) -> list[list[str]]:
    rows = (
        [
            r.name,
            status_in_words(r),
            clock(r.created),
            ", ".join(f"{r.counts[state]} {state}" for state in JobState if state in r.counts),
        ]
        for r in records
    )
    return [["Task", "Status", "Submitted", "Jobs"], *rows]


def task_lines(
    view: TaskView, detail: Detail = BRIEF, situation: Situation = RUNNING, *, with_verdict: bool = True
) -> Iterator[str]:
    record = view.record
    for label, text in _head(view):
        if text:
            yield f"{label + ':':<10}" + text.replace("\n", "\n" + " " * 10)
    if record.status not in (Status.SUBMITREFUSED, Status.SUBMITFAILED):
        yield from _counts(view)
        yield from _causes(view.failed, everything=detail.all_errors)
        yield from _attempts(view, detail)
        if detail.sites:
            yield f"\nSites:\n{sites_table(view.jobs.values())}"
        if view.usage:
            yield from usage_lines(view.usage)
        verdict = view.verdict if with_verdict else ""
        if verdict and (record.recovered_as or verdict not in (record.failure or "")):
            yield f"\n{verdict}"
    if detail.long:
        yield "\nTimeline:"
        yield from (f"  {clock(event.time)}  {event.text}" for event in record.events)
    if advice := list(next_commands(view, situation)):
        yield "\nNext:"
        yield from (f"  taskworker {command}" for command in advice)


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
    is_outdated = record.recovered_as and not record.jobs_failed
    yield from (("Idle", record.idle_reason), ("Failure", "" if is_outdated else record.failure or ""))
    yield "Recovery", f"{record.recovered_as} was given what was missing." if record.recovered_as else ""
    yield "Recovers", f"{record.recovers}, which covers the data of both." if record.recovers else ""
    if view.outputs_expire:
        what = "Then the task is deleted, with its logs and any outputs that are not at a storage site."
        yield "Expires", f"{clock(view.outputs_expire)}. {what}"
    # The record's warnings name failing sites only as of the last new round, so find the current ones.
    sites = () if record.ended else failing_sites(view.jobs.values())
    for warning in dict.fromkeys((*record.warnings, *map(failing_site_warning, sites))):
        yield "Warning", warning
    for schedd in view.unreachable:
        yield "Warning", f"{schedd} does not answer, so job states may be out of date."


def _attempts(view: TaskView, detail: Detail) -> Iterator[str]:
    jobs = [view.jobs[job_id] for job_id in detail.ids or view.jobs]
    if jobs and (detail.long or detail.ids or detail.order):
        yield "\nAttempts:"
        yield attempts_table(sorted(jobs, key=ORDERS[detail.order]) if detail.order else jobs)
    elif reruns := [job for job in jobs if job.attempts and len(job.parts) + len(job.node.attempts[1:]) > 1]:
        yield "\nJobs that ran more than once:"
        yield attempts_table(reruns[:MAX_CAUSES])
        if len(reruns) > MAX_CAUSES:
            yield f"  ... and {len(reruns) - MAX_CAUSES} more jobs; --long shows all."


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


def _causes(failed: list[JobHistory], *, everything: bool) -> Iterator[str]:
    by_cause: dict[object, list[JobHistory]] = defaultdict(list)
    for job in failed:
        if job.node.note or not job.node.attempts:
            by_cause[job.node.note].append(job)
        else:
            last = job.node.attempts[-1]
            by_cause[last.exit_code, everything and last.message].append(job)
    if by_cause:
        yield "\nFailures:"
    for jobs in sorted(by_cause.values(), key=len, reverse=True)[: None if everything else MAX_CAUSES]:
        first = jobs[0]
        ids = listed([job.id for job in jobs], len(jobs) if everything else 10)
        yield f"  {len(jobs)} job(s) ({ids}), {first.cause}"
        if first.node.attempts and not first.node.note:
            lines = first.node.attempts[-1].message.strip().splitlines()[1:]
            yield from (f"      {line}" for line in (lines if everything else lines[-5:]))
