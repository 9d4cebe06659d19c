"""Reads the truth about a round from its spool folder, and copies its results to the artifact store."""

import re
import tempfile
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from actions.dag import names
from actions.following.unjudged import attempt_from, last_started
from worker.api import Attempt, Frozen, Nodes, Record, Round, Services, replace
from worker.condor.dags import dag_of

BATCH = 200
FILES_PER_LOOK = 1000
BYTES_PER_LOOK = 256 << 20
"""A round with more to fetch continues at the next look, so that it holds up no other."""
MAX_MESSAGE = 2000
NODE_FAILED = 6
UNJUDGED_BYTES = 256 << 10
"""A guess at the size of a result that the journal does not list."""

_NODE_STATUS = re.compile(r'Node = "Job([\d-]+)";\s*NodeStatus = (\d+);')


class Entry(Frozen, frozen=True):
    """A line of the POST script's journal."""

    id: str
    verdict: str
    """done, retry or failed; or stopped, for an attempt that no POST script saw."""
    result_bytes: int
    attempt: dict[str, Any]


Journal = dict[tuple[str, int], Entry]
"""By job id and retry."""


@dataclass(frozen=True)
class Spool:
    attempts: dict[str, tuple[Attempt, ...]] = field(default_factory=dict)
    verdicts: dict[str, str] = field(default_factory=dict)
    """Of each job's last attempt."""
    failed_for_good: frozenset[str] = frozenset()
    """By DAGMan's own account."""
    kept: dict[str, str] = field(default_factory=dict)
    errors: str = ""
    """What the DAG job wrote to its standard error."""
    complete: bool = True


def read_spool(services: Services, record: Record, round_: Round, known: Nodes, *, last_time: bool) -> Spool:
    artifacts = services.artifacts.of(record.name)
    wanted = [names.NODE_STATE, names.JOURNAL, *([names.DAGMAN_LOG, names.DAG_ERRORS] if last_time else [])]
    texts, kept = {}, {}
    for path in _fetched(services, record, round_, wanted):
        if last_time:
            kept[path.name] = artifacts.put_file(path)
        if path.name != names.DAGMAN_LOG:
            texts[path.name] = path.read_text(encoding="utf-8", errors="replace")
    journal = _journal(texts.get(names.JOURNAL, ""), known)
    if last_time:
        journal = dict(sorted({**journal, **_unjudged(services, record, round_, known, journal)}.items()))
    stored = {(job_id, attempt.retry): attempt for job_id, node in known.items() for attempt in node.attempts}
    entries, new = _share_of_this_look(journal, stored)
    results = {
        path.name: artifacts.put_file(path)
        for path in _fetched(services, record, round_, [f"{names.JOBS}/{name}" for name in new])
    }
    attempts: dict[str, tuple[Attempt, ...]] = {}
    for key, entry in entries.items():
        attempt = stored.get(key) or replace(_attempt(entry), result=results.get(names.result(*key)))
        attempts[entry.id] = (*attempts.get(entry.id, ()), attempt)
    statuses = _NODE_STATUS.findall(texts.get(names.NODE_STATE, ""))
    return Spool(
        attempts,
        {entry.id: entry.verdict for entry in entries.values()},
        frozenset(job_id for job_id, status in statuses if int(status) == NODE_FAILED),
        kept,
        texts.get(names.DAG_ERRORS, "").strip()[-MAX_MESSAGE:],
        complete=len(entries) == len(journal),
    )


def _unjudged(services: Services, record: Record, round_: Round, known: Nodes, journal: Journal) -> Journal:
    """The jobs that were running when their DAG stopped have sent their logs all the same."""
    last = {entry.id: entry for entry in journal.values()}
    unfinished = [job_id for job_id in known if job_id not in last or last[job_id].verdict == "retry"]
    started: dict[str, str] = {}
    for path in _fetched(services, record, round_, [names.NODES_LOG] if unfinished else []):
        with path.open(encoding="utf-8", errors="replace") as events:
            started = last_started(events)
    judged = {entry.attempt["condor_id"] for entry in journal.values()}
    keys = {
        names.report(job_id, retry): (job_id, retry)
        for job_id in unfinished
        if job_id in started and started[job_id] not in judged
        for retry in [last[job_id].attempt["retry"] + 1 if job_id in last else 0]
    }

    def entry(job_id: str, retry: int, report: Path | None) -> Entry:
        attempt = attempt_from(report, retry, started[job_id])
        verdict = "done" if attempt["exit_code"] == 0 else "stopped"
        return Entry(job_id, verdict, UNJUDGED_BYTES if report else 0, attempt)

    entries = {key: entry(*key, None) for key in keys.values()}
    # A look may have taken some of them in already, and with them their verdicts.
    new = [name for name, (job_id, retry) in keys.items() if len(known[job_id].attempts) <= retry]
    for path in _fetched(services, record, round_, [f"{names.JOBS}/{name}" for name in new]):
        entries[keys[path.name]] = entry(*keys[path.name], path)
    return entries


def _share_of_this_look(journal: Journal, stored: Container[tuple[str, int]]) -> tuple[Journal, list[str]]:
    """Return the entries to take in now, and the result files to fetch for them."""
    entries: Journal = {}
    files: list[str] = []
    size = 0
    for key, entry in journal.items():
        if key not in stored:
            if size >= BYTES_PER_LOOK or len(files) >= FILES_PER_LOOK:
                continue
            if entry.result_bytes:
                files.append(names.result(*key))
                size += entry.result_bytes
        entries[key] = entry
    return entries, files


def _fetched(services: Services, record: Record, round_: Round, files: Sequence[str]) -> Iterator[Path]:
    assert round_.schedd
    for start in range(0, len(files), BATCH):
        batch = files[start : start + BATCH]
        with tempfile.TemporaryDirectory(prefix="taskworker-") as folder:
            services.condor.fetch(round_.schedd, dag_of(record, round_), batch, Path(folder))
            paths = (Path(folder, Path(name).name) for name in batch)
            yield from (path for path in paths if path.is_file() and not path.is_symlink())


def _journal(text: str, known: Nodes) -> Journal:
    entries = {}
    for line in text.split("\n"):
        with suppress(msgspec.DecodeError, RecursionError):  # the last line may be half written
            entry = msgspec.json.decode(line, type=Entry)
            if entry.id in known:
                entries[entry.id, entry.attempt["retry"]] = entry
    return dict(sorted(entries.items()))


def _attempt(entry: Entry) -> Attempt:
    """A job can put anything in its report. What the POST script vouches for is kept in any case."""
    try:
        attempt = msgspec.convert(entry.attempt, Attempt, str_keys=True)
    except msgspec.ValidationError as error:
        vouched = {name: entry.attempt[name] for name in ("retry", "exit_code", "condor_id")}
        return Attempt(**vouched, message=f"The job's report is malformed: {error}"[:MAX_MESSAGE])
    return replace(attempt, message=attempt.message[:MAX_MESSAGE], site=attempt.site and attempt.site[:100])
