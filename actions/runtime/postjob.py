#!/usr/bin/env -S python3 -IS
"""DAGMan's POST script: judges an attempt, and appends it to the round's journal. Runs on the schedd.

DAGMan may run it twice for one attempt. It starts once for every job, so a success costs no large import.
"""

from __future__ import annotations

import fcntl
import posix as os  # all that is needed of it, in a fraction of the time
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

DONE, RETRY, FAILED, STOP_THE_DAG, NOT_YET = 0, 1, 2, 3, 4
SUBMIT_FAILED, REMOVED = -1001, -1002
NO_REPORT, WALL_TIME, OTHER_REMOVAL = 50115, 50664, 50669
MAX_REPORT_BYTES = 4 << 20
MAX_MESSAGE = 2000
JOURNAL_BYTES = 16 << 10
"""A file of the journal is full at this size. The worker fetches only the newest."""
EDIT_TIMEOUT_S = 30
KILLED_BY_USER = "The job was killed by its user"
"""The reason with which the worker removes it."""

_NUMBERS = ("exit_code", "started", "ended", "wall_s", "cpu_user_s", "cpu_system_s", "memory_mb", "events")
# The mark that our own removal policy puts in its reason. HTCondor's wording around it does not matter.
LIMIT_BROKEN = r"(Removed .*?) \[crab code=(\d+) retry=([01]) site=(\S*) memory=(\d+) wall=(\d+)\]"
_MACHINE = r"(?ma)^\tSlotName: (?:\S*@)?([\w.-]+)$"
_EXIT = r"(?m)^005 \(0*(\d+)\..*\n\t\(1\) Normal termination \(return value (\d+)\)"


def read_report(path: str) -> dict[str, Any] | None:
    """Return the small part of a report. The job wrote it, so nothing in it is taken on trust."""
    import json

    try:
        with open(path, "rb") as file:
            report = json.loads(file.read(MAX_REPORT_BYTES))
    except (OSError, ValueError, RecursionError):
        return None
    if not isinstance(report, dict):
        return None
    small = {name: report[name] for name in _NUMBERS if type(report.get(name)) in (int, float)}
    small = {name: number for name, number in small.items() if abs(number) < 2**62}
    for name, limit in (("message", MAX_MESSAGE), ("site", 100)):
        if isinstance(report.get(name), str):
            small[name] = report[name][:limit].encode(errors="replace").decode()
    return small if type(small.get("exit_code")) is int else None


def _text(path: str) -> str:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read()
    except FileNotFoundError:
        return ""


def _size(path: str) -> int:
    try:
        return os.stat(path).st_size
    except FileNotFoundError:
        return 0


def _exists(path: str) -> bool:
    return os.access(path, os.F_OK)


def _in_log(pattern: str, job_id: str, retry: int) -> list[Any]:
    import re

    return re.findall(pattern, _text(f"jobs/job.{job_id}.{retry}.log"))


def read_removal(job_id: str, retry: int) -> tuple[dict[str, Any], bool]:
    if _in_log(f"(?m)^\t{KILLED_BY_USER}", job_id, retry):
        own = read_report(f"jobs/report.{job_id}.{retry}.json") or {}
        return {**own, "exit_code": OTHER_REMOVAL, "message": f"{KILLED_BY_USER}."}, False
    found = _in_log(LIMIT_BROKEN, job_id, retry)
    if not found:
        return {"exit_code": OTHER_REMOVAL, "message": "Removed from the queue by somebody else."}, False
    message, code, may_pass, site, memory, wall = found[-1]
    report = {"exit_code": int(code), "message": message[:MAX_MESSAGE], "site": site or None}
    return {**report, "memory_mb": int(memory) or None, "wall_s": int(wall)}, may_pass == "1"


def judge(job_id: str, retry: int, status: int, retry_codes: list[int]) -> tuple[dict[str, Any], bool]:
    """Return an attempt that did not exit with 0, and whether its error may pass."""
    if status == REMOVED:
        return read_removal(job_id, retry)
    if status == SUBMIT_FAILED:
        return {"exit_code": OTHER_REMOVAL, "message": "The schedd did not accept the job."}, True
    report = read_report(f"jobs/report.{job_id}.{retry}.json")
    if report is None or report["exit_code"] == 0:
        ending = f"signal {-status}" if status < 0 else f"status {status}"
        return {"exit_code": NO_REPORT, "message": f"The job ended with {ending} and no usable report."}, True
    code = report["exit_code"]
    return report, code in retry_codes or code in {known % 256 for known in retry_codes}


def _journal_files() -> Iterator[str]:
    """Up to the first that has room."""
    number = 0
    while True:
        yield f"journal.{number}.jsonl"
        if _size(f"journal.{number}.jsonl") < JOURNAL_BYTES:
            return
        number += 1


def write_down(job_id: str, retry: int, verdict: str, attempt: str) -> None:
    """`attempt` is JSON. The first line break ends a line that a full disk has cut short."""
    result, report = (
        _size(f"jobs/{name}") for name in (f"result.{job_id}.{retry}.zip", f"report.{job_id}.{retry}.json")
    )
    sizes = f'"result_bytes": {result}, "report_bytes": {report}'
    with open("policy.json", "rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        *_, newest = _journal_files()
        with open(newest, "ab") as journal:
            journal.write(
                f'\n{{"id": "{job_id}", "verdict": "{verdict}", {sizes}, "attempt": {attempt}}}\n'.encode()
            )


def too_many_failed(limit: int) -> bool:
    import re

    lines = (
        re.findall(r'(?m)^\{"id": "([\d-]+)", "verdict": "(\w+)"', _text(name)) for name in _journal_files()
    )
    verdicts = list(dict(entry for entries in lines for entry in entries).values())
    failed, done = verdicts.count("failed"), verdicts.count("done")
    return failed + done > limit and failed > done


def _ask_schedd(*command: str) -> bytes:
    """Nothing depends on the answer, so a failure is passed over."""
    import subprocess

    try:
        return subprocess.run(command, capture_output=True, timeout=EDIT_TIMEOUT_S, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return b""


def publish_exit_code(condor_id: str, code: int) -> None:
    """For monitoring. A failed job stays in the queue for this."""
    _ask_schedd("condor_qedit", condor_id, "JobExitCode", str(code), "Chirp_CRAB3_Job_ExitCode", str(code))


def cpu_times(condor_id: str) -> dict[str, int]:
    """By HTCondor's count, since the job's own misses the processes that were killed before they ended."""
    times = _ask_schedd("condor_q", condor_id, "-af", "int(RemoteUserCpu)", "int(RemoteSysCpu)").split()
    known = len(times) == 2 and all(text.isdigit() for text in times)
    return {"cpu_user_s": int(times[0]), "cpu_system_s": int(times[1])} if known else {}


def _retry_file(job_id: str, retry: int) -> str:
    return f"jobs/retry.{job_id}.{retry}.submit"


def prepare_retry(job_id: str, retry: int, site: str) -> None:
    """Write the file that Job.submit includes for this retry. Its age is also that of the pause.

    Without it the retry cannot be submitted, so a POST script that dies makes no job run again.
    """
    import re

    before = re.findall(r'FailedSites = "(.+)"', _text(_retry_file(job_id, retry - 1)))
    sites = [*before, site] if re.fullmatch(r"[\w.-]+", site, re.ASCII) else before
    machines = {name for earlier in range(retry) for name in _in_log(_MACHINE, job_id, earlier)[-1:]}
    with open(_retry_file(job_id, retry), "w", encoding="utf-8") as file:
        file.write(f'MY.CRAB_FailedMachines = "{",".join(sorted(machines))}"\n')
        file.write(f'MY.CRAB_FailedSites = "{",".join(sites)}"\n')


def give_up_killed(job_id: str) -> int:
    """For a job that is not in the queue, and so has no attempt to show for it."""
    attempt = f'{{"exit_code": {OTHER_REMOVAL}, "retry": 0, "condor_id": "", "message": "{KILLED_BY_USER}."}}'
    write_down(job_id, 0, "killed", attempt)
    return FAILED


def _last_allowed(job_id: str, retry: int, condor_id: str) -> tuple[int, int, str]:
    """Return the retry, status and id of the attempt that a failed submission really stands for."""
    allowed = 0
    while allowed < retry and _exists(_retry_file(job_id, allowed + 1)):
        allowed += 1
    for cluster, status in _in_log(_EXIT, job_id, allowed)[-1:]:
        return allowed, int(status), f"{cluster}.0"
    return allowed, REMOVED if _in_log(r"(?m)^009 ", job_id, allowed) else SUBMIT_FAILED, condor_id


def _removed_after_success(job_id: str, retry: int) -> bool:
    """By a person, as it ended. One that broke a limit has failed, and may not have sent all its files."""
    report = read_report(f"jobs/report.{job_id}.{retry}.json") or {}
    return report.get("exit_code") == 0 and not _in_log(LIMIT_BROKEN, job_id, retry)


def post(job_id: str, retry: int, max_retries: int, status: int, condor_id: str) -> int:
    may_retry = retry < max_retries
    if status == SUBMIT_FAILED:
        allowed, status, condor_id = _last_allowed(job_id, retry, condor_id)
        retry, may_retry = allowed, may_retry and allowed == retry
    if status == 0 or (status == REMOVED and _removed_after_success(job_id, retry)):
        attempt = (
            f'{{"exit_code": 0, "retry": {retry}, "condor_id": "{condor_id}", "ended": {time.time():.0f}}}'
        )
        try:  # noqa: SIM105
            write_down(job_id, retry, "done", attempt)
        except OSError:
            pass  # the worker finds the success in the event log when the round ends
        return DONE
    return _post_failure(job_id, retry, may_retry, status, condor_id)


def _post_failure(job_id: str, retry: int, may_retry: bool, status: int, condor_id: str) -> int:
    import json

    policy = json.loads(_text("policy.json"))["body"]
    is_killed, is_judged = _exists(f"killed/{job_id}"), _exists(_retry_file(job_id, retry + 1))
    if is_killed and (is_judged or status == SUBMIT_FAILED or status < REMOVED):
        return give_up_killed(job_id)
    if is_judged:
        return RETRY if _is_older(_retry_file(job_id, retry + 1), policy["retry_delay_s"]) else NOT_YET
    attempt, may_pass = judge(job_id, retry, status, policy["retry_exit_codes"])
    attempt = {"ended": time.time(), **attempt, "retry": retry, "condor_id": condor_id}
    if status != SUBMIT_FAILED and b"CONDOR_ID" in os.environ:
        attempt.update(cpu_times(condor_id) if attempt["exit_code"] == WALL_TIME else {})
        publish_exit_code(condor_id, attempt["exit_code"])
    if is_killed or (status == REMOVED and attempt["message"].startswith(KILLED_BY_USER)):
        write_down(job_id, retry, "killed", json.dumps(attempt))
        return FAILED
    if may_pass and may_retry:
        write_down(job_id, retry, "retry", json.dumps(attempt))
        prepare_retry(job_id, retry + 1, attempt.get("site") or "")
        return NOT_YET if policy["retry_delay_s"] else RETRY
    write_down(job_id, retry, "failed", json.dumps(attempt))
    limit = policy["failed_node_limit"]
    return STOP_THE_DAG if limit is not None and too_many_failed(limit) else FAILED


def _is_older(path: str, seconds: float) -> bool:
    return not seconds or time.time() >= os.stat(path).st_mtime + seconds


def main(arguments: list[str]) -> int:
    if arguments[0] == "killed":
        return give_up_killed(arguments[1])
    if arguments[0] == "pre":
        # Holds a job back for so many seconds after the DAG's files arrived.
        return DONE if _is_older("bundle.tar.gz", int(arguments[1])) else NOT_YET
    retry, max_retries, status = map(int, arguments[2:5])
    return post(arguments[1].removeprefix("Job"), retry, max_retries, status, arguments[5])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
