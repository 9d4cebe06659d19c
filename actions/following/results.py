"""Copies attempts' reports and results from a spool folder to the artifact store."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from actions.dag import names
from actions.following.journal import attempt_of
from actions.following.spool import Spool
from worker.api import MB, Artifacts, Attempt, JobReport, Nodes, in_bulk, replace

MAX_REPORT_MB = 16
STORED = "stored as {}\n"
"""All that a tidied spool folder keeps of a result."""

_STORED = re.compile(STORED.format("([0-9a-f]{64})").encode())

Key = tuple[str, int]
"""A job's id, and a retry."""


@dataclass(frozen=True)
class Awaited:
    id: str
    attempt: Attempt

    @property
    def size(self) -> int:
        return self.attempt.awaited["result"] + self.attempt.awaited.get("report", 0) * self.wants_report

    @property
    def wants_report(self) -> bool:
        return self.attempt.awaited.get("report", MAX_REPORT_MB * MB + 1) <= MAX_REPORT_MB * MB

    @property
    def report(self) -> str:
        return names.report(self.id, self.attempt.retry)

    @property
    def result(self) -> str:
        return names.result(self.id, self.attempt.retry)


def awaited_in(nodes: Nodes) -> Iterator[Awaited]:
    return (Awaited(i, attempt) for i, node in nodes.items() for attempt in node.attempts if attempt.awaited)


def collected(spool: Spool, batch: list[Awaited]) -> dict[Key, Attempt]:
    """Return the attempts with all that the spool folder has of them."""
    artifacts = spool.services.artifacts.of(spool.record.name)
    attempts = given_up(batch)
    wanted = {item.result: item for item in batch} | {
        item.report: item for item in batch if item.wants_report
    }
    for path in spool.files([f"{names.JOBS}/{name}" for name in wanted]):
        item = wanted[path.name]
        key = (item.id, item.attempt.retry)
        if path.name == item.result:
            attempts[key] = replace(attempts[key], result=_stored(path, artifacts))
        else:
            attempts[key] = _reported(attempts[key], path, artifacts)
    for item in batch:
        if "report" in item.attempt.awaited and not item.wants_report:
            message = f"The job's report is larger than {MAX_REPORT_MB} MB, and was not read."
            attempts[item.id, item.attempt.retry] = replace(
                attempts[item.id, item.attempt.retry], message=message
            )
    return attempts


def given_up(batch: list[Awaited]) -> dict[Key, Attempt]:
    return {(item.id, item.attempt.retry): replace(item.attempt, awaited={}) for item in batch}


def with_attempts(nodes: Nodes, attempts: Mapping[Key, Attempt]) -> Nodes:
    changed = {}
    for job_id, node in nodes.items():
        new = tuple(attempts.get((job_id, old.retry), old) if old.awaited else old for old in node.attempts)
        site = (new[-1].site or node.site) if new and node.state.final else node.site
        changed[job_id] = replace(node, attempts=new, site=site)
    return changed


def _stored(result: Path, artifacts: Artifacts) -> str:
    with result.open("rb") as file:
        known = _STORED.fullmatch(file.read(100))
    return known[1].decode() if known else artifacts.put_file(result)


@in_bulk()
def _reported(attempt: Attempt, path: Path, artifacts: Artifacts) -> Attempt:
    with path.open("rb") as file:
        content = file.read(MAX_REPORT_MB * MB)
    try:
        large = msgspec.json.decode(content, type=JobReport)
        fields = msgspec.json.decode(content, type=dict[str, msgspec.Raw])
        small = {
            name: msgspec.json.decode(fields[name]) for name in Attempt.__struct_fields__ if name in fields
        }
    except (ValueError, RecursionError) as error:
        return replace(attempt, message=f"The job's report is malformed: {error}"[:500])
    vouched = {"exit_code": attempt.exit_code, "retry": attempt.retry, "condor_id": attempt.condor_id}
    full = attempt_of({"ended": attempt.ended, **small, **vouched})
    has_more = large != JobReport(lumis=full.lumis)
    return replace(full, result=attempt.result, report=artifacts.put(content) if has_more else None)
