#!/usr/bin/env -S python3 -IS
"""DAGMan's POST script: judges an attempt, and appends it to the round's journal. Runs on the schedd.

DAGMan may run it twice for one attempt; the later line in the journal counts. It starts once for every job,
so it imports little.
"""

from __future__ import annotations

import fcntl
import json
import os
import re
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

DONE, RETRY, FAILED, STOP_THE_DAG, NOT_YET = 0, 1, 2, 3, 4
SUBMIT_FAILED, REMOVED = -1001, -1002
NO_REPORT, OTHER_REMOVAL = 50115, 50669
MAX_REPORT_BYTES = 4 << 20
EDIT_TIMEOUT_S = 30

# The mark that our own removal policy puts in its reason. HTCondor's wording around it does not matter.
_REMOVAL = r"(Removed .*?) \[crab code=(\d+) retry=([01]) site=(\S*) memory=(\d+) wall=(\d+)\]"
_MACHINE = r"(?ma)^\tSlotName: (?:\S*@)?([\w.-]+)$"


def read_report(path: str) -> dict[str, Any] | None:
    """The job wrote this, so nothing in it is taken on trust."""
    try:
        with open(path, "rb") as file:
            report = json.loads(file.read(MAX_REPORT_BYTES))
        # Python reads more than JSON allows, and the worker would skip such a line of the journal.
        json.dumps(report, allow_nan=False, ensure_ascii=False).encode()
    except (OSError, ValueError, RecursionError):
        return None
    return report if isinstance(report, dict) and type(report.get("exit_code")) is int else None


def _text(path: str) -> str:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read()
    except FileNotFoundError:
        return ""


def read_removal(job_id: str, retry: int) -> tuple[dict[str, Any], bool]:
    found = re.findall(_REMOVAL, _text(f"jobs/job.{job_id}.{retry}.log"))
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
    report = read_report(f"jobs/report.{job_id}.{retry}.json")
    if report is None or (report["exit_code"] == 0 and status != 0):
        ending = f"signal {-status}" if status < 0 else f"status {status}"
        return {"exit_code": NO_REPORT, "message": f"The job ended with {ending} and no usable report."}, True
    code = report["exit_code"]
    return report, code in retry_codes or code in {known % 256 for known in retry_codes}


def too_many_failed(journal: list[str], limit: int) -> bool:
    verdicts = list({entry["id"]: entry["verdict"] for entry in map(json.loads, journal)}.values())
    failed, done = verdicts.count("failed"), verdicts.count("done")
    return failed + done > limit and failed > done


def publish_exit_code(condor_id: str, code: int) -> None:
    """A failed job stays in the queue for this. It is only for monitoring, so a failure is passed over."""
    import subprocess
    from contextlib import suppress

    command = ["condor_qedit", condor_id, "JobExitCode", str(code), "Chirp_CRAB3_Job_ExitCode", str(code)]
    with suppress(OSError, subprocess.TimeoutExpired):
        subprocess.run(command, capture_output=True, timeout=EDIT_TIMEOUT_S, check=False)


def _retry_file(job_id: str, retry: int) -> str:
    return f"jobs/retry.{job_id}.{retry}.submit"


def prepare_retry(job_id: str, retry: int) -> None:
    """Write the file that Job.submit includes for this retry. Its age is also that of the pause."""
    logs = (_text(f"jobs/job.{job_id}.{earlier}.log") for earlier in range(retry))
    machines = {name for log in logs for name in re.findall(_MACHINE, log)[-1:]}
    with open(_retry_file(job_id, retry), "w", encoding="utf-8") as file:
        file.write(f'MY.CRAB_FailedMachines = "{",".join(sorted(machines))}"\n')


def post(
    job_id: str, retry: int, max_retries: int, status: int, condor_id: str, policy: dict[str, Any]
) -> int:
    if os.path.exists(_retry_file(job_id, retry + 1)):
        return RETRY if _is_older(_retry_file(job_id, retry + 1), policy["retry_delay_s"]) else NOT_YET
    attempt, may_pass = judge(job_id, retry, status, policy["retry_exit_codes"])
    attempt = {"ended": time.time(), **attempt, "retry": retry, "condor_id": condor_id, "result": None}
    if attempt["exit_code"] == 0:
        verdict = "done"
    else:
        verdict = "retry" if may_pass and retry < max_retries else "failed"
        if status != SUBMIT_FAILED and "CONDOR_ID" in os.environ:
            publish_exit_code(condor_id, attempt["exit_code"])
    with open("journal.jsonl", "a+", encoding="utf-8") as journal:
        fcntl.flock(journal, fcntl.LOCK_EX)
        result = f"jobs/result.{job_id}.{retry}.zip"
        size = os.path.getsize(result) if os.path.isfile(result) else 0
        entry = {"id": job_id, "verdict": verdict, "result_bytes": size, "attempt": attempt}
        journal.write(json.dumps(entry) + "\n")
        if verdict == "failed" and policy["failed_node_limit"] is not None:
            journal.seek(0)
            if too_many_failed(journal.readlines(), policy["failed_node_limit"]):
                return STOP_THE_DAG
    if verdict == "retry":
        prepare_retry(job_id, retry + 1)
        return NOT_YET if policy["retry_delay_s"] else RETRY
    return DONE if verdict == "done" else FAILED


def _is_older(path: str, seconds: float) -> bool:
    return not seconds or time.time() >= os.path.getmtime(path) + seconds


def main(arguments: list[str]) -> int:
    if arguments[0] == "pre":
        # Holds a job back for so many seconds after the DAG's files arrived.
        return DONE if _is_older("bundle.tar.gz", int(arguments[1])) else NOT_YET
    policy = json.loads(_text("policy.json"))["body"]
    retry, max_retries, status = map(int, arguments[2:5])
    return post(arguments[1].removeprefix("Job"), retry, max_retries, status, arguments[5], policy)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
