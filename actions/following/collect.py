"""CollectResults: copies attempts' reports and results from the schedds to the artifact store.

A success is accepted only here, when its report has been read and its result holds what the report lists.
"""

import os
import random
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

import msgspec

from actions.dag import names
from actions.dag.dag_job import COLLECTING_S
from actions.following.attempts import attempt_of
from actions.following.spool import BATCH, Spool
from actions.runtime.packs import Line, read_lines
from worker import clock
from worker.api import (
    MB,
    Artifacts,
    Attempt,
    JobReport,
    JobState,
    Nodes,
    Record,
    RecurringAction,
    Retry,
    Round,
    RoundState,
    Services,
    Settings,
    in_bulk,
    replace,
)
from worker.condor.dags import dag_of
from worker.condor.gateway import ScheddError
from worker.contracts.storage import Write
from worker.engine import steps
from worker.engine.each_task import record_errors
from worker.model.history import ids_with, with_jobs
from worker.model.jobs import failed_node, job_order, lost
from worker.model.record import UNCOLLECTED
from worker.model.waiting import Waiting, with_wait_reason
from worker.store import keys
from worker.store.results import DamagedResult, contents, stored_contents, unlike_report

MAX_REPORT_MB = 16
MAX_UNPACKED_MB = 20_000
STORED = "stored as {}\n"
"""All that a tidied spool folder keeps of a result. For a pack, it has an <id>=<artifact> for each job."""

_STORED = re.compile(STORED.format("([0-9a-f]{64})").encode())
_STORED_PACK = re.compile(STORED.format("(?:[0-9-]+=[0-9a-f]{64} ?)+").encode())
_REPORTED_FIELDS = {*Attempt.__struct_fields__} - {
    "retry",
    "condor_id",
    "result",
    "report",
    "awaited",
    "pack",
}

Key = tuple[str, int]
"""A job's id, and a retry."""

RUNS_PER_SCHEDD = 4
LOOK_AHEAD = 1000
"""How many due tasks are listed. It is large, so that one schedd's tasks do not hide the others'."""
JOBS_PER_RUN, RESULTS_PER_RUN = 500, BATCH // 2
"""A pack's jobs have one result between them. With their reports, a run's results take one fetch."""
QUICK_BYTES, MOST_BYTES = 8 * MB, 256 * MB
SMALL_ROUND = 1000
"""With more jobs than this, fetching DAGMan's log gets the longer time limit."""
MAX_TIMEOUTS_COUNTED = 4


@dataclass(frozen=True)
class Awaited:
    id: str
    attempt: Attempt

    @property
    def key(self) -> Key:
        return self.id, self.attempt.retry

    @property
    def size(self) -> int:
        return self.attempt.awaited["result"] + self.attempt.awaited.get("report", 0) * self.wants_report

    @property
    def wants_report(self) -> bool:
        return self.attempt.awaited.get("report", MAX_REPORT_MB * MB + 1) <= MAX_REPORT_MB * MB

    @property
    def report(self) -> str:
        return names.report(self.attempt.pack or self.id, self.attempt.retry)

    @property
    def result(self) -> str:
        return names.result(self.attempt.pack or self.id, self.attempt.retry)


def awaited_in(nodes: Nodes) -> Iterator[Awaited]:
    return (Awaited(i, attempt) for i, node in nodes.items() for attempt in node.attempts if attempt.awaited)


def collected(spool: Spool, batch: list[Awaited]) -> dict[Key, Attempt]:
    """Fetch the attempts' reports and results, and return the attempts as checked against them."""
    arrivals = [_Arrival(item, replace(item.attempt, awaited={})) for item in batch]
    takers: dict[str, Callable[[Path, Artifacts], None]] = {}
    packs: dict[str, _Pack] = defaultdict(_Pack)
    for arrival in arrivals:
        item = arrival.item
        if item.attempt.pack:
            pack = packs[item.attempt.pack]
            pack.arrivals.append(arrival)
            takers |= {item.report: pack.take_reports, item.result: pack.take_results}
        else:
            takers[item.result] = arrival.take_result
            takers |= {item.report: arrival.take_report} if item.wants_report else {}
    with spool.services.artifacts.of(spool.record.name).together() as artifacts:
        for path in spool.files([f"{names.JOBS}/{name}" for name in takers]):
            takers[path.name](path, artifacts)
    return {arrival.item.key: arrival.checked() for arrival in arrivals}


def given_up(batch: list[Awaited], why: str) -> dict[Key, Attempt]:
    attempts = {item.key: replace(item.attempt, awaited={}) for item in batch}
    return {key: attempt if attempt.exit_code else lost(attempt, why) for key, attempt in attempts.items()}


def with_attempts(nodes: Nodes, attempts: Mapping[Key, Attempt]) -> Nodes:
    changed = {}
    for job_id, node in nodes.items():
        new = tuple(attempts.get((job_id, old.retry), old) if old.awaited else old for old in node.attempts)
        site = (new[-1].site or node.site) if new and node.state.final else node.site
        changed[job_id] = replace(node, attempts=new, site=site)
        if node.state is JobState.FINISHED and new and new[-1].exit_code:
            changed[job_id] = failed_node(changed[job_id])
    return changed


@dataclass
class _Arrival:
    """The files fetched for one attempt. While `report` or `outputs` is a string, it says what is wrong."""

    item: Awaited
    attempt: Attempt
    report: JobReport | str = "its report is not at the schedd"
    outputs: dict[str, tuple[int, str]] | str = "its result is not at the schedd"

    def take_result(self, path: Path, artifacts: Artifacts) -> None:
        with path.open("rb") as file:
            known = _STORED.fullmatch(file.read(100))
            ref = known[1].decode() if known else artifacts.put_file(path)
            self.attempt = replace(self.attempt, result=ref)
            if self.attempt.exit_code:
                return
            try:
                self.outputs = (
                    stored_contents(artifacts, ref) if known else contents(file, MAX_UNPACKED_MB * MB)
                )
            except DamagedResult as error:
                self.outputs = f"its result is damaged: {error}"

    @in_bulk()
    def take_report(
        self, path: Path, artifacts: Artifacts, start: int = 0, size: int = MAX_REPORT_MB * MB
    ) -> None:
        with path.open("rb") as file:
            file.seek(start)
            content = file.read(size)
        attempt = self.attempt
        try:
            report = msgspec.json.decode(content, type=JobReport)
            fields = msgspec.json.decode(content, type=dict[str, msgspec.Raw])
            said = {name: msgspec.json.decode(fields[name]) for name in _REPORTED_FIELDS if name in fields}
            exit_code = msgspec.convert({**said, "retry": 0}, Attempt, str_keys=True).exit_code
        except (ValueError, RecursionError) as error:
            self.report = f"its report is malformed: {error}"
            return
        trusted = {name: getattr(attempt, name) for name in ("exit_code", "retry", "condor_id", "pack")}
        full = attempt_of({"ended": attempt.ended, **said, **trusted})
        self.attempt = replace(full, result=attempt.result, report=artifacts.put(content))
        self.report = f"its report gives the exit code {exit_code}" if exit_code else report

    def checked(self) -> Attempt:
        fault = None if self.attempt.exit_code else self._fault()
        return lost(self.attempt, fault) if fault else self.attempt

    def _fault(self) -> str | None:
        if not self.item.wants_report:
            return f"its report is larger than {MAX_REPORT_MB} MB"
        if isinstance(self.report, str):
            return self.report
        if isinstance(self.outputs, str):
            return None if self.report.all_at_storage else self.outputs
        return unlike_report(self.outputs, self.report)


@dataclass
class _Pack:
    """Cuts the two files of a pack into those of its jobs. The reports say where the results are."""

    arrivals: list[_Arrival] = field(default_factory=list)
    lines: dict[str, Line] = field(default_factory=dict)

    def take_reports(self, path: Path, artifacts: Artifacts) -> None:
        self.lines, _ = read_lines(str(path))
        for arrival in self.arrivals:
            if arrival.item.wants_report and (line := self.lines.get(arrival.item.id)):
                arrival.take_report(path, artifacts, line.report_at, line.report_bytes)

    def take_results(self, path: Path, artifacts: Artifacts) -> None:
        part = path.with_name("part")
        with path.open("rb") as file:
            tidied = _STORED_PACK.fullmatch(file.read(100 * (len(self.lines) + 1)))
            stored = dict(re.findall(r"([0-9-]+)=(\w+)", tidied[0].decode())) if tidied else {}
            for arrival in self.arrivals:
                job_id = arrival.item.id
                if job_id in stored:
                    part.write_text(STORED.format(stored[job_id]), encoding="utf-8")
                elif not tidied and (line := self.lines.get(job_id)):
                    _copy_part(file, line.result_at, line.result_bytes, part)
                else:
                    continue
                arrival.take_result(part, artifacts)
                part.unlink()


def _copy_part(file: IO[bytes], start: int, size: int, path: Path) -> None:
    file.seek(min(start, file.seek(0, os.SEEK_END)))
    with path.open("wb") as part:
        while block := file.read(min(size, MB)):
            size -= part.write(block)


class CollectResults(RecurringAction):
    """After each run a task goes to the back of the queue, so a large one does not block the others."""

    essential = True

    def period(self, settings: Settings) -> float:
        return min(settings.schedds.look_interval_s, 1) / 2

    def subjects(self, services: Services) -> Sequence[str]:
        _merge_queues(services.redis)
        due = services.store.up_to(keys.TO_COLLECT, clock.now(), LOOK_AHEAD)
        records = {record.name: record for record in services.store.get_many(due)}
        by_schedd = defaultdict(list)
        for name in due:
            rounds = records[name].rounds if name in records else ()
            by_schedd[next((round_.schedd for round_ in rounds if round_.uncollected), None)].append(name)
        return [name for queue in by_schedd.values() for name in queue[:RUNS_PER_SCHEDD]]

    def run(self, services: Services, subject: str) -> None:
        pause_s = 3 * services.settings.schedds.look_interval_s

        def later(record: Record) -> Record:
            return replace(record, collect_at=clock.now() + pause_s)

        records = services.store.get_many([subject])
        if not records:
            return services.store.put_off(subject, keys.TO_COLLECT)
        with record_errors(
            services, subject, Waiting.RESULTS, "Results cannot be copied from the schedd yet", later
        ):
            # Choose a round at random, so that a silent schedd does not block the task's other rounds.
            if rounds := [round_ for round_ in records[0].rounds if round_.uncollected]:
                _collect(services, records[0], random.choice(rounds))


def _collect(services: Services, record: Record, round_: Round) -> None:
    ids = sorted(ids_with(round_, UNCOLLECTED), key=job_order)[:JOBS_PER_RUN]
    awaited = list(awaited_in(services.store.jobs(record.name, round_.number, ids)))
    batch = _batch(awaited, record.collect_strain)
    is_last = round_.logs_awaited and len(batch) == len(awaited) and len(ids) < JOBS_PER_RUN
    is_large = sum(item.size for item in batch) > QUICK_BYTES or (is_last and round_.size > SMALL_ROUND)
    spool = Spool(services, record, round_, _deadline_s(services.settings, record.collect_strain, is_large))
    logs: dict[str, str] | None = None
    attempts: dict[Key, Attempt] = {}
    try:
        attempts = collected(spool, batch)
        if is_last:
            artifacts = services.artifacts.of(record.name)
            kept = (names.NODE_STATE, names.DAGMAN_LOG, names.DAG_ERRORS)
            logs = {path.name: artifacts.put_file(path) for path in spool.files(kept)}
    except Retry as error:
        if isinstance(error, ScheddError) and error.timed_out:
            services.store.update(record.name, _count_timeout)
        if why := _why_lost(spool, error):
            attempts, logs = given_up(awaited, why) | attempts, {}
        elif not attempts:
            raise
    services.dispatcher.update_and_wake(record.name, partial(_with_results, services, round_, attempts, logs))


def _deadline_s(settings: Settings, timeouts: int, is_large: bool) -> float:
    """Return the time limit of a fetch. It doubles with each timeout, up to what a run is allowed."""
    schedds = settings.schedds
    if not (timeouts or is_large):
        return schedds.call_deadline_s
    longest = max(schedds.transfer_deadline_s, 0.8 * settings.engine.recurring_time_limit_s)
    return min(schedds.transfer_deadline_s * (1 << timeouts), longest)


def _count_timeout(record: Record) -> Record:
    return replace(record, collect_strain=min(record.collect_strain + 1, MAX_TIMEOUTS_COUNTED))


def _batch(awaited: list[Awaited], timeouts: int) -> list[Awaited]:
    """Choose the smallest results. The jobs of a pack have one file, and so stay together."""
    by_file, sizes = defaultdict(list), Counter[str]()
    for item in awaited:
        by_file[item.result].append(item)
        sizes[item.result] += item.size
    files = sorted(by_file, key=sizes.__getitem__)[:RESULTS_PER_RUN]
    fitting = sum(total <= MOST_BYTES for total in accumulate(sizes[name] for name in files))
    return [item for name in files[: max(1, fitting >> 2 * timeouts)] for item in by_file[name]]


def _why_lost(spool: Spool, error: Retry) -> str | None:
    record, round_ = spool.record, spool.round
    assert round_.schedd
    if clock.now() > record.expires + COLLECTING_S:
        return f"its result could not be copied from {round_.schedd} within the task's life"
    if not isinstance(error, ScheddError):
        return None
    if round_.state is RoundState.ABANDONED:
        return f"its result was only at {round_.schedd}, which has been given up"
    if not spool.services.condor.query(round_.schedd, dag_of(record, round_), ["ClusterId"]):
        return f"its DAG left the queue of {round_.schedd} before its result was copied"
    return None


def _with_results(
    services: Services,
    round_: Round,
    attempts: Mapping[Key, Attempt],
    logs: dict[str, str] | None,
    record: Record,
) -> Record | Write:
    number = round_.number
    if number >= len(record.rounds) or record.rounds[number].token != round_.token:
        return record
    before = services.store.jobs(record.name, number, {job_id for job_id, _ in attempts})
    after = with_attempts(before, attempts)
    record = with_wait_reason(with_jobs(record, number, before, after), Waiting.RESULTS, "")
    if logs is not None:
        record = record.with_round(number, logs_awaited=False, spool=logs or record.rounds[number].spool)
    more = any(other.uncollected for other in record.rounds)
    record = replace(record, collect_at=clock.now() * more, collect_strain=0)
    if any(node.deliveries for node in after.values()):
        record = replace(record, deliver_at=min(record.deliver_at, clock.now()))
    has_failed = any(node.state is not before[job_id].state for job_id, node in after.items())
    wake = steps.wake if has_failed and not record.ended else steps.wake_for_files
    return Write(wake(record, services.settings), jobs={number: after})


def _merge_queues(redis: Any) -> None:
    """Move the tasks that format 2 kept in a second queue to the only one."""
    for name, due in redis.zrange(keys.TO_COLLECT_SLOWLY, 0, -1, withscores=True):
        redis.zadd(keys.TO_COLLECT, {name: due}, nx=True)
        redis.zrem(keys.TO_COLLECT_SLOWLY, name)
