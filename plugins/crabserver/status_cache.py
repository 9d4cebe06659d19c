"""status_cache.pkl, from which `crab status` and `crab resubmit` learn about the jobs."""

import pickle
import time
from collections.abc import Mapping
from typing import Any

from worker.api import Attempt, JobHistory, JobState, Record, RoundState, Status


def dag_status(record: Record) -> str:
    """CRAB's word for all of a task's rounds. It has none for a kill, after which its DAG is FAILED too."""
    if record.ended:
        return "COMPLETED" if record.status == Status.COMPLETED else "FAILED"
    started = any(round_.state in (RoundState.STARTED, RoundState.ENDED) for round_ in record.rounds)
    return "RUNNING" if started else "SUBMITTED"


def attempts_of(job: JobHistory) -> list[Attempt]:
    """The client counts attempts across rounds, from 0."""
    return [attempt for _, node in job.parts for attempt in node.attempts]


def status_cache(record: Record, jobs: Mapping[str, JobHistory]) -> bytes:
    content: dict[str, Any]
    if jobs:
        content = {
            "overallDagStatus": dag_status(record),
            "nodes": {job.id: _node(job) for job in jobs.values()},
        }
    else:
        date = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(record.created))
        content = {"bootstrapTime": {"date": date, "fromEpoch": int(record.created)}}
    return pickle.dumps(content, protocol=2)  # Clients may run Python 2.


def _node(job: JobHistory) -> dict[str, Any]:
    node, attempts = job.node, attempts_of(job)
    shown: dict[str, Any] = {"State": node.state.value}
    if node.state in (JobState.FAILED, JobState.COOLOFF) and node.attempts and node.attempts[-1].exit_code:
        shown["Error"] = [node.attempts[-1].exit_code, node.attempts[-1].message or node.note, {}]
    if node.state in (JobState.IDLE, JobState.RUNNING, JobState.HELD, JobState.TRANSFERRING):
        running = node.state != JobState.IDLE and node.since > 0
        if node.condor_id is None or all(node.condor_id != attempt.condor_id for attempt in node.attempts):
            current = Attempt(
                retry=len(node.attempts),
                exit_code=0,
                condor_id=node.condor_id or "",
                site=node.site if running else None,
                started=node.since if running else None,
                wall_s=max(time.time() - node.since, 0) if running else None,
            )
            attempts.append(current)
    shown |= {"Retries": max(len(attempts) - 1, 0), "Restarts": 0}
    if not attempts:
        # The client counts a job that has ended in its run times, and would show a minimum of -1.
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
