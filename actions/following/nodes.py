"""The state of each job, from the queue and the verdicts on its attempts. Pure functions."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from actions.following.journal import Verdict
from worker import clock
from worker.api import Ad, Expr, JobState, Node, Nodes, Round, any_of, replace
from worker.condor.dags import IS_LIVE, JobStatus
from worker.model.jobs import StoppedBy
from worker.model.progress import ids_with

NOT_YET_GONE = any_of(IS_LIVE, Expr("JobExitCode =?= undefined && LeaveJobInQueue =!= true"))
"""Leaves out the failed jobs that stay in the queue only to get their exit code."""
QUEUED = (JobState.IDLE, JobState.RUNNING, JobState.HELD, JobState.TRANSFERRING)
UNFINISHED = (*QUEUED, JobState.UNSUBMITTED, JobState.COOLOFF)
PAUSED = "Its DAG is held, and goes on when it is released."

_IN_QUEUE = {
    JobStatus.IDLE: JobState.IDLE,
    JobStatus.RUNNING: JobState.RUNNING,
    JobStatus.SUSPENDED: JobState.RUNNING,
    JobStatus.HELD: JobState.HELD,
}
_AFTER = {
    "done": JobState.FINISHED,
    "failed": JobState.FAILED,
    "retry": JobState.COOLOFF,
    "killed": JobState.KILLED,
}


@dataclass(frozen=True)
class Ending:
    """What becomes of the jobs that a round leaves unfinished."""

    state: JobState
    note: str
    stopped_by: StoppedBy | None = None


def moved(round_: Round, queued: Mapping[str, Ad]) -> set[str]:
    """Return the jobs whose state in the queue differs from that in the record."""
    ids: set[str] = set()
    for state in QUEUED:
        ids |= ids_with(round_, state) ^ {job_id for job_id, ad in queued.items() if _state_in(ad) is state}
    return ids


def judged(nodes: Nodes, verdicts: Iterable[Verdict], deliveries: tuple[str, ...]) -> Nodes:
    """Return the jobs with the verdicts applied. A verdict that was applied before changes nothing."""
    nodes = dict(nodes)
    for verdict in verdicts:
        node, attempt = nodes.get(verdict.id), verdict.attempt
        if node is None or node.state.final:
            continue
        state = _AFTER.get(verdict.word, node.state)
        if state is JobState.KILLED and not attempt.condor_id:  # it was not in the queue
            nodes[verdict.id] = _in_state(node, state, attempt.message)
            continue
        if all(attempt.retry > earlier.retry for earlier in node.attempts):
            node = replace(node, attempts=(*node.attempts, attempt))
        elif state.final and attempt.retry == node.attempts[-1].retry:
            node = replace(node, attempts=(*node.attempts[:-1], attempt))
        else:
            continue
        node = replace(node, site=attempt.site or node.site, condor_id=attempt.condor_id)
        node = replace(node, deliveries=deliveries * (verdict.word == "done"))
        nodes[verdict.id] = _in_state(node, state, attempt.message if state is JobState.KILLED else "")
    return nodes


def observed(nodes: Nodes, queued: Mapping[str, Ad], ending: Ending | None, *, paused: bool) -> Nodes:
    return {job_id: _observed(node, queued.get(job_id), ending, paused) for job_id, node in nodes.items()}


def _observed(node: Node, ad: Ad | None, ending: Ending | None, paused: bool) -> Node:
    if node.state.final:
        return node
    if ending:
        return replace(_in_state(node, ending.state, ending.note), stopped_by=ending.stopped_by)
    # The queue was read before the journal, so it may show an attempt that already has a verdict.
    if ad and all(attempt.condor_id != f"{ad['ClusterId']}.0" for attempt in node.attempts):
        state = _state_in(ad)
        node = replace(node, condor_id=f"{ad['ClusterId']}.0", site=ad.get("MachineAttrGLIDEIN_CMSSite0"))
        note = str(ad.get("HoldReason") or "")[:1000] if state is JobState.HELD else ""
        return _in_state(node, state, note, ad.get("EnteredCurrentStatus"))
    if node.state in (JobState.UNSUBMITTED, JobState.COOLOFF):
        return node
    return _in_state(node, JobState.HELD, PAUSED) if paused else _in_state(node, JobState.TRANSFERRING)


def _state_in(ad: Ad) -> JobState:
    return _IN_QUEUE.get(ad["JobStatus"], JobState.TRANSFERRING)


def _in_state(node: Node, state: JobState, note: str = "", since: float | None = None) -> Node:
    if (state, note) == (node.state, node.note):
        return node
    return replace(node, state=state, note=note, since=since or clock.now())
