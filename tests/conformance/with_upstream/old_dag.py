#!/usr/bin/env python3
"""Stands in for all that CRAB's TaskWorker runs on a schedd. Job 1 fails, and job 2 runs until it is removed.

As the DAG, it submits the jobs, and after a resubmission those in CRAB_ResubmitList. As the task_process, a
job of its own without CRAB_DAGType, it writes status_cache.pkl from the jobs' event logs.
"""

import os
import pickle
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

STATES = {"000": "idle", "001": "running", "005": "failed", "009": "killed"}


def submit(*lines):
    subprocess.run(["condor_submit", "-"], input="\n".join([*lines, "queue"]), text=True, check=True)


def dag():
    ad = dict(re.findall(r"(?m)^(\w+) = (.*)$", Path(os.environ["_CONDOR_JOB_AD"]).read_text()))
    folder = Path("/pool/web", ad["CRAB_UserHN"].strip('"'), ad["CRAB_ReqName"].strip('"'))
    common = f"+CRAB_ReqName = {ad['CRAB_ReqName']}", f"initialdir = {folder}"
    if not folder.exists():
        folder.mkdir(parents=True)
        script = shutil.copy(__file__, folder / "task_process")
        submit(*common, "universe = scheduler", f"executable = {script}", "arguments = task_process")
    for job in re.findall(r"\d+", ad.get("CRAB_ResubmitList", "1 2")):
        program = "/bin/false" if job == "1" else "/bin/sleep"
        runs = f"executable = {program}", "arguments = 7200", "should_transfer_files = YES"
        submit(*common, *runs, '+CRAB_DAGType = "Job"', f'+CRAB_Id = "{job}"', f"log = {job}.log")
    time.sleep(7200)


def node(log):
    events = re.findall(r"(?m)^(000|001|005|009) \(", log.read_text()) or ["000"]
    tries, state = events.count("000"), STATES[events[-1]]
    times = ("WallDurations", "ResidentSetSize", "TotalUserCpuTimeHistory", "TotalSysCpuTimeHistory")
    return {
        "State": state,
        "Retries": tries - 1,
        "Restarts": 0,
        "SiteHistory": ["T3_XX_Local"] * tries,
        **dict.fromkeys(times, [1] * tries),
        **({"Error": [1, "told to fail", {}]} if state == "failed" else {}),
    }


def task_process():
    while True:
        time.sleep(1)
        nodes = {log.stem: node(log) for log in Path().glob("*.log")}
        ended = any(job["State"] == "killed" for job in nodes.values())
        status = {"overallDagStatus": "FAILED" if ended else "RUNNING", "nodes": nodes}
        Path("new").write_bytes(pickle.dumps(status, 2))
        Path("new").replace("status_cache.pkl")
        if ended:
            return


task_process() if sys.argv[1] == "task_process" else dag()
