"""Judges the attempts that no POST script has, since their DAG stopped first."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from actions.dag import names
from actions.following.journal import Entry, Verdict, verdict_of
from actions.following.spool import Spool
from actions.runtime.postjob import LIMIT_BROKEN, read_report
from worker.api import Attempt, Expr, Nodes, all_of
from worker.condor.dags import IS_NODE, jobs_of
from worker.model import exit_codes

GUESSED_BYTES = 256 << 10
"""The size of a result that the journal does not list."""
CLOCK_SLACK_S = 3600

_EVENT = re.compile(r"(\d{3}) \(0*(\d+)\.")
_NODE = re.compile(r"\s+DAG Node: Job([\d-]+)$")
_EXITED_WELL = "\t(1) Normal termination (return value 0)"
_SUBMITTED, _STARTED, _TERMINATED, _ABORTED = "000", "001", "005", "009"
_STOPPED = {"exit_code": exit_codes.OTHER_REMOVAL, "message": "The job was stopped together with its DAG."}


@dataclass(frozen=True)
class Run:
    condor_id: str
    succeeded: bool = False
    broke_a_limit: bool = False


def last_runs(events: Iterable[str]) -> dict[str, Run]:
    """From the lines of DAGMan's event log, return each job's run that succeeded, or else its last."""
    job_of: dict[str, str] = {}
    runs: dict[str, Run] = {}
    kind = cluster = ""
    for line in events:
        if event := _EVENT.match(line):
            kind, cluster = event[1], event[2]
            job_id = job_of.get(cluster)
            if kind == _STARTED and job_id and not (job_id in runs and runs[job_id].succeeded):
                runs[job_id] = Run(f"{cluster}.0")
        elif kind == _SUBMITTED and (node := _NODE.match(line)):
            job_of[cluster] = node[1]
        elif kind == _TERMINATED and cluster in job_of and line.startswith(_EXITED_WELL):
            runs[job_of[cluster]] = Run(f"{cluster}.0", succeeded=True)
        elif kind == _ABORTED and re.search(LIMIT_BROKEN, line):
            job_id = job_of.get(cluster)
            if job_id and runs.get(job_id) == Run(f"{cluster}.0"):
                runs[job_id] = Run(f"{cluster}.0", broke_a_limit=True)
    return runs


def from_event_log(spool: Spool, unfinished: Nodes, *, over: bool) -> Iterator[Verdict]:
    """While the DAG can still go on, only a success is certain."""
    runs: dict[str, Run] = {}
    for path in spool.files([names.NODES_LOG] if unfinished else []):
        with path.open(encoding="utf-8", errors="replace") as events:
            runs = last_runs(events)
    stopped: dict[str, tuple[str, int, Run]] = {}
    for job_id, node in unfinished.items():
        run, retry = runs.get(job_id), len(node.attempts)
        if run is None or any(attempt.condor_id == run.condor_id for attempt in node.attempts):
            continue
        if run.succeeded:
            attempt = {"exit_code": 0, "retry": retry, "condor_id": run.condor_id}
            yield verdict_of(Entry(job_id, "done", GUESSED_BYTES, attempt))
        elif over:
            stopped[names.report(job_id, retry)] = (job_id, retry, run)
    for path in spool.files([f"{names.JOBS}/{name}" for name in stopped]):
        yield _by_its_report(*stopped.pop(path.name), path)
    yield from (_by_its_report(*facts, None) for facts in stopped.values())


def _by_its_report(job_id: str, retry: int, run: Run, report: Path | None) -> Verdict:
    """A job that is stopped sends its report and its log all the same, and may just have done its work."""
    own = read_report(str(report)) if report else None
    if own and own["exit_code"] == 0 and run.broke_a_limit:
        own = None  # as the POST script would judge: it may not have sent all its files
    attempt = {**(own or _STOPPED), "retry": retry, "condor_id": run.condor_id}
    word = "done" if attempt["exit_code"] == 0 else "stopped"
    return verdict_of(Entry(job_id, word, GUESSED_BYTES if report else 0, attempt))


def from_history(spool: Spool, unfinished: Nodes) -> Iterator[Verdict]:
    """For a DAG that has been forced out of the queue with its spool folder."""
    assert spool.round.schedd
    succeeded = all_of(jobs_of(spool.record, spool.round), IS_NODE, Expr("JobStatus == 4 && ExitCode =?= 0"))
    since = spool.record.created - CLOCK_SLACK_S
    for ad in spool.services.condor.history(spool.round.schedd, succeeded, ["CRAB_Id", "ClusterId"], since):
        if node := unfinished.get(job_id := str(ad.get("CRAB_Id"))):
            attempt = Attempt(
                retry=len(node.attempts), exit_code=0, condor_id=f"{ad['ClusterId']}.0", awaited={"result": 0}
            )
            yield Verdict(job_id, "done", attempt)
