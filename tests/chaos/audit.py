"""Judges a run by the schedds' queues and histories. Our own records only say what users were told."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import combinations

ATTRIBUTES = (
    *("CRAB_ReqName", "CRAB_DAGType", "CRAB_Id", "CRAB_Attempt", "JobStatus", "ExitCode", "HoldReasonCode"),
    *("NumJobStarts", "JobStartDate", "JobCurrentStartDate", "EnteredCurrentStatus"),
)


@dataclass
class Sent:
    """A task whose submission returned a name."""

    name: str
    jobs: int
    kill_at: float | None = None
    killed: bool = False
    kill_confirmed: float | None = None
    status: str | None = None
    """Set once it has ended for good."""
    outputs: set = field(default_factory=set)
    """The jobs whose output its user could fetch in the end."""


@dataclass
class Findings:
    lost: list = field(default_factory=list)
    stuck: list = field(default_factory=list)
    succeeded_without_output: list = field(default_factory=list)
    twice_at_once: list = field(default_factory=list)
    again_after_finishing: list = field(default_factory=list)
    started_after_kill: list = field(default_factory=list)
    rounds_with_two_dags: list = field(default_factory=list)

    @property
    def counts(self):
        return {kind: len(found) for kind, found in vars(self).items()}


def audit(tasks, ads):
    findings = Findings()
    by_task = defaultdict(list)
    for ad in ads:
        by_task[ad["CRAB_ReqName"]].append(ad)
    for task in tasks:
        _audit_task(task, by_task[task.name], findings)
    return findings


def _audit_task(task, ads, findings):
    if task.status is None or any(_is_live(ad) for ad in ads):
        findings.stuck.append(task.name)
    started = [ad["CRAB_Attempt"] for ad in ads if ad["CRAB_DAGType"] == "BASE" and ad.get("NumJobStarts")]
    if len(started) > len(set(started)):
        findings.rounds_with_two_dags.append(task.name)
    for job_id in map(str, range(1, task.jobs + 1)):
        job = (task.name, job_id)
        runs = [ad for ad in ads if ad.get("CRAB_Id") == job_id and ad.get("JobStartDate")]
        # If its schedd is killed just as a job ends, it has its exit code but is listed as removed.
        successes = [ad for ad in runs if ad.get("ExitCode") == 0]
        if task.status and task.status != "KILLED" and (task.status != "COMPLETED" or not successes):
            findings.lost.append(job)
        if task.status and successes and job_id not in task.outputs:
            findings.succeeded_without_output.append(job)
        if any(_overlap(first, second) for first, second in combinations(runs, 2)):
            findings.twice_at_once.append(job)
        if any(
            run is not done and _last_start(run) >= done["EnteredCurrentStatus"]
            for done in successes
            for run in runs
        ):
            findings.again_after_finishing.append(job)
        if task.kill_confirmed and any(_last_start(run) > task.kill_confirmed for run in runs):
            findings.started_after_kill.append(job)


def _is_live(ad):
    is_stray = ad["JobStatus"] == 5 and ad.get("HoldReasonCode") == 16
    return ad["JobStatus"] not in (3, 4, 5) or is_stray


def _last_start(run):
    return run.get("JobCurrentStartDate") or run["JobStartDate"]


def _overlap(first, second):
    def end(run):
        return float("inf") if _is_live(run) else run["EnteredCurrentStatus"]

    same_second = first["JobStartDate"] == second["JobStartDate"]
    return same_second or (first["JobStartDate"] < end(second) and second["JobStartDate"] < end(first))
