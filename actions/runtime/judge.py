"""Gives an attempt's verdict from HTCondor's events and the job's report.

The POST script calls it on the schedd. The worker calls it for attempts that no POST script has seen. The
POST script starts once for every job, so judging a success must import nothing.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Sequence
    from typing import Any

SUBMIT_FAILED, REMOVED = -1001, -1002
"""DAGMan's statuses for a job that did not exit."""
NO_REPORT, DISK, OTHER_REMOVAL = 50115, 50662, 50669
MAX_REPORT_BYTES = 16 << 20
MAX_MESSAGE, MAX_REFUSAL = 2000, 500
KILLED_BY_USER = "The job was killed by its user"
"""The RemoveReason of a job that its user has killed.

It is a fixed mark. Never reword it: the POST scripts of running DAGs look for it, those of earlier releases
too.
"""

_NUMBERS = ("exit_code", "started", "ended", "wall_s", "cpu_user_s", "cpu_system_s", "memory_mb", "events")
# The RemoveReason that Job.submit writes, whatever words HTCondor puts around it.
# Those of earlier releases have no disk.
_LIMIT_BROKEN = (
    r"(Removed .*?) \[crab code=(\d+) retry=([01]) site=(\S*) memory=(\d+) wall=(\d+)(?: disk=(\d+))?\]"
)

_SUBMITTED, _STARTED, _EVICTED, _TERMINATED, _ABORTED, _HELD, _POST_ENDED = 0, 1, 4, 5, 9, 12, 16
# DEFAULT_USERLOG_FORMAT_OPTIONS chooses the date's form, and adds milliseconds or the Z of UTC.
_HEADER = r"(\d{3}) \((-?\d+)\.-?\d+\.-?\d+\) (?:\d{4}-\d\d-\d\d|\d\d/\d\d)[ T]\d\d:\d\d:\d\d(?:\.\d+)?Z? "
# HTCondor writes the second form from 25.11 on, but only in the submit event.
_NODE = r'(?ma)^ +(?:DAG Node: |\[(?:.*;)? *DAGNodeName = ")Job(\d+(?:-\d+)?)(?:"|$)'
_EXIT = r".*\n\t\(\d\) (?:Normal termination \(return value (\d+)|Abnormal termination \(signal (\d+))\)"
_MACHINE = r"(?ma)^\tSlotName: (?:\S*@)?([\w.-]+)$"
_HOLD_BY_A_PERSON = "\n\tCode 1 Subcode"
_HOLD_CODE = r"\n\tCode (\d+) Subcode"
# A pool's own rules, such as a limit on run time, give their reason here.
_REMOVED_BY_A_RULE = r"Job was aborted.*\n\t(?!.*condor_rm)(.+)"


class Events:
    """What HTCondor says of one attempt."""

    def __init__(self, condor_id: str, status: "int | None" = None) -> None:
        self.condor_id = condor_id
        self.status = status
        """As DAGMan's $RETURN: exit status, minus a signal, SUBMIT_FAILED or REMOVED. None before the end."""
        self.job_id = ""
        self.retry = 0
        self.started = self.restarted = False
        self.machine = ""
        self.removal = ""
        """The text of the events that tell why it was stopped."""
        self.hold = ""
        """Why HTCondor held it after its last start, as when its outputs did not fit into the spool."""
        self.hold_code = 0
        self.refusal = ""
        """With SUBMIT_FAILED: why the job is not in the queue. Empty unless it is certain that it is not."""


class Policy:
    """What a verdict depends on, apart from the attempt itself."""

    def __init__(
        self,
        retry_exit_codes: "Sequence[int]" = (),
        *,
        may_retry: bool = False,
        killed: bool = False,
        dag_stopped: bool = False,
    ) -> None:
        self.retry_exit_codes = retry_exit_codes
        self.may_retry = may_retry
        self.killed = killed
        """Its user has killed this one job."""
        self.dag_stopped = dag_stopped


def judge(events: Events, report: "dict[str, Any] | None", policy: Policy) -> "tuple[str, dict[str, Any]]":
    """Return the verdict (done, retry, failed, refused, killed or stopped), and the attempt's figures.

    `report` comes from `read_report`. An attempt that is done is accepted only later, when collection has
    checked its files.
    """
    if events.status == 0:
        return "done", {"exit_code": 0}
    own = dict(report or {})
    stored = own.pop("stored", "")
    if events.status is None or events.status == REMOVED:
        verdict, attempt = _after_removal(events, own, policy)
    elif events.status == SUBMIT_FAILED:
        verdict, attempt = _after_failed_submit(events.refusal)
    else:
        verdict, attempt = _after_failure(events.status, own, policy)
    if verdict == "done":
        return verdict, attempt
    if stored and own["exit_code"] == 0:
        left = f" It had already stored {stored}. Its outputs count only once it has run again."
        attempt["message"] = attempt["message"][: MAX_MESSAGE - len(left)] + left
    if policy.killed:
        return "killed", attempt
    return "failed" if verdict == "retry" and not policy.may_retry else verdict, attempt


def _after_failed_submit(refusal: str) -> "tuple[str, dict[str, Any]]":
    """DAGMan never retries such a job. If the schedd has only failed to answer, it may have queued it."""
    if not refusal:
        return "failed", {"exit_code": OTHER_REMOVAL, "message": "The schedd did not confirm the job."}
    reason = "".join(c if c.isprintable() else "?" for c in " ".join(refusal.split())[:MAX_REFUSAL])
    return "refused", {"exit_code": OTHER_REMOVAL, "message": f"The schedd refused the job: {reason}"}


def _after_failure(status: int, report: "dict[str, Any]", policy: Policy) -> "tuple[str, dict[str, Any]]":
    code, retried = report.get("exit_code"), policy.retry_exit_codes
    if not code:
        end = f"signal {-status}" if status < 0 else f"status {status}"
        return "retry", {"exit_code": NO_REPORT, "message": f"The job ended with {end} and no usable report."}
    return "retry" if code in retried or code in {known % 256 for known in retried} else "failed", report


def _after_removal(events: Events, report: "dict[str, Any]", policy: Policy) -> "tuple[str, dict[str, Any]]":
    """Judge a job that was removed. It still sends its files, so it is done if its report has exit code 0.

    That does not hold for a job that broke a limit or was held: its small report can arrive without its
    result.
    """
    import re

    marks = re.findall(_LIMIT_BROKEN, events.removal)
    for message, code, is_transient, site, memory, wall, disk_kb in marks[-1:]:
        attempt = {"exit_code": int(code), "message": message[:MAX_MESSAGE], "site": site[:100] or None}
        figures = {"memory_mb": int(memory) or None, "wall_s": int(wall)}
        if int(code) == DISK and disk_kb:
            figures["disk_mb"] = int(disk_kb) // 1024
        return "retry" if is_transient == "1" else "failed", {**attempt, **figures}
    if report.get("exit_code") == 0 and not events.hold:
        return "done", {"exit_code": 0}
    if KILLED_BY_USER in events.removal:
        verdict, message = "killed", f"{KILLED_BY_USER}."
    elif policy.dag_stopped:
        verdict, message = "stopped", "The job was stopped together with its DAG."
    else:
        verdict, message = "failed", "Removed from the queue by somebody else."
        for reason in re.findall(_REMOVED_BY_A_RULE, events.removal)[-1:]:
            message = f"Removed from the queue: {reason}"
    if events.hold:
        message += f" It was held: {events.hold}"
    return verdict, {**report, "exit_code": OTHER_REMOVAL, "message": message[:MAX_MESSAGE]}


def removal_reason(events: Events, policy: Policy) -> str:
    """Return why a rule has removed the job: one of ours, or of its pool. Empty if none has."""
    import re

    ours = [mark[0] for mark in re.findall(_LIMIT_BROKEN, events.removal)]
    pools = [] if policy.dag_stopped else re.findall(_REMOVED_BY_A_RULE, events.removal)
    return "".join(ours[-1:] or [f"Removed from the queue: {reason}" for reason in pools[-1:]])


def read_report(path: str, start: int = 0, size: int = MAX_REPORT_BYTES) -> "dict[str, Any] | None":
    """Return a report's numbers and short texts. The job wrote it, so every value is checked."""
    import json

    try:
        with open(path, "rb") as file:
            file.seek(start)
            report = json.loads(file.read(size))
    except (OSError, ValueError, RecursionError):
        return None
    if not isinstance(report, dict):
        return None
    small = {name: report[name] for name in _NUMBERS if type(report.get(name)) in (int, float)}
    small = {name: number for name, number in small.items() if abs(number) < 2**62}
    report["stored"] = _stored_files(report.get("outputs"))
    for name, limit in (("message", MAX_MESSAGE), ("site", 100), ("stored", MAX_MESSAGE // 2)):
        if isinstance(report.get(name), str):
            small[name] = report[name][:limit].encode(errors="replace").decode()
    return small if type(small.get("exit_code")) is int else None


def _stored_files(outputs: object) -> "str | None":
    files = [file for file in outputs if isinstance(file, dict)] if isinstance(outputs, list) else []
    if not files:
        return None
    names = ", ".join(str(file.get("temporary_lfn") or file.get("lfn")) for file in files)
    return f"{len(files)} file(s) at {files[0].get('site')}: {names}"


def read_events(lines: "Iterable[str]") -> "tuple[list[Events], list[str]]":
    """Return the attempts in DAGMan's event log or a job's own, and a message for each unreadable event."""
    import re

    attempts: dict[str, Events] = {}
    retries: dict[str, int] = {}
    errors = []
    find_headers = re.compile(_HEADER).finditer
    for number, text, is_whole in _split(lines):
        headers = list(find_headers(text))
        # An event that a full disk has cut short runs into the next.
        if len(headers) != 1 or headers[0].start():
            errors.append(f"line {number} begins an event of an unknown form")
            continue
        if not is_whole:
            break
        kind, condor_id = int(headers[0][1]), f"{int(headers[0][2])}.0"
        job_id = "".join(re.findall(_NODE, text)[:1]) if kind in (_SUBMITTED, _POST_ENDED) else ""
        if kind == _POST_ENDED:
            retries[job_id] = retries.get(job_id, 0) + 1
            continue
        if condor_id not in attempts:
            attempts[condor_id] = Events(condor_id)
        events = attempts[condor_id]
        if kind == _SUBMITTED:
            events.job_id, events.retry = job_id, retries.get(job_id, 0)
        if not _add_event(events, kind, text):
            errors.append(f"line {number} ends job {condor_id} in an unknown way")
    errors += [
        f"no submit event names the node of job {e.condor_id}" for e in attempts.values() if not e.job_id
    ]
    return list(attempts.values()), errors


def _split(lines: "Iterable[str]") -> "Iterator[tuple[int, str, bool]]":
    """Yield each event with the number of its first line, and whether its end has been written."""
    event: list[str] = []
    first = 1
    for number, line in enumerate(lines, 1):
        if line.rstrip("\r\n") != "...":
            event.append(line)
            continue
        if event:
            yield first, "".join(event), True
        event, first = [], number + 1
    if event and event[0].endswith("\n"):
        yield first, "".join(event), False


def _add_event(events: Events, kind: int, text: str) -> bool:
    """Add an event to its attempt, and return whether it was understood.

    If an attempt ends more than once, the first end counts, unless a later one is a success.
    """
    import re

    if kind == _STARTED:
        events.started, events.restarted, events.hold, events.hold_code = True, events.started, "", 0
        events.machine = "".join(re.findall(_MACHINE, text)[:1])
    elif kind == _HELD and _HOLD_BY_A_PERSON not in text:
        events.hold = text.split("\n")[1].strip() or "no reason given"
        events.hold_code = int("".join(re.findall(_HOLD_CODE, text)[:1]) or 0)
    elif kind in (_EVICTED, _ABORTED):
        events.removal += text
        if kind == _ABORTED and events.status is None:
            events.status = REMOVED
    elif kind == _TERMINATED:
        end = re.match(_EXIT, text)
        if end is None:
            return False
        status = int(end[1]) if end[1] else -int(end[2])
        if events.status is None or status == 0:
            events.status = status
    return True
