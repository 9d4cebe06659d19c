"""Judges the jobs by the schedds' queues and histories. Our own records only say what users were told."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import combinations

from tests.chaos.data_audit import Run
from worker.condor.dags import BY_US, PACKED_JOBS

ATTRIBUTES = (
    *("CRAB_ReqName", "CRAB_DAGType", "CRAB_Id", "CRAB_Attempt", "JobStatus", "ExitCode", "HoldReasonCode"),
    *("NumJobStarts", "JobStartDate", "JobCurrentStartDate", "EnteredCurrentStatus", "Iwd"),
    *("HoldReasonSubCode", "LastHoldReasonSubCode", "RemoveReason", PACKED_JOBS),
)


@dataclass
class Findings:
    called_whole_but_is_not: list = field(default_factory=list)
    input_twice: list = field(default_factory=list)
    wrong_missing_list: list = field(default_factory=list)
    foreign_data: list = field(default_factory=list)
    stale_output: list = field(default_factory=list)
    lost: list = field(default_factory=list)
    stuck: list = field(default_factory=list)
    succeeded_without_output: list = field(default_factory=list)
    twice_at_once: list = field(default_factory=list)
    again_after_finishing: list = field(default_factory=list)
    started_after_kill: list = field(default_factory=list)
    rounds_with_two_dags: list = field(default_factory=list)
    fault_not_named: list = field(default_factory=list)
    false_alarm: list = field(default_factory=list)

    @property
    def counts(self):
        return {kind: len(found) for kind, found in vars(self).items()}


def run_of(ad):
    return Run(ad["CRAB_ReqName"], str(ad["CRAB_Id"]), int(ad["CRAB_Attempt"]))


def for_each_job(ad, root):
    """Turn a pack's ad into one for each job that may have run. Its wrapper's reports say which have."""
    if not ad.get(PACKED_JOBS):
        return [ad]
    reports = root / ad["Iwd"].lstrip("/") / f"report.{ad['CRAB_Id']}.0.json"
    *lines, _ = reports.read_text().split("\n") if reports.exists() else [""]
    codes = {words[0]: int(words[1]) for words in map(str.split, lines) if words != ["{}"]}
    all_well = ad.get("ExitCode") == 0
    return [
        {**ad, "CRAB_Id": job, "pack": ad["CRAB_Id"], "ExitCode": 0 if all_well else codes.get(job)}
        for job in ad[PACKED_JOBS].split(",")
        if job in codes or "{}" not in lines
    ]


def audit_jobs(all_sent, ads, undone, findings):
    """`undone` has the runs whose success was forced to be repeated, or whose result a fault has taken."""
    by_task = defaultdict(list)
    for ad in ads:
        by_task[ad["CRAB_ReqName"]].append(ad)
    for sent in all_sent:
        if not sent.outcome or any(_is_live(ad) for name in sent.names for ad in by_task[name]):
            findings.stuck.append(sent.names[0])
        elif sent.outcome == "gone" or (sent.outcome == "incomplete" and sent.order.must_complete):
            findings.lost.append((sent.names[0], sent.last_refusal))
        for name in sent.names:
            _audit_task(sent, name, by_task[name], undone, findings)


def _audit_task(sent, name, ads, undone, findings):
    started = [ad["CRAB_Attempt"] for ad in ads if ad["CRAB_DAGType"] == "BASE" and ad.get("NumJobStarts")]
    if len(started) > len(set(started)):
        findings.rounds_with_two_dags.append(name)
    dags = [ad for ad in ads if ad["CRAB_DAGType"] == "BASE" and ad.get("NumJobStarts")]
    if any(_follows_a_removal(sent.resubmits[name], first, later) for first in dags for later in dags):
        findings.started_after_kill.append(name)
    by_job = defaultdict(list)
    for ad in ads:
        if ad["CRAB_DAGType"] == "Job" and ad.get("JobStartDate"):
            by_job[name, run_of(ad).job].append(ad)
    for job, runs in by_job.items():
        # If its schedd is killed just as a job ends, it has its exit code but is listed as removed.
        successes = [ad for ad in runs if ad.get("ExitCode") == 0]
        lasting = [ad for ad in successes if run_of(ad) not in undone]
        if sent.outcome in ("whole", "incomplete"):
            fetched = {run for run in sent.fetched if run[:2] == job}
            if lasting and not fetched:
                findings.succeeded_without_output.append(job)
            if fetched - {max(map(run_of, runs))}:
                findings.stale_output.append(job)
        if any(_overlap(first, second) for first, second in combinations(runs, 2)):
            findings.twice_at_once.append(job)
        if any(
            run is not done and _last_start(run) >= done["EnteredCurrentStatus"]
            for done in lasting
            for run in runs
        ):
            findings.again_after_finishing.append(job)
        if any(sent.was_killed(name, at=_last_start(run)) for run in runs):
            findings.started_after_kill.append(job)


def _follows_a_removal(resubmits, first, later):
    """An operator's removal of a DAG is a kill. Only a new round's own schedd is sure to be asked first."""
    if (
        first["JobStatus"] != 3
        or BY_US in first.get("RemoveReason", "")
        or first["schedd"] != later["schedd"]
    ):
        return False
    return later["QDate"] > first["EnteredCurrentStatus"] + 1 and all(t < first["QDate"] for t in resubmits)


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
