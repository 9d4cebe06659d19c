"""Reads the truth about a round from its spool folder, and copies its results to the artifact store."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from actions.dag import names
from worker.condor.dags import dag_of
from worker.model.base import Frozen, replace
from worker.model.jobs import Attempt, Nodes
from worker.model.record import Record, Round
from worker.services import Services

BATCH = 200
MAX_MESSAGE = 2000
NODE_FAILED = 6

_NODE_STATUS = re.compile(r'Node = "Job([\d-]+)";\s*NodeStatus = (\d+);')


class Entry(Frozen, frozen=True):
    """A line of the POST script's journal."""

    id: str
    verdict: str
    """done, retry or failed."""
    has_result: bool
    attempt: dict[str, Any]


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


def read_spool(services: Services, record: Record, round_: Round, known: Nodes, *, last_time: bool) -> Spool:
    artifacts = services.artifacts.of(record.name)
    wanted = [names.NODE_STATE, names.JOURNAL, *([names.DAGMAN_LOG, names.DAG_ERRORS] if last_time else [])]
    texts, kept = {}, {}
    for path in _fetched(services, record, round_, wanted):
        if last_time:
            kept[path.name] = artifacts.put_file(path)
        if path.name != names.DAGMAN_LOG:
            texts[path.name] = path.read_text(encoding="utf-8", errors="replace")
    entries = _journal(texts.get(names.JOURNAL, ""), known)

    stored = {(job_id, attempt.retry): attempt for job_id, node in known.items() for attempt in node.attempts}
    new = [names.result(*key) for key, entry in entries.items() if entry.has_result and key not in stored]
    results = {
        path.name: artifacts.put_file(path)
        for path in _fetched(services, record, round_, [f"{names.JOBS}/{name}" for name in new])
        if path.stat().st_size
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
    )


def _fetched(services: Services, record: Record, round_: Round, files: Sequence[str]) -> Iterator[Path]:
    assert round_.schedd
    for start in range(0, len(files), BATCH):
        batch = files[start : start + BATCH]
        with tempfile.TemporaryDirectory(prefix="taskworker-") as folder:
            services.condor.fetch(round_.schedd, dag_of(record, round_), batch, Path(folder))
            paths = (Path(folder, Path(name).name) for name in batch)
            yield from (path for path in paths if path.is_file() and not path.is_symlink())


def _journal(text: str, known: Nodes) -> dict[tuple[str, int], Entry]:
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
