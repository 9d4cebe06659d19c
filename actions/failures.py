"""Tells the listeners about jobs that have failed and will not be run again."""

from collections.abc import Iterable

from worker.contracts.actions import Context
from worker.contracts.registry import LISTENERS
from worker.model.events import job_failed
from worker.model.history import JobHistory
from worker.model.jobs import JobState


def announce_failures(context: Context, jobs: Iterable[JobHistory]) -> None:
    """Tell the listeners about the failed ones among `jobs`. The store drops an event that comes twice.

    Call this before the write that ends the step, so that it is repeated after a crash.
    """
    if not context.services.hooks(LISTENERS):
        return
    record = context.record
    excused = set(record.excused)
    failed = (job for job in jobs if job.state is JobState.FAILED and job.id not in excused)
    context.services.store.announce([job_failed(record, job) for job in failed])
