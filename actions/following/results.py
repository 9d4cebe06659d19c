"""Copies attempts' reports and results from a spool folder to the artifact store, and checks them.

A success is accepted only here, when its report has been read and its result holds what the report lists.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from actions.dag import names
from actions.following.journal import attempt_of
from actions.following.spool import Spool
from worker.api import MB, Artifacts, Attempt, JobReport, JobState, Nodes, in_bulk, replace
from worker.model.lost_results import failed_node, lost
from worker.store.results import DamagedResult, contents, stored_contents, unlike_report

MAX_REPORT_MB = 16
MAX_UNPACKED_MB = 20_000
STORED = "stored as {}\n"
"""All that a tidied spool folder keeps of a result."""

_STORED = re.compile(STORED.format("([0-9a-f]{64})").encode())
_REPORTED_FIELDS = {*Attempt.__struct_fields__} - {"retry", "condor_id", "result", "report", "awaited"}

Key = tuple[str, int]
"""A job's id, and a retry."""


@dataclass(frozen=True)
class Awaited:
    id: str
    attempt: Attempt

    @property
    def key(self) -> Key:
        return self.id, self.attempt.retry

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
    """Fetch the attempts' reports and results, and return the attempts as checked against them."""
    artifacts = spool.services.artifacts.of(spool.record.name)
    arrivals = [_Arrival(item, replace(item.attempt, awaited={})) for item in batch]
    wanted = {arrival.item.result: arrival for arrival in arrivals}
    wanted |= {arrival.item.report: arrival for arrival in arrivals if arrival.item.wants_report}
    for path in spool.files([f"{names.JOBS}/{name}" for name in wanted]):
        arrival = wanted[path.name]
        (arrival.take_result if path.name == arrival.item.result else arrival.take_report)(path, artifacts)
    return {arrival.item.key: arrival.checked() for arrival in arrivals}


def given_up(batch: list[Awaited], why: str) -> dict[Key, Attempt]:
    attempts = {item.key: replace(item.attempt, awaited={}) for item in batch}
    return {key: attempt if attempt.exit_code else lost(attempt, why) for key, attempt in attempts.items()}


def with_attempts(nodes: Nodes, attempts: Mapping[Key, Attempt]) -> Nodes:
    changed = {}
    for job_id, node in nodes.items():
        new = tuple(attempts.get((job_id, old.retry), old) if old.awaited else old for old in node.attempts)
        site = (new[-1].site or node.site) if new and node.state.final else node.site
        changed[job_id] = replace(node, attempts=new, site=site)
        if node.state is JobState.FINISHED and new and new[-1].exit_code:
            changed[job_id] = failed_node(changed[job_id])
    return changed


@dataclass
class _Arrival:
    """The files fetched for one attempt. While `report` or `outputs` is a string, it says what is wrong."""

    item: Awaited
    attempt: Attempt
    report: JobReport | str = "its report is not at the schedd"
    outputs: dict[str, tuple[int, str]] | str = "its result is not at the schedd"

    def take_result(self, path: Path, artifacts: Artifacts) -> None:
        with path.open("rb") as file:
            known = _STORED.fullmatch(file.read(100))
            ref = known[1].decode() if known else artifacts.put_file(path)
            self.attempt = replace(self.attempt, result=ref)
            if self.attempt.exit_code:
                return
            try:
                self.outputs = (
                    stored_contents(artifacts, ref) if known else contents(file, MAX_UNPACKED_MB * MB)
                )
            except DamagedResult as error:
                self.outputs = f"its result is damaged: {error}"

    @in_bulk()
    def take_report(self, path: Path, artifacts: Artifacts) -> None:
        with path.open("rb") as file:
            content = file.read(MAX_REPORT_MB * MB)
        attempt = self.attempt
        try:
            report = msgspec.json.decode(content, type=JobReport)
            fields = msgspec.json.decode(content, type=dict[str, msgspec.Raw])
            said = {name: msgspec.json.decode(fields[name]) for name in _REPORTED_FIELDS if name in fields}
            exit_code = msgspec.convert({**said, "retry": 0}, Attempt, str_keys=True).exit_code
        except (ValueError, RecursionError) as error:
            self.report = f"its report is malformed: {error}"
            return
        trusted = {"exit_code": attempt.exit_code, "retry": attempt.retry, "condor_id": attempt.condor_id}
        full = attempt_of({"ended": attempt.ended, **said, **trusted})
        self.attempt = replace(full, result=attempt.result, report=artifacts.put(content))
        self.report = f"its report gives the exit code {exit_code}" if exit_code else report

    def checked(self) -> Attempt:
        fault = None if self.attempt.exit_code else self._fault()
        return lost(self.attempt, fault) if fault else self.attempt

    def _fault(self) -> str | None:
        if not self.item.wants_report:
            return f"its report is larger than {MAX_REPORT_MB} MB"
        if isinstance(self.report, str):
            return self.report
        if isinstance(self.outputs, str):
            return None if self.report.all_at_storage else self.outputs
        return unlike_report(self.outputs, self.report)
