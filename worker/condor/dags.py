"""How our DAGs and their nodes are recognised at a schedd."""

from enum import IntEnum

from worker.condor.writer import all_of, equals
from worker.model.ads import Ad, Expr
from worker.model.jobs import job_order
from worker.model.record import Record, Round

TOKEN = "CRAB_SubmitToken"
"""On a DAG and its nodes. Each token is submitted once."""
ROUND_ENDED = "CRAB_RoundEnded"
"""Once true, the DAG cannot start again."""
COLLECTED = "CRAB_RoundCollected"
"""Once true, the poll leaves the DAG out."""

COLLECTED_AS = "CRAB_RoundCollectedAs"
"""Each collected DAG gets the next number of its schedd.

If Redis holds a lower number, as after a restore, it has not seen this DAG end.
"""
BUNDLE = "CRAB_Bundle"
"""On a DAG: the artifact that it unpacks."""
PACKED_JOBS = "CRAB_PackedJobs"
"""On a node that is a pack: the ids of its jobs, separated by commas. Its CRAB_Id is the first of them."""
KILLED = "The task was killed"
"""The RemoveReason of a killed task's DAG begins with this. It is a fixed mark: never reword it."""
BY_US = "(as by condor_rm)"
"""A fixed mark in the reason of each of our removals.

HammerCloud counts a removed job against its site, unless the reason mentions condor_rm.
"""
KILLED_JOBS = "CRAB_KilledJobs"
"""On a DAG: the ids of killed jobs, separated by spaces. DAGMan fails these jobs when it next starts."""
KILLED_JOBS_SENT = "CRAB_KilledJobsSent"
"""On a DAG: the value that KILLED_JOBS had when DAGMan was last restarted."""
_MAX_KILLED_JOBS = 10_000
RESTART_ASKED = "CRAB_RestartAskedAfter"
"""On a DAG: its NumJobStarts when the poll last prompted the schedd to start it again."""

HELD_BY_USER, HELD_BY_POLICY, SPOOLING = 1, 3, 16


class JobStatus(IntEnum):
    IDLE = 1
    RUNNING = 2
    REMOVED = 3
    COMPLETED = 4
    HELD = 5
    TRANSFERRING = 6
    SUSPENDED = 7


IS_DAG = equals("CRAB_DAGType", "BASE")
IS_NODE = equals("CRAB_DAGType", "Job")
IS_DAG_OR_NODE = Expr('member(CRAB_DAGType, {"BASE", "PROCESSING", "TAIL", "Job"}) =?= true')
"""Of any TaskWorker. CRAB's own also runs a task_process job under the task's name. That job writes the
status and moves the outputs, also after a kill, and ends by itself."""
IS_LIVE = Expr("JobStatus != 3 && JobStatus != 4")
NEVER_SPOOLED = Expr(f"JobStatus == 5 && HoldReasonCode =?= {SPOOLING} && (NumJobStarts ?: 0) == 0")
"""The hold code alone is not enough: a running DAG can show it again after its schedd restarts."""
FINISHED_WITH = "JobFinishedHookDone"
"""The schedd sets it once a job that was removed or has completed has no process left."""
HAS_A_PROCESS = Expr(f"CurrentHosts > 0 && {FINISHED_WITH} =?= undefined")
"""CurrentHosts stays 1 for good if the schedd dies between a job's removal and its exit."""


def has_a_process(ad: Ad) -> bool:
    return bool(ad.get("CurrentHosts")) and not ad.get(FINISHED_WITH)


def jobs_of(record: Record, round_: Round) -> Expr:
    """Select a round's DAG and nodes."""
    if round_.token:
        return equals(TOKEN, round_.token)
    return all_of(equals("CRAB_ReqName", record.name), Expr(f"{TOKEN} =?= undefined"), IS_DAG_OR_NODE)


def dag_of(record: Record, round_: Round) -> Expr:
    # With the cluster id in front, the schedd need not scan its queue.
    return all_of(Expr(f"ClusterId == {round_.cluster}"), jobs_of(record, round_))


def killed_jobs_text(ids: set[str]) -> str:
    """Return the value of KILLED_JOBS. Ids that do not fit into the ad are sent when these have ended."""
    return " ".join(sorted(ids, key=job_order)[:_MAX_KILLED_JOBS])


def jobs_in(node: Ad) -> list[str]:
    return str(node.get(PACKED_JOBS) or node.get("CRAB_Id")).split(",")


def has_started(ad: Ad) -> bool:
    return bool(ad.get("NumJobStarts"))


def awaits_spool(ad: Ad) -> bool:
    return ad["JobStatus"] == JobStatus.HELD and ad.get("HoldReasonCode") == SPOOLING and not has_started(ad)


def is_paused(ad: Ad) -> bool:
    """Whether a DAG is on hold and has not ended, so that a release would continue it."""
    ended = ad.get(ROUND_ENDED) or ad.get("HoldReasonCode") in (HELD_BY_POLICY, SPOOLING)
    return ad["JobStatus"] == JobStatus.HELD and not ended


def was_sent(ad: Ad) -> bool:
    """Whether a DAG's files were spooled, so that it may run or may have run."""
    return has_started(ad) or not (awaits_spool(ad) or ad["JobStatus"] == JobStatus.REMOVED)
