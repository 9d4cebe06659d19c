"""The state of each job, from the queue and the spool folder. Pure functions."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from actions.following.spool import Spool
from worker.api import Ad, Expr, JobState, Node, Nodes, any_of, replace
from worker.condor.dags import IS_LIVE, JobStatus
from worker.settings.core import JobSettings

NOT_YET_GONE = any_of(IS_LIVE, Expr("JobExitCode =?= undefined && LeaveJobInQueue =!= true"))
"""Leaves out the failed jobs that stay in the queue only to get their exit code."""

_IN_QUEUE = {
    JobStatus.IDLE: JobState.IDLE,
    JobStatus.RUNNING: JobState.RUNNING,
    JobStatus.SUSPENDED: JobState.RUNNING,
    JobStatus.HELD: JobState.HELD,
}


@dataclass(frozen=True)
class Ending:
    """What becomes of the jobs that a round leaves unfinished."""

    state: JobState
    note: str


def observed(nodes: Nodes, queued: Mapping[str, Ad], spool: Spool | None, ending: Ending | None) -> Nodes:
    return {
        job_id: _observed(job_id, node, queued.get(job_id), spool, ending) for job_id, node in nodes.items()
    }


def _observed(job_id: str, node: Node, ad: Ad | None, spool: Spool | None, ending: Ending | None) -> Node:
    if node.state.final:
        return node
    verdict = spool.verdicts.get(job_id) if spool else None
    if spool and len(spool.attempts.get(job_id, ())) > len(node.attempts):
        last = spool.attempts[job_id][-1]
        node = replace(
            node, attempts=spool.attempts[job_id], site=last.site or node.site, condor_id=last.condor_id
        )
    if verdict == "done":
        return _in_state(node, JobState.FINISHED)
    # A failed job may be handed to another round, so this one must have no way of starting it again.
    if spool and verdict == "failed" and ad is None and (ending or job_id in spool.failed_for_good):
        return _in_state(node, JobState.FAILED)
    if ending:
        return _in_state(node, ending.state, ending.note)
    if ad:
        state = _IN_QUEUE.get(ad["JobStatus"], JobState.TRANSFERRING)
        node = replace(node, condor_id=f"{ad['ClusterId']}.0", site=ad.get("MachineAttrGLIDEIN_CMSSite0"))
        note = str(ad.get("HoldReason") or "") if state is JobState.HELD else ""
        return _in_state(node, state, note, ad.get("EnteredCurrentStatus"))
    if verdict == "retry":
        return _in_state(node, JobState.COOLOFF)
    if node.state in (JobState.UNSUBMITTED, JobState.COOLOFF) and not verdict:
        return node
    return _in_state(node, JobState.TRANSFERRING)


def _in_state(node: Node, state: JobState, note: str = "", since: float | None = None) -> Node:
    if (state, note) == (node.state, node.note):
        return node
    return replace(node, state=state, note=note, since=since or time.time())


def unaccounted(nodes: Nodes, queued: Mapping[str, Ad], jobs: JobSettings) -> bool:
    """Whether some job is neither finished with nor in the queue, so that only the spool folder can tell."""
    throttled = 2 * sum(ad["JobStatus"] == JobStatus.IDLE for ad in queued.values()) >= jobs.max_idle
    paused_since = time.time() - jobs.retry_delay_s
    return any(
        not node.state.final
        and job_id not in queued
        and not (throttled and node.state is JobState.UNSUBMITTED)
        and not (node.state is JobState.COOLOFF and node.since > paused_since)
        for job_id, node in nodes.items()
    )
