"""What the attempts so far mean for later ones, and what the user is told of that."""

from collections.abc import Collection

from worker.api import Context, JobHistory, JobState, Record, replace
from worker.model.failing_sites import failing_site_warning, failing_sites

HUNG = (
    "Some jobs ran out of time having used almost no CPU. They seem to hang, so they were not given more "
    "time. Their logs show where they stood; if they do need longer, resubmit with --maxjobruntime."
)


def tell_of_hung_jobs(context: Context, jobs: Collection[JobHistory]) -> None:
    share = context.settings.jobs.hung_below
    if HUNG not in context.record.warnings and any(
        j.state is JobState.FAILED and j.hung(share) for j in jobs
    ):
        context.task.update(lambda record: record.with_warnings([HUNG]))


def note_failing_sites(context: Context) -> None:
    """This reads every job, so it is done only before a new round and at the end."""
    sites = failing_sites(context.histories().values())

    def avoiding(record: Record) -> Record:
        return replace(record.with_warnings(map(failing_site_warning, sites)), avoided_sites=sites)

    if sites != context.record.avoided_sites:
        context.task.update(avoiding)
