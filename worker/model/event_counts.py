"""Checks the events that jobs have counted against the catalogue, for jobs that do not name their lumis.

The catalogue has the events of each file, but not of each lumi. So jobs that share a file are also checked
together. If their sum is wrong, nobody knows which of them is at fault, and none is counted.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from worker.model import work as works
from worker.model.dataset import some_of
from worker.model.jobs import JobSpec
from worker.model.work import Input, Work

_REMEDY = (
    "Have the script read exactly its job's input and count every event, also those that a filter drops; "
    "or have it name the `lumis` that it has read. Then resubmit with --send-files"
)


class Count(NamedTuple):
    spec: JobSpec
    credited: Work
    events: int


def miscounted(input_: Input, jobs: Mapping[str, Count]) -> dict[str, str]:
    """Return the jobs whose count cannot be right, each with the reason."""
    reasons = {}
    for job_id, job in jobs.items():
        if job.events < (least := input_.events_in(job.spec, job.credited)):
            reasons[job_id] = (
                f"its progress.json counts {job.events} events, and its input has at least {least}"
            )
    for ids in _sharing_files(jobs):
        if why := _wrong_sum(input_, [jobs[job_id] for job_id in ids]):
            reasons = dict.fromkeys(ids, f"job(s) {some_of(ids)} share files, and {why}") | reasons
    return {job_id: f"{reasons[job_id]}. {_REMEDY}" for job_id in jobs if job_id in reasons}


def _sharing_files(jobs: Mapping[str, Count]) -> Iterator[list[str]]:
    """Yield each group of several jobs that are connected by the files that they read."""
    readers: dict[works.Source, list[str]] = {}
    for job_id, job in jobs.items():
        for source in job.credited:
            readers.setdefault(source, []).append(job_id)
    seen = set()
    for first in jobs:
        group, waiting = [], [first]
        while waiting:
            if (job_id := waiting.pop()) not in seen:
                seen.add(job_id)
                group.append(job_id)
                waiting += [other for source in jobs[job_id].credited for other in readers.pop(source, ())]
        if len(group) > 1:
            yield group


def _wrong_sum(input_: Input, jobs: list[Count]) -> str | None:
    """A script may report the estimate in its job.json. That is rounded, so the sum of those passes too."""
    credited = works.total(job.credited for job in jobs)
    counted, estimated = sum(job.events for job in jobs), sum(job.spec.events or 0 for job in jobs)
    least = input_.events_in(jobs[0].spec, credited)
    in_files = [file.events if (file := input_.files.get(source.file)) else 0 for source in credited]
    if counted == estimated:
        return None
    if counted < least:
        return f"count {counted} events in progress.json, while their input has at least {least}"
    if all(in_files) and counted > sum(in_files):
        return f"count {counted} events in progress.json, while those files have only {sum(in_files)}"
    return None
