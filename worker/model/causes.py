"""Groups failed jobs by their error. Errors that differ only in numbers, paths or job ids are one cause."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from worker.model.history import JobHistory
from worker.model.jobs import Attempt

_TELLS_OF_AN_ERROR = re.compile(
    r"error|exception|fatal|fail|abort|cannot|could not|unable|invalid|denied|not found|no such|segmentation"
    r"|what\(\)"
)
_ERROR_LINES = 3
_VARIABLE = re.compile(
    r"""(?<![^\s'"])[^\s'"]*?(/|\.(root|txt|json|csv|dat|lhe|gz|h5|parquet)\b)[^\s'"]*"""
    r"|\b(0x)?[0-9a-f]{4,}\b|\d+(e[-+]?\d+)?",
    re.IGNORECASE,
)
_SEVERAL = re.compile(r"-?#([-.,:]?#)*")


@dataclass(frozen=True)
class Cause:
    jobs: list[JobHistory]

    @property
    def key(self) -> str:
        return cause_key(self.jobs[0])

    @property
    def text(self) -> str:
        return with_error(self.jobs[0].cause, message_of(self.jobs[0]))

    @property
    def last_lines(self) -> list[str]:
        """What the first job's message quotes, such as the end of its log."""
        return message_of(self.jobs[0]).strip().splitlines()[1:]

    @property
    def sites(self) -> list[tuple[str, int]]:
        attempts = (job.last_attempt for job in self.jobs)
        return Counter(attempt.site for attempt in attempts if attempt and attempt.site).most_common()


def message_of(job: JobHistory) -> str:
    return attempt.message if (attempt := _failed_attempt(job)) else ""


def _failed_attempt(job: JobHistory) -> Attempt | None:
    """Return the attempt that made the job fail. None if the job's note says why it failed."""
    return job.node.attempts[-1] if job.node.attempts and not job.node.note else None


def with_error(first_line: str, message: str) -> str:
    """Add the line of a message that most likely names the error, since the first seldom does."""
    errors, last = _telling_lines(message)
    return " ".join([first_line, *(errors or last)[-1:]])


def cause_key(job: JobHistory) -> str:
    """Return a short name for why a job has failed, which is the same in every task."""
    attempt = _failed_attempt(job)
    return _key(attempt.exit_code, attempt.message) if attempt else _key(None, job.node.note)


def by_cause(jobs: Iterable[JobHistory], *, word_for_word: bool = False) -> list[Cause]:
    """The commonest cause comes first. With `word_for_word`, any difference in the errors counts."""
    groups = defaultdict(list)
    for job in jobs:
        groups[(job.cause, message_of(job)) if word_for_word else cause_key(job)].append(job)
    return [Cause(group) for group in sorted(groups.values(), key=len, reverse=True)]


@lru_cache(1000)
def _key(code: int | None, message: str) -> str:
    errors, last = _telling_lines(message)
    lines = [message.strip().partition("\n")[0], *errors, *last]
    shapes = dict.fromkeys(" ".join(_SEVERAL.sub("#", _VARIABLE.sub("#", line)).split()) for line in lines)
    return hashlib.sha256(ascii((code, *shapes)).encode()).hexdigest()[:12]


def _telling_lines(message: str) -> tuple[list[str], list[str]]:
    """Of the lines after the first, return the last few that tell of an error, and the very last.

    The others show how far the job had come, which differs from job to job.
    """
    lines = [line.strip() for line in message.strip().splitlines()[1:] if line.strip()]
    errors = [
        " ".join(lines[at : at + 1 + line.endswith(":")])  # as after cmsRun's "Exception Message:"
        for at, line in enumerate(lines)
        if _TELLS_OF_AN_ERROR.search(line.lower())
    ]
    return errors[-_ERROR_LINES:], lines[-1:]
