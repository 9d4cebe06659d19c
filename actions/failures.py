"""Tells the listeners of jobs that have failed for good."""

from collections.abc import Iterable

from worker.api import Context, JobHistory, JobState
from worker.contracts.registry import LISTENERS
from worker.model.events import job_failed


def announce_failures(context: Context, jobs: Iterable[JobHistory]) -> None:
    """Call this before the write that ends the step, so that a crash repeats it. The store drops repeats."""
    if not context.services.hooks(LISTENERS):
        return
    record = context.record
    excused = set(record.excused)
    failed = (job for job in jobs if job.state is JobState.FAILED and job.id not in excused)
    context.services.store.announce([job_failed(record, job) for job in failed])
