"""What a check of `taskworker doctor` reports."""

from dataclasses import dataclass
from enum import StrEnum


class Verdict(StrEnum):
    """How a check came out."""

    OK = "ok"
    WARNING = "warning"
    FAILED = "failed"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Finding:
    """A line of `taskworker doctor`."""

    check: str
    verdict: Verdict
    detail: str
    remedy: str | None = None


def ok(check: str, detail: str) -> Finding:
    return Finding(check, Verdict.OK, detail)


def skipped(check: str, why: str) -> Finding:
    return Finding(check, Verdict.SKIPPED, why)


def warning(check: str, problem: object, remedy: str) -> Finding:
    return Finding(check, Verdict.WARNING, str(problem), remedy)


def failed(check: str, problem: object, remedy: str) -> Finding:
    return Finding(check, Verdict.FAILED, str(problem), remedy)
