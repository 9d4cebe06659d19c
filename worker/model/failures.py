"""Tells a task that failed through its jobs from one that failed otherwise.

Records keep only the sentence, so it is written and recognised here alone, and its start cannot change.
"""

import re

from worker.model.record import Record

_JOBS_FAILED = re.compile(r"\d+ of \d+ job\(s\) failed")


def jobs_failure(failed: int, total: int, commonest_cause: str, with_that_cause: int, killed: int = 0) -> str:
    """Return the `failure` of a task that ran to its end. The `killed` jobs are among the `failed`."""
    of_them = f", {killed} of them by being killed" if killed else ""
    return f"{failed} of {total} job(s) failed{of_them}; {with_that_cause} with: {commonest_cause}"


def failed_through_its_jobs(record: Record) -> bool:
    return _JOBS_FAILED.match(record.failure or "") is not None
