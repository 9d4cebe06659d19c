"""Reads the reports of attempts from the artifact store."""

import msgspec

from worker.contracts.artifacts import Artifacts
from worker.model.bulk import in_bulk
from worker.model.job_report import JobReport
from worker.model.jobs import Attempt


@in_bulk()
def report_of(artifacts: Artifacts, attempt: Attempt) -> JobReport:
    """Return an attempt's report. If none is stored, it has only the lumis that `Attempt` has."""
    if attempt.report is None:
        return JobReport(lumis=attempt.lumis)
    return msgspec.json.decode(artifacts.get(attempt.report), type=JobReport)
