"""Reads the new lines of the journal, in which the POST script writes its verdict on each attempt."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from actions.dag import names
from actions.following.spool import Spool
from actions.runtime.judge import MAX_MESSAGE
from actions.runtime.postjob import JOURNAL_BYTES
from worker.api import Attempt, Frozen, replace

FILES_PER_POLL = 20
"""The rest is read at the next poll, so that a large round does not delay the others."""
FEW_LUMI_RANGES = 10

_SET_BY_POST_SCRIPT = ("retry", "exit_code", "condor_id")


class Entry(Frozen, frozen=True):
    """A line of the journal."""

    id: str
    verdict: str
    result_bytes: int
    attempt: dict[str, Any]
    report_bytes: int = 0
    errors: tuple[str, ...] = ()
    """What was not understood in the job's own event log."""


@dataclass(frozen=True)
class Verdict:
    id: str
    word: str
    """done, retry, failed or killed; or stopped, for an attempt that ended with its DAG."""
    attempt: Attempt
    errors: tuple[str, ...] = ()


@dataclass(frozen=True)
class Reading:
    verdicts: list[Verdict]
    journal_at: tuple[int, int]
    complete: bool = True


def read_journal(spool: Spool) -> Reading:
    (number, offset), verdicts = spool.round.journal_at, list[Verdict]()
    for _ in range(FILES_PER_POLL):
        content = spool.read(names.journal(number))
        verdicts += verdicts_in(content[offset:])
        if len(content) < JOURNAL_BYTES:
            return Reading(verdicts, (number, content.rfind(b"\n") + 1))
        number, offset = number + 1, 0
    return Reading(verdicts, (number, offset), complete=False)


def verdicts_in(lines: bytes) -> Iterator[Verdict]:
    for line in lines.split(b"\n"):
        with suppress(ValueError, RecursionError, KeyError):  # the last line may be half written
            yield verdict_of(msgspec.json.decode(line, type=Entry))


def verdict_of(entry: Entry) -> Verdict:
    awaited = {"result": entry.result_bytes} if entry.result_bytes else {}
    if entry.verdict == "done":
        awaited = {"result": entry.result_bytes, "report": entry.report_bytes}
    return Verdict(entry.id, entry.verdict, replace(attempt_of(entry.attempt), awaited=awaited), entry.errors)


def attempt_of(report: Mapping[str, Any]) -> Attempt:
    """Turn a job's report, which may hold anything, into an Attempt.

    If the report is malformed, the fields that the POST script sets are still kept.
    """
    try:
        own: dict[str, Any] = {**report, "result": None, "report": None, "awaited": {}}
        attempt = msgspec.convert(own, Attempt, str_keys=True)
    except msgspec.ValidationError as error:
        trusted = {name: report[name] for name in _SET_BY_POST_SCRIPT}
        return Attempt(**trusted, message=f"The job's report is malformed: {error}"[:MAX_MESSAGE])
    few = sum(1 + len(ranges) for ranges in (attempt.lumis or {}).values()) <= FEW_LUMI_RANGES
    return replace(
        attempt,
        message=attempt.message[:MAX_MESSAGE],
        site=attempt.site and attempt.site[:100],
        lumis=attempt.lumis if few else None,
    )
