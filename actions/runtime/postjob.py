"""DAGMan's POST script: judges an attempt, and appends the verdict to the round's journal.

It runs on the schedd, and DAGMan may run it twice for one attempt. post.sh starts it for all but
the plainest successes.
"""

import fcntl
import posix as os  # has all that we need of os, and loads much faster
import time

from .judge import (
    KILLED_BY_USER,
    OTHER_REMOVAL,
    REMOVED,
    SUBMIT_FAILED,
    Events,
    Policy,
    judge,
    read_events,
    read_report,
)

DONE, RETRY, FAILED, STOP_THE_DAG, NOT_YET = 0, 1, 2, 3, 4
WALL_TIME = 50664
JOURNAL_BYTES = 16 << 10
"""A file of the journal is full at this size. The worker fetches only the newest."""
NEWEST, COUNTED = "journal.newest", "journal.counted"
_VERDICT = r'(?m)^\{"id": "([\d-]+)", "verdict": "(\w+)"'
EDIT_TIMEOUT_S = 30
SUBMIT_TRY_BYTES = 64 << 10
# In DAGMan's log, from direct submission or from condor_submit. A reason can have further lines, which do not
# begin with the date. The errors that are left out also follow a commit that the schedd has not answered.
_REFUSAL = (
    r"(?:Failed to submit job \S+: SCHEDD:-?\d+:|submit error: (?:SCHEDD:-?\d+:)?"
    r"|ERROR: (?!Failed to commit|Failed to run condor_submit|Issue disconnecting))(.*(?:\n(?!\d).+)*)"
)
_LIMITS = {"but Schedd says -2": "MAX_JOBS_SUBMITTED", "but Schedd says -3": "MAX_JOBS_PER_OWNER"}
"""For these DAGMan logs only the schedd's error number."""


def text_of(path: str) -> str:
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


def own_events(job_id: str, retry: int) -> "tuple[list[Events], list[str]]":
    return read_events(f"{line}\n" for line in text_of(f"jobs/job.{job_id}.{retry}.log").split("\n")[:-1])


def refusal_of(job_id: str) -> str:
    """Return the errors of DAGMan's last try to submit a job. Its log is large, so search from the end."""
    import mmap
    import re

    try:
        with open("RunJobs.dag.dagman.out", "rb") as file:
            log = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError):
        return ""
    start = log.rfind(f"Submitting HTCondor Node Job{job_id} job(s)".encode())
    text = log[start : start + SUBMIT_TRY_BYTES].decode(errors="replace") if start >= 0 else ""
    last_try = re.split("ULOG_SUBMIT_FAILURE|submit failed after|Submitting HTCondor Node", text)[1:2]
    errors = " ".join(dict.fromkeys(re.findall(_REFUSAL, "".join(last_try))))
    limits = (f"It would exceed {limit}." for ending, limit in _LIMITS.items() if errors.endswith(ending))
    return next(limits, errors)


def _newest_journal() -> int:
    """Return the number of the journal's first file that is not full.

    The file NEWEST only says where to start looking, so a number that is lost or cut short does no harm.
    """
    noted = number = int(text_of(NEWEST).strip("\0\n") or 0)
    while _size(f"journal.{number}.jsonl") >= JOURNAL_BYTES:
        number += 1
    if number != noted:
        _write_if_possible(NEWEST, f"{number}\n")
    return number


def _write_if_possible(path: str, text: str) -> None:
    try:
        with open(path, "w", encoding="utf-8") as file:
            file.write(text)
    except OSError:
        pass


def append_to_journal(job_id: str, retry: int, verdict: str, attempt: str, errors: str = "[]") -> None:
    """`attempt` and `errors` are JSON."""
    result, report = (
        _size(f"jobs/{name}") for name in (f"result.{job_id}.{retry}.zip", f"report.{job_id}.{retry}.json")
    )
    rest = f'"attempt": {attempt}' + (f', "errors": {errors}' if errors != "[]" else "")
    append_lines(journal_line(job_id, verdict, (result, report), rest))


def journal_line(job_id: str, verdict: str, file_bytes: "tuple[int, int]", rest: str) -> bytes:
    """The first line break ends a line that a full disk has cut short."""
    sizes = f'"result_bytes": {file_bytes[0]}, "report_bytes": {file_bytes[1]}'
    return f'\n{{"id": "{job_id}", "verdict": "{verdict}", {sizes}, {rest}}}\n'.encode()


def append_lines(lines: bytes) -> None:
    """If another script has filled the file first, the worker may have left it. Then write them again."""
    while True:
        with open(f"journal.{_newest_journal()}.jsonl", "ab") as journal:
            journal.write(lines)
            journal.flush()
            if journal.tell() - len(lines) < JOURNAL_BYTES:
                return


def too_many_failed(limit: int) -> bool:
    """Count each job's last verdict. Those in the journal's full files are read once, and kept in COUNTED."""
    import json
    import re

    with open("policy.json", "rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            first, by_job = json.loads(text_of(COUNTED))
        except ValueError:
            first, by_job = 0, {}
        newest = _newest_journal()
        for number in range(first, newest + 1):
            by_job.update(re.findall(_VERDICT, text_of(f"journal.{number}.jsonl")))
        if newest != first:
            _write_if_possible(COUNTED, json.dumps([newest, by_job]))
    verdicts = list(by_job.values())
    failed, done = verdicts.count("failed"), verdicts.count("done")
    return failed + done > limit and failed > done


def _ask_schedd(*command: str) -> bytes:
    """Return the command's output, or nothing if it fails: no verdict depends on it."""
    import subprocess

    try:
        return subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=EDIT_TIMEOUT_S)
    except (OSError, subprocess.SubprocessError):
        return b""


def publish_failure(condor_id: str, code: int, verdict: str) -> None:
    """Put the outcome into the job's ad, for monitoring. A failed job stays in the queue until then."""
    _ask_schedd(
        *("condor_qedit", condor_id, "JobExitCode", str(code), "Chirp_CRAB3_Job_ExitCode", str(code)),
        *("CRAB_PostJobStatus", '"COOLOFF"' if verdict == "retry" else '"FAILED"'),
        *("CRAB_PostJobLastUpdate", f"{time.time():.0f}"),
    )


def cpu_times(condor_id: str) -> "dict[str, int]":
    """Return HTCondor's CPU times. The wrapper's own leave out the processes that were killed."""
    times = _ask_schedd("condor_q", condor_id, "-af", "int(RemoteUserCpu)", "int(RemoteSysCpu)").split()
    known = len(times) == 2 and all(text.isdigit() for text in times)
    return {"cpu_user_s": int(times[0]), "cpu_system_s": int(times[1])} if known else {}


def _retry_file(job_id: str, retry: int) -> str:
    return f"jobs/retry.{job_id}.{retry}.submit"


def prepare_retry(job_id: str, retry: int, site: str) -> None:
    """Write the file that Job.submit includes for this retry. The retry delay counts from its mtime.

    Without the file DAGMan cannot submit the retry. So a POST script that dies makes no job run again.
    """
    import re

    before = re.findall(r'FailedSites = "(.+)"', text_of(_retry_file(job_id, retry - 1)))
    sites = [*before, site] if re.fullmatch(r"[\w.-]+", site, re.ASCII) else before
    machines = {events.machine for each in range(retry) for events in own_events(job_id, each)[0]} - {""}
    with open(_retry_file(job_id, retry), "w", encoding="utf-8") as file:
        file.write(f'MY.CRAB_FailedMachines = "{",".join(sorted(machines))}"\n')
        file.write(f'MY.CRAB_FailedSites = "{",".join(sites)}"\n')


def record_kill(job_id: str) -> int:
    """Record the kill of a job that is not in the queue, and so has no attempt of its own."""
    attempt = f'{{"exit_code": {OTHER_REMOVAL}, "retry": 0, "condor_id": "", "message": "{KILLED_BY_USER}."}}'
    append_to_journal(job_id, 0, "killed", attempt)
    return FAILED


def post(job_id: str, retry: int, max_retries: int, status: int, condor_id: str) -> int:
    if judge(Events(condor_id, status), None, Policy())[0] == "done":
        return _write_success(job_id, retry, condor_id)
    may_retry = retry < max_retries
    if status != SUBMIT_FAILED:
        attempts, errors = own_events(job_id, retry)
        events = next((each for each in attempts if each.condor_id == condor_id), Events(condor_id))
        events.status = status
        return _post_by_report(job_id, retry, may_retry, events, errors)
    # If an earlier POST script died, it wrote no retry file, and DAGMan could not submit this retry. So judge
    # the last attempt that was allowed.
    allowed = 0
    while allowed < retry and _exists(_retry_file(job_id, allowed + 1)):
        allowed += 1
    attempts, errors = own_events(job_id, allowed)
    events = attempts[-1] if attempts else Events(condor_id, None if errors else SUBMIT_FAILED)
    events.refusal = refusal_of(job_id) if events.status == SUBMIT_FAILED else ""
    return _post_by_report(job_id, allowed, may_retry and allowed == retry, events, errors)


def _write_success(job_id: str, retry: int, condor_id: str, errors: str = "[]") -> int:
    attempt = f'{{"exit_code": 0, "retry": {retry}, "condor_id": "{condor_id}", "ended": {time.time():.0f}}}'
    try:  # noqa: SIM105
        append_to_journal(job_id, retry, "done", attempt, errors)
    except OSError:
        pass  # the worker finds the success in the event log when the round ends
    return DONE


def _post_by_report(job_id: str, retry: int, may_retry: bool, events: Events, errors: "list[str]") -> int:
    import json

    settings = json.loads(text_of("policy.json"))["body"]
    policy = Policy(settings["retry_exit_codes"], may_retry=may_retry, killed=_exists(f"killed/{job_id}"))
    verdict, attempt = judge(events, read_report(f"jobs/report.{job_id}.{retry}.json"), policy)
    condor_id, first_error = events.condor_id, json.dumps(errors[:1])
    if verdict == "done":
        return _write_success(job_id, retry, condor_id, first_error)
    was_queued = events.status is None or (events.status != SUBMIT_FAILED and events.status >= REMOVED)
    is_judged = _exists(_retry_file(job_id, retry + 1))
    if policy.killed and (is_judged or not was_queued):
        return record_kill(job_id)
    if is_judged:
        return RETRY if _is_older(_retry_file(job_id, retry + 1), settings["retry_delay_s"]) else NOT_YET
    attempt = {"ended": time.time(), **attempt, "retry": retry, "condor_id": condor_id}
    if was_queued and b"CONDOR_ID" in os.environ:
        attempt.update(cpu_times(condor_id) if attempt["exit_code"] == WALL_TIME else {})
        publish_failure(condor_id, attempt["exit_code"], verdict)
    if verdict == "refused":
        # A new round takes the job. If DAGMan restarts before it has noted our exit, it must not submit it.
        open(f"killed/{job_id}", "wb").close()
    append_to_journal(job_id, retry, verdict, json.dumps(attempt), first_error)
    if verdict == "retry":
        prepare_retry(job_id, retry + 1, attempt.get("site") or "")
        return NOT_YET if settings["retry_delay_s"] else RETRY
    limit = settings["failed_node_limit"]
    return STOP_THE_DAG if verdict == "failed" and limit is not None and too_many_failed(limit) else FAILED


def _is_older(path: str, seconds: float) -> bool:
    return not seconds or time.time() >= os.stat(path).st_mtime + seconds


def main(arguments: "list[str]") -> int:
    if arguments[0] == "killed":
        return record_kill(arguments[1])
    if arguments[0] == "pre":
        # As a PRE script: delay a job until the given number of seconds after the DAG's files were spooled.
        return DONE if _is_older("bundle.tar.gz", int(arguments[1])) else NOT_YET
    retry, max_retries, status = map(int, arguments[2:5])
    return post(arguments[1][len("Job") :], retry, max_retries, status, arguments[5])
