"""Reads the reports of attempts from the artifact store."""

from collections.abc import Mapping

import msgspec

from worker.contracts.artifacts import Artifacts
from worker.model.base import replace
from worker.model.bulk import in_bulk
from worker.model.history import JobHistory
from worker.model.job_report import JobReport
from worker.model.jobs import Attempt


@in_bulk()
def report_of(artifacts: Artifacts, attempt: Attempt) -> JobReport:
    """Return all that an attempt has reported beyond the fields of `Attempt`."""
    if attempt.report is None:
        return JobReport(lumis=attempt.lumis)
    return msgspec.json.decode(artifacts.get(attempt.report), type=JobReport)


def with_all_lumis(jobs: Mapping[str, JobHistory], artifacts: Artifacts) -> dict[str, JobHistory]:
    """Return the jobs with `lumis` in their last attempt, also where there are too many for the record."""
    whole = dict(jobs)
    for job in jobs.values():
        last = job.node.attempts[-1] if job.node.attempts else None
        if last and last.report and last.lumis is None:
            attempts = (*job.node.attempts[:-1], replace(last, lumis=report_of(artifacts, last).lumis))
            whole[job.id] = JobHistory(
                job.id, [*job.parts[:-1], (job.round, replace(job.node, attempts=attempts))]
            )
    return whole
