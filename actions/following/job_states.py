"""Works out each job's state from the queue, the verdicts on its attempts, and the way its DAG ended."""

import dataclasses
import hashlib
from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

from actions.following.attempts import Verdict
from actions.following.removals import was_killed
from actions.runtime.judge import KILLED_BY_USER
from worker import clock
from worker.api import Ad, Expr, JobState, Node, Nodes, Record, Round, Status, any_of, replace
from worker.condor.dags import (
    HELD_BY_POLICY,
    IS_LIVE,
    PACKED_JOBS,
    RESTART_ASKED,
    ROUND_ENDED,
    SPOOLING,
    JobStatus,
    has_a_process,
    has_started,
    is_paused,
    jobs_in,
)
from worker.model.history import id_set
from worker.model.job_ids import IdSet, is_job_id
from worker.model.jobs import StoppedBy, as_ranges

NOT_YET_GONE = any_of(IS_LIVE, Expr("JobExitCode =?= undefined && LeaveJobInQueue =!= true"))
"""Leaves out the failed jobs that stay in the queue only to get their exit code."""
QUEUED = (JobState.IDLE, JobState.RUNNING, JobState.HELD, JobState.TRANSFERRING)
UNFINISHED = (*QUEUED, JobState.UNSUBMITTED, JobState.COOLOFF)
PAUSED = "Its DAG is held, and goes on when it is released."
COOLS_DOWN_UNTIL = "JobCoolDownExpiration"
RESTART_S = 3
"""A busy schedd restarts a DAG within this time by itself."""

_STATE_IN_QUEUE = {
    JobStatus.IDLE: JobState.IDLE,
    JobStatus.RUNNING: JobState.RUNNING,
    JobStatus.SUSPENDED: JobState.RUNNING,
    JobStatus.HELD: JobState.HELD,
}
_STATE_AFTER_VERDICT = {
    "done": JobState.FINISHED,
    "failed": JobState.FAILED,
    "refused": JobState.FAILED,
    "retry": JobState.COOLOFF,
    "killed": JobState.KILLED,
}
_LEFT_TO_A_NEW_ROUND = {"postponed": StoppedBy.NEIGHBOUR, "lost": StoppedBy.SLOT, "retry": StoppedBy.RETRY}
"""By the verdict on a job of a pack."""


@dataclass(frozen=True)
class QueueSnapshot:
    """The ads of a round's DAG and its queued jobs.

    The record was read first, then the DAG, then the jobs. So a missing DAG has really left the queue, and a
    DAG that had ended can have no job that is not listed.
    """

    dag: Ad | None
    nodes: Collection[Ad]

    @cached_property
    def queued(self) -> dict[str, Ad]:
        """By job id. The jobs of a pack share their ad."""
        return {job_id: ad for ad in self.nodes for job_id in jobs_in(ad)}

    @cached_property
    def by_state(self) -> dict[JobState, IdSet]:
        ranges: dict[JobState, list[str]] = {state: [] for state in QUEUED}
        for ad in self.nodes:
            ranges[_state_in(ad)].append(_as_ranges(str(ad.get(PACKED_JOBS) or ad.get("CRAB_Id"))))
        return {state: IdSet.of_ranges(*texts) for state, texts in ranges.items()}

    @property
    def dag_is_live(self) -> bool:
        """A removed or held DAGMan can still submit a job until its process is gone."""
        if self.dag is None:
            return False
        if self.dag["JobStatus"] == JobStatus.HELD and not self.dag.get(ROUND_ENDED):
            return True
        return self.dag["JobStatus"] <= JobStatus.RUNNING or has_a_process(self.dag)

    @property
    def is_live(self) -> bool:
        return self.dag_is_live or bool(self.nodes)

    @property
    def paused(self) -> str:
        if self.dag is None or not is_paused(self.dag):
            return ""
        return str(self.dag.get("HoldReason") or "no reason given")[:500]

    @property
    def cools_down_until(self) -> int | None:
        """When the schedd will start the DAG at the earliest, if it is idle and that lies ahead."""
        until = self.dag and self.dag["JobStatus"] == JobStatus.IDLE and self.dag.get(COOLS_DOWN_UNTIL)
        return until if isinstance(until, int) and until > clock.now() else None

    @property
    def awaits_restart(self) -> bool:
        """Whether DAGMan has exited or died, and the schedd has neither started it nor been prompted to."""
        dag = self.dag
        if dag is None or dag["JobStatus"] != JobStatus.IDLE or not has_started(dag) or self.cools_down_until:
            return False
        idle_s = clock.now() - (dag.get("EnteredCurrentStatus") or 0)
        return idle_s > RESTART_S and dag.get(RESTART_ASKED) != dag["NumJobStarts"]

    @property
    def is_steady(self) -> bool:
        """Whether the DAG is idle, running or paused, and so may stay as it is for a long time."""
        return self.dag is not None and (self.dag["JobStatus"] <= JobStatus.RUNNING or bool(self.paused))

    @property
    def has_started(self) -> bool:
        return bool(self.nodes) or (self.dag is not None and has_started(self.dag))

    @property
    def ended_by_dagman(self) -> int:
        return sum((self.dag or {}).get(count) or 0 for count in ("DAG_NodesDone", "DAG_NodesFailed"))

    @property
    def digest(self) -> str:
        jobs = sorted((ad["ClusterId"], ad["JobStatus"]) for ad in self.nodes)
        dag = [(self.dag or {}).get(name) for name in ("JobStatus", "NumJobStarts", "CurrentHosts")]
        facts = (dag, self.paused, self.cools_down_until, self.ended_by_dagman, jobs)
        return hashlib.sha1(repr(facts).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Ending:
    """What becomes of the jobs that a round leaves unfinished."""

    state: JobState
    note: str
    stopped_by: StoppedBy | None = None
    in_doubt: bool = False
    of_too_many_failures: bool = False


@lru_cache(4096)
def _as_ranges(ids: str) -> str:
    """Every poll sees the same packs again. What is no job id is left out: another's DAG may have any."""
    return as_ranges(filter(is_job_id, ids.split(",")))


def moved(round_: Round, snapshot: QueueSnapshot) -> set[str]:
    """Return the jobs whose state in the queue differs from that in the record."""
    pairs = ((id_set(round_, state), queued) for state, queued in snapshot.by_state.items())
    return {job_id for stored, queued in pairs for job_id in (stored - queued) | (queued - stored)}


def judged(
    nodes: Nodes, verdicts: Iterable[Verdict], deliveries: tuple[str, ...], killed: Container[str] = ()
) -> Nodes:
    """Return the jobs with the verdicts applied. A verdict that was applied before changes nothing."""
    nodes = dict(nodes)
    for verdict in verdicts:
        node, attempt = nodes.get(verdict.id), verdict.attempt
        if node is None or node.state.final:
            continue
        if verdict.in_doubt:
            node = nodes[verdict.id] = replace(node, may_have_succeeded=True)
        if attempt.pack and verdict.word in _LEFT_TO_A_NEW_ROUND:
            nodes[verdict.id] = _handed_on(node, verdict, is_killed=verdict.id in killed)
            continue
        if (
            attempt.pack and verdict.word == "stopped" and not attempt.awaited
        ):  # it has not run, or left no trace
            continue
        state = _STATE_AFTER_VERDICT.get(verdict.word, node.state)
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
        node = replace(node, stopped_by=StoppedBy.REFUSAL if verdict.word == "refused" else None)
        nodes[verdict.id] = _in_state(node, state, attempt.message if state is JobState.KILLED else "")
    return nodes


def _handed_on(node: Node, verdict: Verdict, *, is_killed: bool) -> Node:
    """A run that was cut short for another job's sake is no attempt. That of a killed job keeps its log."""
    attempt, has_failed = verdict.attempt, verdict.word == "retry"
    if is_killed and not has_failed:
        attempt = replace(attempt, message=f"{KILLED_BY_USER}.")
    if has_failed or (is_killed and attempt.awaited):
        node = replace(node, attempts=(attempt,), site=attempt.site or node.site, condor_id=attempt.condor_id)
    if is_killed:
        return _in_state(node, JobState.KILLED, f"{KILLED_BY_USER}.")
    node = replace(node, stopped_by=_LEFT_TO_A_NEW_ROUND[verdict.word])
    return _in_state(node, JobState.FAILED, "" if has_failed else attempt.message)


def observed(nodes: Nodes, queued: Mapping[str, Ad], ending: Ending | None, *, paused: bool) -> Nodes:
    return {job_id: _observed(node, queued.get(job_id), ending, paused) for job_id, node in nodes.items()}


def _observed(node: Node, ad: Ad | None, ending: Ending | None, paused: bool) -> Node:
    if node.state.final:
        return node
    if ending:
        node = _in_state(node, ending.state, ending.note)
        in_doubt = ending.in_doubt or node.may_have_succeeded
        return replace(node, stopped_by=ending.stopped_by, may_have_succeeded=in_doubt)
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
    return _STATE_IN_QUEUE.get(ad["JobStatus"], JobState.TRANSFERRING)


def _in_state(node: Node, state: JobState, note: str = "", since: float | None = None) -> Node:
    if (state, note) == (node.state, node.note):
        return node
    return replace(node, state=state, note=note, since=since or clock.now())


def ending_of(record: Record, round_: Round, dag: Ad | None, errors: str, *, in_doubt: bool) -> Ending:
    """Return what becomes of the jobs that an ended round has left unfinished.

    `errors` is the DAG job's standard error. `in_doubt` says that a job's success may have gone unseen: the
    event log was not understood, or is gone and the schedd's history is too short.
    """
    ending = _ending(record, round_, dag, errors, in_doubt)
    return dataclasses.replace(ending, in_doubt=in_doubt)


def _ending(record: Record, round_: Round, dag: Ad | None, errors: str, in_doubt: bool) -> Ending:
    unknown = " It is unknown whether this job ran: the schedd's history does not reach back far enough."
    if record.kill or was_killed(record, dag):
        state = JobState.FAILED if record.kill is Status.FAILED else JobState.KILLED
        return Ending(state, "The task was stopped." + unknown * (in_doubt and dag is None))
    if dag is None:
        vanished = f"The DAG has vanished from {round_.schedd}, and its results with it."
        return Ending(JobState.FAILED, vanished + unknown * in_doubt)
    if not round_.token and dag.get("ExitCode") == 0:
        return Ending(JobState.FINISHED, "The adopted DAG ended well; its outputs are wherever it put them.")
    is_held = dag["JobStatus"] == JobStatus.HELD
    if is_held and dag.get("ExitCode") == 2 and dag.get("CRAB_FailedNodeLimit") is not None:
        stopped = "The round was stopped, because most of its jobs so far had failed."
        return Ending(JobState.FAILED, stopped, of_too_many_failures=True)
    # With the hold signal SIGUSR1, DAGMan removes its jobs on a hold, and does not start again on release.
    # The DAGs of dd6e964 and 9e53611 have that signal, and an operator can set it.
    was_paused = dag.get("LastHoldReasonCode") not in (None, HELD_BY_POLICY, SPOOLING)
    if is_held and was_paused and round_.token and not in_doubt and clock.now() < record.expires:
        return Ending(JobState.FAILED, "A hold of its DAG stopped it.", StoppedBy.HOLD)
    why = errors or dag.get("RemoveReason") or dag.get("HoldReason") or "no reason given"
    return Ending(JobState.FAILED, f"The DAG stopped before this job had ended: {why}")
