"""Judges the jobs of a pack, and is the script that DAGMan runs for one.

A pack is a DAG node whose HTCondor job runs several of the task's jobs in turn. It has the id of the first,
and runs only once. A job of it that has to run again is left to a new round.

Its report file has a line for each job that has ended:

    <id> <exit code> <start of its result in the result file> <size of that> <its report>

A last line `{}` says that no other job was started.
"""

from .judge import (
    KILLED_BY_USER,
    MAX_MESSAGE,
    MAX_REPORT_BYTES,
    OTHER_REMOVAL,
    REMOVED,
    SUBMIT_FAILED,
    Events,
    Policy,
    judge,
    read_report,
    removal_reason,
)
from .postjob import (
    DONE,
    FAILED,
    STOP_THE_DAG,
    append_lines,
    journal_line,
    own_events,
    refusal_of,
    text_of,
    too_many_failed,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Sequence
    from typing import Any

MOST_JOBS = 100
_HEAD_BYTES = 100
_OUTPUT_HOLDS = (12, 33)
"""HTCondor could not bring back all files. The reports may then have arrived without the results."""


class Line:
    """Where one job's report and result are in the pack's two files."""

    def __init__(self, code: int, result_at: int, result_bytes: int, report_at: int, report_bytes: int):
        self.exit_code = code
        self.result_at, self.result_bytes = result_at, result_bytes
        self.report_at, self.report_bytes = report_at, report_bytes


class Judged:
    """The verdict on one job of a pack. It is one of `judge`, or "postponed" or "lost".

    Those two cost the job no retry. A job is postponed if its slot ended for another job's sake. It is lost
    if it may itself have ended the slot, and then gets one of its own.
    """

    def __init__(self, job_id: str, verdict: str, attempt: "dict[str, Any]", line: "Line | None") -> None:
        self.id, self.verdict, self.attempt = job_id, verdict, attempt
        self.result_bytes = line.result_bytes if line else 0
        self.report_bytes = line.report_bytes if line else 0
        self.in_doubt = False
        """Nothing says whether it ran, so it may have stored outputs."""


def read_lines(path: str) -> "tuple[dict[str, Line], bool]":
    """Return the lines of a pack's report file by job, up to any damage, and whether the file is whole."""
    lines: dict[str, Line] = {}
    results_end = 0
    try:
        with open(path, "rb") as file:
            for _ in range(MOST_JOBS + 1):
                text = file.readline(_HEAD_BYTES + MAX_REPORT_BYTES)
                if text == b"{}\n":
                    return lines, True
                *head, _ = text[:_HEAD_BYTES].split(b" ", 4)
                code, start, size = map(int, head[1:])
                if not text.endswith(b"\n") or start < results_end or not 0 <= size < 2**50 > start:
                    break
                length = len(text) - len(b" ".join(head)) - 2
                lines[head[0].decode()] = Line(code, start, size, file.tell() - 1 - length, length)
                results_end = start + size
    except (OSError, ValueError):
        pass
    return lines, False


def judge_pack(events: Events, ids: "Sequence[str]", path: str, policy: Policy) -> "Iterator[Judged]":
    """Judge each job that has ended as if it had been an HTCondor job, and the others by the slot's end."""
    was_cut_off = events.status in (None, REMOVED, SUBMIT_FAILED)
    # After a second start the files may be those of the first, whose stored outputs have since been replaced.
    is_stale = was_cut_off and (events.restarted or events.hold_code in _OUTPUT_HOLDS)
    lines, is_whole = ({}, False) if is_stale else read_lines(path)
    for job_id in ids:
        line = lines.get(job_id)
        # The wrapper exits with 0 only if every job has.
        code = 0 if events.status == 0 else line.exit_code if line else OTHER_REMOVAL
        report = read_report(path, line.report_at, line.report_bytes) if line and code else None
        if code != OTHER_REMOVAL:
            verdict, attempt = judge(Events(events.condor_id, code and (code % 256 or 1)), report, policy)
        else:
            was_not_reached = is_whole and bool(lines) and not line
            verdict, attempt = _without_an_end(events, report, policy, was_not_reached=was_not_reached)
        judged = Judged(job_id, verdict, {**attempt, "retry": 0, "condor_id": events.condor_id}, line)
        judged.attempt["pack"] = ids[0]
        judged.in_doubt = bool(code) and not (line or is_whole) and (events.started or not was_cut_off)
        yield judged


def _without_an_end(
    events: Events, report: "dict[str, Any] | None", policy: Policy, *, was_not_reached: bool
) -> "tuple[str, dict[str, Any]]":
    stopped = {**(report or {}), "exit_code": OTHER_REMOVAL}
    stopped.pop("stored", None)
    if events.status not in (None, REMOVED, SUBMIT_FAILED):
        why = (
            "The wrapper stopped early." if was_not_reached else stopped.get("message", "It left no report.")
        )
    elif KILLED_BY_USER in events.removal:
        return "postponed", {
            **stopped,
            "message": "Its slot was stopped, because one of its jobs was killed.",
        }
    else:
        why = removal_reason(events, policy)
    if not why:
        return judge(events, stopped, policy)
    message = f"Its slot ended before the job did, which costs it no retry. {why}"[:MAX_MESSAGE]
    return "postponed" if was_not_reached else "lost", {**stopped, "message": message}


def _jobs_of(pack: str) -> "list[str]":
    return [pack, *f"\n{text_of('packs.txt')}".partition(f"\n{pack} ")[2].partition("\n")[0].split()]


def _write(verdicts: "Iterable[Judged]", errors: "Sequence[str]" = ()) -> None:
    append_lines(
        b"".join(
            journal_line(
                one.id,
                one.verdict,
                (one.result_bytes, one.report_bytes),
                f'"attempt": {_as_json(one.attempt)}'
                + ', "in_doubt": true' * one.in_doubt
                + (f', "errors": {_as_json(list(errors))}' if errors else ""),
            )
            for one in verdicts
        )
    )


def _as_json(value: "Any") -> str:
    """A success has only numbers and ids, and json takes longer to import than all else here."""
    if isinstance(value, dict) and not value["exit_code"]:
        return repr(value).replace("'", '"')
    import json

    return json.dumps(value)


def post(pack: str, retries: int, status: int, condor_id: str) -> int:
    ids, reports = _jobs_of(pack), f"jobs/report.{pack}.0.json"
    if status == 0:
        _write(judge_pack(Events(condor_id, 0), ids, reports, Policy()))
        return DONE
    import json

    settings = json.loads(text_of("policy.json"))["body"]
    attempts, errors = own_events(pack, 0)
    if status == SUBMIT_FAILED:
        # If the schedd has only failed to answer, the pack has events, and may still run.
        events = attempts[-1] if attempts else Events(condor_id, None if errors else SUBMIT_FAILED)
        events.refusal = refusal_of(pack) if events.status == SUBMIT_FAILED else ""
    else:
        events = next((each for each in attempts if each.condor_id == condor_id), Events(condor_id))
        events.status = status
    if events.refusal:
        # A new round takes the jobs. If DAGMan restarts before it has noted our exit, it must not start them.
        open(f"killed/{pack}", "wb").close()
    policy = Policy(settings["retry_exit_codes"], may_retry=retries > 0)
    judged = list(judge_pack(events, ids, reports, policy))
    _write(judged, errors[:1])
    verdicts, limit = {one.verdict for one in judged}, settings["failed_node_limit"]
    if "failed" in verdicts and limit is not None and too_many_failed(limit):
        return STOP_THE_DAG
    return DONE if verdicts == {"done"} else FAILED


def record_kill(pack: str) -> int:
    """As a PRE script: give up a pack that has a killed job. The worker knows which job that is."""
    events = Events("", REMOVED)
    events.removal = KILLED_BY_USER
    _write(judge_pack(events, _jobs_of(pack), "", Policy()))
    return FAILED


def main(arguments: "list[str]") -> int:
    if arguments[0] == "killed-pack":
        return record_kill(arguments[1])
    return post(arguments[1], int(arguments[2]), int(arguments[3]), arguments[4])
