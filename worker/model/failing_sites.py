"""Finds the sites at which a task's jobs fail, although they succeed elsewhere."""

from collections import Counter
from collections.abc import Iterable

from worker.model import exit_codes
from worker.model.history import JobHistory
from worker.model.jobs import JobState

MIN_FAILED, MIN_SUCCEEDED = 3, 2
GOOD_SHARE = 0.75
"""The share of jobs that must succeed at the other sites. Otherwise the program itself may be at fault."""
MAX_SITES = 10
_NOT_THE_SITES_FAULT = (exit_codes.MEMORY, exit_codes.DISK, exit_codes.IDLE, exit_codes.OTHER_REMOVAL)


def failing_sites(jobs: Iterable[JobHistory]) -> tuple[str, ...]:
    """A job counts once at each site, by its last attempt there, so that retries do not add up."""
    failed: Counter[str] = Counter()
    succeeded: Counter[str] = Counter()
    for job in jobs:
        went_well = {
            attempt.site: attempt.exit_code == 0
            for _, node in job.parts
            for attempt in (node.attempts[:-1] if node.state is JobState.KILLED else node.attempts)
            if attempt.site and attempt.exit_code not in _NOT_THE_SITES_FAULT
        }
        for site, well in went_well.items():
            (succeeded if well else failed)[site] += 1
    suspects = [site for site, n in failed.most_common(MAX_SITES) if n >= MIN_FAILED and n > succeeded[site]]
    good, bad = (sum(n for site, n in tally.items() if site not in suspects) for tally in (succeeded, failed))
    return tuple(sorted(suspects)) if good >= max(MIN_SUCCEEDED, GOOD_SHARE * (good + bad)) else ()


def failing_site_warning(site: str) -> str:
    return (
        f"{site} has failed most of this task's jobs that ran there, while they succeed elsewhere. "
        "Further rounds, also those of a resubmit, avoid it as long as a job has another site."
    )
