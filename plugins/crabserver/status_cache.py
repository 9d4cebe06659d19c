"""status_cache.pkl, from which `crab status` and `crab resubmit` learn about the jobs."""

import pickle
import time
from collections.abc import Container, Mapping
from typing import Any

from worker.api import Attempt, JobHistory, JobState, Node, Record, RoundState, Status, clock, replace

_POST_PROCESSING = 90000
"""The client's code for a job that failed after it had run."""
_REMOVED = 50669
"""Its code for a job that was removed, for no reason that has a code of its own."""
_DAGMAN_CODES = {"SUBMITTED": 1, "RUNNING": 3, "COMPLETED": 5, "FAILED": 6}


def dag_status(record: Record) -> str:
    """Return one DAG status for all of a task's rounds. CRAB has no status for a killed DAG but FAILED."""
    if record.ended:
        return "COMPLETED" if record.status == Status.COMPLETED else "FAILED"
    started = any(round_.state in (RoundState.STARTED, RoundState.ENDED) for round_ in record.rounds)
    return "RUNNING" if started else "SUBMITTED"


def attempts_of(job: JobHistory) -> list[Attempt]:
    """Return a job's attempts in all rounds. The client numbers them in this order, from 0."""
    return [attempt for _, node in job.parts for attempt in node.attempts]


def status_cache(record: Record, jobs: Mapping[str, JobHistory], again: Container[str] = ()) -> bytes:
    """Return the file's content. `again` has the failed jobs that are about to get another round."""
    content: dict[str, Any]
    if jobs:
        nodes = {job.id: _node(job, job.id in again) for job in jobs.values()}
        for node in nodes.values() if record.dag_was_removed else ():
            if node["State"] == JobState.KILLED:  # `crab resubmit` takes only failed jobs
                node |= {"State": JobState.FAILED.value, "Error": [_REMOVED, "Its DAG was removed.", {}]}
        # While this says that the task runs, the Publisher gathers files for larger blocks.
        nodes["DagStatus"] = {"DagStatus": _DAGMAN_CODES[dag_status(record)]}
        content = {"overallDagStatus": dag_status(record), "nodes": nodes}
    else:
        date = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(record.created))
        content = {"bootstrapTime": {"date": date, "fromEpoch": int(record.created)}}
    return pickle.dumps(content, protocol=2)  # Clients may run Python 2.


def _error(node: Node) -> list[Any] | None:
    last = node.attempts[-1] if node.attempts else None
    if last and last.exit_code:
        return [last.exit_code, last.message or node.note, {}]
    return [_POST_PROCESSING if last else _REMOVED, node.note, {}] if node.note else None


def _node(job: JobHistory, runs_again: bool) -> dict[str, Any]:
    node, attempts = job.node, attempts_of(job)
    shown: dict[str, Any] = {"State": (JobState.COOLOFF if runs_again else node.state).value}
    if node.state in (JobState.FAILED, JobState.COOLOFF) and (error := _error(node)):
        shown["Error"] = error
    if node.attempts and not attempts[-1].site and node.condor_id == attempts[-1].condor_id:
        attempts[-1] = replace(attempts[-1], site=node.site)  # It was stopped before it reported its site.
    if node.state in (JobState.IDLE, JobState.RUNNING, JobState.HELD, JobState.TRANSFERRING):
        running = node.state != JobState.IDLE and node.since > 0
        if node.condor_id is None or all(node.condor_id != attempt.condor_id for attempt in node.attempts):
            current = Attempt(
                retry=len(node.attempts),
                exit_code=0,
                condor_id=node.condor_id or "",
                site=node.site if running else None,
                started=node.since if running else None,
                wall_s=max(clock.now() - node.since, 0) if running else None,
            )
            attempts.append(current)
    shown |= {"Retries": max(len(attempts) - 1, 0), "Restarts": 0}
    if not attempts:
        # The client includes every ended job in its run times. Without a value, it would show a minimum of
        # -1.
        return shown | {"WallDurations": [0]} if node.state.final else shown
    return shown | {
        "JobIds": [attempt.condor_id for attempt in attempts],
        "SiteHistory": [attempt.site or "Unknown" for attempt in attempts],
        "StartTimes": [attempt.started or -1 for attempt in attempts],
        "EndTimes": [attempt.ended or -1 for attempt in attempts],
        "WallDurations": [attempt.wall_s or 0 for attempt in attempts],
        "ResidentSetSize": [int((attempt.memory_mb or 0) * 1024) for attempt in attempts],
        "TotalUserCpuTimeHistory": [attempt.cpu_user_s or 0 for attempt in attempts],
        "TotalSysCpuTimeHistory": [attempt.cpu_system_s or 0 for attempt in attempts],
    }
