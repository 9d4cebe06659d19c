"""Gets the verdict on each attempt of a round's jobs.

Most come from the journal, which the POST script writes. If the DAG stopped before an attempt's POST script
ran, the attempt is judged here, by DAGMan's event log.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from actions.dag import names
from actions.following.spool import Spool
from actions.runtime.judge import MAX_MESSAGE, REMOVED, Events, Policy, judge, read_events, read_report
from actions.runtime.packs import judge_pack
from actions.runtime.postjob import JOURNAL_BYTES
from worker.api import Attempt, Expr, Frozen, JobState, Node, Nodes, all_of, any_of, replace
from worker.condor.dags import IS_NODE, PACKED_JOBS, jobs_in, jobs_of
from worker.contracts.condor import History
from worker.model.jobs import from_ranges, job_order

FILES_PER_POLL = 20
"""The rest is read at the next poll, so that a large round does not delay the others."""
FEW_LUMI_RANGES = 10

_SET_BY_POST_SCRIPT = ("retry", "exit_code", "condor_id", "pack")
_SUCCEEDED = Expr("JobStatus == 4 && ExitCode =?= 0")

GUESSED_BYTES = 256 << 10
"""The size of a result that the journal does not list."""
CLOCK_SLACK_S = 3600
UNSEEN_REPORTS = 200
"""Reports are sought for at most this many jobs never seen in the queue. Fetching a missing file is slow."""


class Entry(Frozen, frozen=True):
    """A line of the journal."""

    id: str
    verdict: str
    result_bytes: int
    attempt: dict[str, Any]
    report_bytes: int = 0
    errors: tuple[str, ...] = ()
    """What was not understood in the job's own event log."""
    in_doubt: bool = False


@dataclass(frozen=True)
class Verdict:
    id: str
    word: str
    """done, retry, failed, refused or killed; or stopped, for an attempt that ended with its DAG. In a pack,
    also postponed or lost."""
    attempt: Attempt
    errors: tuple[str, ...] = ()
    in_doubt: bool = False
    """Nothing says whether the job ran in its pack, so it may have stored outputs."""


@dataclass(frozen=True)
class Reading:
    verdicts: list[Verdict]
    journal_at: tuple[int, int]
    complete: bool = True


def read_journal(spool: Spool) -> Reading:
    (number, offset), verdicts = spool.round.journal_at, list[Verdict]()
    for _ in range(FILES_PER_POLL):
        content = spool.read(names.journal(number))
        verdicts += verdicts_in(content[offset:])
        if len(content) < JOURNAL_BYTES:
            return Reading(verdicts, (number, content.rfind(b"\n") + 1))
        number, offset = number + 1, 0
    return Reading(verdicts, (number, offset), complete=False)


def verdicts_in(lines: bytes) -> Iterator[Verdict]:
    for line in lines.split(b"\n"):
        with suppress(ValueError, RecursionError, KeyError):  # the last line may be half written
            yield verdict_of(msgspec.json.decode(line, type=Entry))


def verdict_of(entry: Entry) -> Verdict:
    awaited = {"result": entry.result_bytes} if entry.result_bytes else {}
    if entry.verdict == "done":
        awaited = {"result": entry.result_bytes, "report": entry.report_bytes}
    attempt = replace(attempt_of(entry.attempt), awaited=awaited)
    return Verdict(entry.id, entry.verdict, attempt, entry.errors, entry.in_doubt)


def attempt_of(report: Mapping[str, Any]) -> Attempt:
    """Turn a job's report, which may hold anything, into an Attempt.

    If the report is malformed, the fields that the POST script sets are still kept.
    """
    try:
        own: dict[str, Any] = {**report, "result": None, "report": None, "awaited": {}}
        attempt = msgspec.convert(own, Attempt, str_keys=True)
    except msgspec.ValidationError as error:
        trusted = {name: report[name] for name in _SET_BY_POST_SCRIPT if name in report}
        return Attempt(**trusted, message=f"The job's report is malformed: {error}"[:MAX_MESSAGE])
    few = sum(1 + len(ranges) for ranges in (attempt.lumis or {}).values()) <= FEW_LUMI_RANGES
    return replace(
        attempt,
        message=attempt.message[:MAX_MESSAGE],
        site=attempt.site and attempt.site[:100],
        lumis=attempt.lumis if few else None,
    )


def from_event_log(spool: Spool, unfinished: Nodes, *, over: bool) -> tuple[list[Verdict], list[str]]:
    """Judge attempts by DAGMan's event log. Return the verdicts, and what was not understood.

    Until the DAG is `over`, only a success is certain, so no other verdict is returned.
    """
    if not unfinished:
        return [], []
    attempts, errors = _read_event_log(spool)
    logged = {events.condor_id for events in attempts}
    seen = {node.condor_id for node in unfinished.values() if node.condor_id}
    errors += [f"job {condor_id} was in the queue, and has no event" for condor_id in sorted(seen - logged)]
    packs = _packs_with(spool, unfinished)
    unlogged = _without_events(unfinished) if errors else {}
    ends = {pack: Events("") for pack, ids in packs.items() if not unlogged.keys().isdisjoint(ids)}
    ends |= {events.job_id: events for events in attempts if events.job_id in packs}
    ends = {pack: events for pack, events in ends.items() if over or events.status is not None}
    of_packs = [
        v for v in _judge_packs(spool, packs, ends) if v.id in unfinished and (over or v.word == "done")
    ]
    packed = {job_id for ids in packs.values() for job_id in ids}
    unfinished = {job_id: node for job_id, node in unfinished.items() if job_id not in packed}
    latest: dict[str, Events] = {}
    for events in attempts:
        if events.job_id in unfinished and not _succeeded(latest.get(events.job_id)):
            latest[events.job_id] = events
    latest = {i: events for i, events in latest.items() if not _is_judged(events, unfinished[i])}
    if errors:
        # An event that was not understood may have been a job's success.
        successes = _as_events(_history(spool, _SUCCEEDED), unfinished)
        latest = {**_without_events(unfinished), **latest, **successes}
    certain = {job_id: events for job_id, events in latest.items() if over or _succeeded(events)}
    return [*of_packs, *_judge_attempts(spool, unfinished, certain, ask_all=bool(errors))], errors


def from_history(spool: Spool, unfinished: Nodes) -> tuple[list[Verdict], bool]:
    """Find successes in the schedd's history, for a DAG that was forced out and has no spool folder.

    Also return whether the history reaches back far enough to hold them all.
    """
    history = _history(spool, any_of(_SUCCEEDED, Expr(f"isString({PACKED_JOBS}) && NumShadowStarts > 0")))
    verdicts = list(_judge_attempts(spool, unfinished, _as_events(history, unfinished), ask_all=False))
    for ad in (ad for ad in history if ad.get(PACKED_JOBS)):
        events = Events(f"{ad['ClusterId']}.0", 0 if ad.get("ExitCode") == 0 else None)
        events.started = True
        verdicts += _judge_pack(spool, events, jobs_in(ad), "")
    return verdicts, history.is_whole


def _packs_with(spool: Spool, nodes: Nodes) -> dict[str, list[str]]:
    """Return the jobs of each pack that has one of these."""
    if all(node.asked.per_slot == 1 for node in nodes.values()):
        return {}
    lines = map(str.split, spool.read(names.PACKS).decode().splitlines())
    return {ids[0]: ids for ids in lines if not nodes.keys().isdisjoint(ids)}


def _judge_packs(
    spool: Spool, packs: Mapping[str, Sequence[str]], ends: Mapping[str, Events]
) -> Iterator[Verdict]:
    left = dict(ends)
    # Fetching a missing file is slow, and a pack that is known not to have started has none.
    wanted = {
        names.report(pack, 0): pack
        for pack, events in ends.items()
        if events.started or not events.condor_id or events.status not in (None, REMOVED)
    }
    for path in spool.files([f"{names.JOBS}/{name}" for name in wanted]):
        pack = wanted[path.name]
        yield from _judge_pack(spool, left.pop(pack), packs[pack], str(path))
    for pack, events in left.items():
        yield from _judge_pack(spool, events, packs[pack], "")


def _judge_pack(spool: Spool, events: Events, ids: Sequence[str], reports: str) -> Iterator[Verdict]:
    jobs = spool.services.settings.jobs
    policy = Policy(jobs.retry_exit_codes, may_retry=jobs.retries > 0, dag_stopped=True)
    for one in judge_pack(events, ids, reports, policy):
        entry = Entry(one.id, one.verdict, one.result_bytes, one.attempt, one.report_bytes, (), one.in_doubt)
        yield verdict_of(entry)


def _read_event_log(spool: Spool) -> tuple[list[Events], list[str]]:
    for path in spool.files([names.NODES_LOG]):
        with path.open(encoding="utf-8", errors="replace") as lines:
            attempts, errors = read_events(lines)
        named = {events.job_id for events in attempts} - {""}
        known = spool.services.store.nodes(spool.record.name, [spool.round.number]).get(
            spool.round.number, {}
        )
        return attempts, errors + [f"Job{i} is no node of this DAG" for i in sorted(named - known.keys())]
    return [], []


def _succeeded(events: Events | None) -> bool:
    return events is not None and events.status == 0


def _is_judged(events: Events, node: Node) -> bool:
    return any(attempt.condor_id == events.condor_id for attempt in node.attempts)


def _without_events(unfinished: Nodes) -> dict[str, Events]:
    """Return empty events for the jobs that may have run unnoticed.

    DAGMan submits jobs in order, so of those never seen in the queue only the first are taken.
    """
    unseen = sorted(
        (i for i, node in unfinished.items() if node.state is JobState.UNSUBMITTED), key=job_order
    )
    left_out = set(unseen[UNSEEN_REPORTS:])
    return {job_id: Events("") for job_id in unfinished if job_id not in left_out}


def _history(spool: Spool, which: Expr) -> History:
    assert spool.round.schedd
    nodes = all_of(jobs_of(spool.record, spool.round), IS_NODE, which)
    since = spool.record.created - CLOCK_SLACK_S
    attributes = ["CRAB_Id", "ClusterId", PACKED_JOBS, "ExitCode"]
    return spool.services.condor.history(spool.round.schedd, nodes, attributes, since)


def _as_events(ads: History, unfinished: Nodes) -> dict[str, Events]:
    found = {
        str(ad.get("CRAB_Id")): Events(f"{ad['ClusterId']}.0", 0) for ad in ads if not ad.get(PACKED_JOBS)
    }
    return {job_id: events for job_id, events in found.items() if job_id in unfinished}


def _judge_attempts(
    spool: Spool, nodes: Nodes, attempts: Mapping[str, Events], *, ask_all: bool
) -> Iterator[Verdict]:
    """Unless `ask_all`, a job that has not started is taken to have no report."""
    jobs, killed = spool.services.settings.jobs, from_ranges(spool.record.killed_jobs)
    retries = {job_id: max(events.retry, len(nodes[job_id].attempts)) for job_id, events in attempts.items()}
    wanted = [
        f"{names.JOBS}/{names.report(job_id, retries[job_id])}"
        for job_id, events in attempts.items()
        if not _succeeded(events) and (events.started or ask_all)
    ]
    reports = {path.name: read_report(str(path)) for path in spool.files(wanted)}
    for job_id, events in attempts.items():
        retry, name = retries[job_id], names.report(job_id, retries[job_id])
        policy = Policy(
            jobs.retry_exit_codes, may_retry=retry < jobs.retries, killed=job_id in killed, dag_stopped=True
        )
        word, attempt = judge(events, reports.get(name), policy)
        has_files = word == "done" or name in reports
        if has_files or events.started or (word != "stopped" and events.status is not None):
            attempt = {**attempt, "retry": retry, "condor_id": events.condor_id}
            yield verdict_of(Entry(job_id, word, GUESSED_BYTES * has_files, attempt))
