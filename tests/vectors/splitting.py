"""Passes a splitting case through DataDiscovery, Splitter and the site rules.

The results in splitting.jsonl are those of WMCore 2.4.5.2, called as CRABServer (commit 419cd95) calls it.
Where they change with Python's hash seed, a case gives bounds in place of jobs.
We differ on purpose in aware-rounds-half-to-even, where WMCore takes lumis of half an event for empty ones.
"""

import json
import tempfile
from fractions import Fraction
from functools import cache

from tests.support.datasets import OfflineTask, expanded, offline_services
from worker.errors import Refuse
from worker.model.lumis import parse_mask
from worker.sites.site_lists import SiteRules


def result(case: dict) -> object:
    """Return the case's jobs, sorted as in `expected`, or {"refused": reason}."""
    request = case["request"]
    has_catalog = request["job_type"] != "PrivateMC" and not request.get("user_files")
    with tempfile.TemporaryDirectory() as home:
        services = offline_services(
            home,
            collector="nowhere.invalid",
            sites={"names": request.get("sites") or []},
            limits={"max_jobs": request.get("max_jobs") or 10_000},
        )
        try:
            task = OfflineTask(services, case["files"] if has_catalog else None, **task_fields(request))
        except Refuse as refusal:
            return {"refused": refusal.code}
        choose = cache(SiteRules(services, task.context.request).choose)
        jobs = [_described(job, choose(job.sites).sites) for job in task.jobs]
    return sorted(jobs, key=lambda job: job["sites"])


def task_fields(request: dict) -> dict:
    mask = request.get("lumi_mask")
    return {
        "job_type": request["job_type"],
        "splitting": request["algorithm"],
        "units_per_job": request["units_per_job"],
        "total_units": request.get("total_units") or 0,
        "events_per_lumi": request.get("events_per_lumi"),
        "partial_dataset": True,  # WMCore passes over files without sites or lumis, unasked
        "user_files": tuple(request.get("user_files") or ()),
        "lumi_mask": parse_mask(json.dumps(mask), "lumi_mask") if mask else None,
    }


def _described(job, sites):
    return {
        "files": sorted(job.files),
        "lumis": {str(run): [list(pair) for pair in ranges] for run, ranges in job.lumis.items()},
        **{name: getattr(job, name) for name in ("first_event", "last_event", "first_lumi", "first_run")},
        "sites": list(sites or ()),
    }


def agrees(case: dict, found: object) -> bool:
    """Whether `found` is what the case expects."""
    expected = case["expected"]
    if "invariants" not in expected:
        return found == expected
    if not isinstance(found, list) or broken_rules(case, found):
        return False
    totals = {"jobs": len(found), "lumis": sum(len(expanded(job["lumis"])) for job in found)}
    return all(low <= totals[name] <= high for name, (low, high) in expected["invariants"].items())


def lumi_weight(file: dict) -> Fraction:
    """Return what a lumi of this file counts for in EventAwareLumiBased."""
    mean = Fraction(file["events"], sum(map(len, file["lumis"].values())))
    return mean if abs(round(mean) - mean) > mean / 4 else Fraction(round(mean))


def broken_rules(case: dict, jobs: list[dict]) -> list[str]:
    """Check what holds for any correct split by lumis, one lumi at a time."""
    request = case["request"]
    mask = request["lumi_mask"] and set(expanded(request["lumi_mask"]))
    holders = {}
    for file in case["files"]:
        for run, lumis in file["lumis"].items():
            for lumi in lumis:
                if file["sites"] and (not mask or (int(run), lumi) in mask):
                    holders.setdefault((int(run), lumi), []).append(file)

    def weight(file):
        return lumi_weight(file) if request["algorithm"] == "EventAwareLumiBased" else 1

    taken = [lumi for job in jobs for lumi in expanded(job["lumis"])]
    if not holders.keys() >= set(taken):
        return ["a job has a lumi that is not selected"]
    rules = {
        "no lumi is in two jobs": len(taken) == len(set(taken)),
        "no lumi is left out": request["total_units"] or len(set(taken)) == len(holders),
    }
    for number, job in enumerate(jobs, 1):
        files = [holders[lumi] for lumi in expanded(job["lumis"])]
        weights = [least for held in files if (least := min(map(weight, held)))]
        rules |= {
            f"job {number} has lumis": files,
            f"job {number} has their files": job["files"] == sorted({f["lfn"] for fs in files for f in fs}),
            f"job {number} runs where they are": all(
                any(set(file["sites"]) == set(job["sites"]) for file in held) for held in files
            ),
            f"job {number} is not too large": len(weights) < 2 or sum(weights) <= request["units_per_job"],
        }
    return [rule for rule, holds in rules.items() if not holds]
