#!/usr/bin/env python3
"""DAGMan's POST script: judges an attempt, and appends it to the round's journal. Runs on the schedd.

DAGMan may run it twice for one attempt; the later line in the journal counts.
"""

from __future__ import annotations

import fcntl
import json
import re
import sys
import time
from pathlib import Path
from typing import Any

DONE, RETRY, FAILED, STOP_THE_DAG, NOT_YET = 0, 1, 2, 3, 4
SUBMIT_FAILED, REMOVED = -1001, -1002
NO_REPORT, OTHER_REMOVAL = 50115, 50669
MAX_REPORT_BYTES = 4 << 20

# The mark that our own removal policy puts in its reason. HTCondor's wording around it does not matter.
_REMOVAL = re.compile(r"(Removed .*?) \[crab code=(\d+) retry=([01]) site=(\S*) memory=(\d+) wall=(\d+)\]")


def read_report(job_id: str, retry: int) -> dict[str, Any] | None:
    """The job wrote this, so nothing in it is taken on trust."""
    try:
        with open(f"jobs/report.{job_id}.{retry}.json", "rb") as file:
            report = json.loads(file.read(MAX_REPORT_BYTES))
        # Python reads more than JSON allows, and the worker would skip such a line of the journal.
        json.dumps(report, allow_nan=False, ensure_ascii=False).encode()
    except (OSError, ValueError, RecursionError):
        return None
    return report if isinstance(report, dict) and type(report.get("exit_code")) is int else None


def read_removal(job_id: str, retry: int) -> tuple[dict[str, Any], bool]:
    log = Path(f"jobs/job.{job_id}.{retry}.log")
    found = _REMOVAL.findall(log.read_text(errors="replace")) if log.exists() else []
    if not found:
        return {"exit_code": OTHER_REMOVAL, "message": "Removed from the queue by somebody else."}, False
    message, code, may_pass, site, memory, wall = found[-1]
    report = {"exit_code": int(code), "message": message, "site": site or None}
    return {**report, "memory_mb": int(memory) or None, "wall_s": int(wall)}, may_pass == "1"


def judge(job_id: str, retry: int, status: int, retry_codes: list[int]) -> tuple[dict[str, Any], bool]:
    """Return the attempt, and whether its error may pass."""
    if status == REMOVED:
        return read_removal(job_id, retry)
    if status == SUBMIT_FAILED:
        return {"exit_code": OTHER_REMOVAL, "message": "The schedd did not accept the job."}, True
    report = read_report(job_id, retry)
    if report is None or (report["exit_code"] == 0 and status != 0):
        ending = f"signal {-status}" if status < 0 else f"status {status}"
        return {"exit_code": NO_REPORT, "message": f"The job ended with {ending} and no usable report."}, True
    code = report["exit_code"]
    return report, code in retry_codes or code in {known % 256 for known in retry_codes}


def too_many_failed(journal: list[str], limit: int) -> bool:
    verdicts = list({entry["id"]: entry["verdict"] for entry in map(json.loads, journal)}.values())
    failed, done = verdicts.count("failed"), verdicts.count("done")
    return failed + done > limit and failed > done


def post(
    job_id: str, retry: int, max_retries: int, status: int, condor_id: str, policy: dict[str, Any]
) -> int:
    attempt, may_pass = judge(job_id, retry, status, policy["retry_exit_codes"])
    attempt = {"ended": time.time(), **attempt, "retry": retry, "condor_id": condor_id, "result": None}
    if attempt["exit_code"] == 0:
        verdict = "done"
    else:
        verdict = "retry" if may_pass and retry < max_retries else "failed"
    with open("journal.jsonl", "a+", encoding="utf-8") as journal:
        fcntl.flock(journal, fcntl.LOCK_EX)
        result = Path(f"jobs/result.{job_id}.{retry}.zip")
        size = result.stat().st_size if result.is_file() else 0
        entry = {"id": job_id, "verdict": verdict, "result_bytes": size, "attempt": attempt}
        journal.write(json.dumps(entry) + "\n")
        if verdict == "failed" and policy["failed_node_limit"] is not None:
            journal.seek(0)
            if too_many_failed(journal.readlines(), policy["failed_node_limit"]):
                return STOP_THE_DAG
    return {"done": DONE, "retry": RETRY, "failed": FAILED}[verdict]


def pre(job_id: str, policy: dict[str, Any]) -> int:
    """Hold job n back until n times CRAB_JobReleaseTimeout after the DAG's first start."""
    due = (
        Path("bundle.tar.gz").stat().st_mtime + int(job_id.rpartition("-")[2]) * policy["release_interval_s"]
    )
    return DONE if time.time() >= due else NOT_YET


def main(arguments: list[str]) -> int:
    policy = json.loads(Path("policy.json").read_text())["body"]
    job_id = arguments[1].removeprefix("Job")
    if arguments[0] == "pre":
        return pre(job_id, policy)
    retry, max_retries, status = map(int, arguments[2:5])
    return post(job_id, retry, max_retries, status, arguments[5], policy)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
