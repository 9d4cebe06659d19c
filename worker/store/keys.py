"""The name of every Redis key of ours, and the declaration of each index.

docs/architecture.md says what each key holds. Its table of the indexes is generated from INDEXES.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from worker.errors import SettingsError
from worker.model.jobs import JobState
from worker.model.record import Record
from worker.model.states import Status
from worker.model.waiting import waiting_for

OUTBOX = "tw:outbox"
SCHEDDS = "tw:schedds"
LOCATIONS = "tw:locations"
EVENTS = "tw:events"
HEARTBEATS = "tw:heartbeats:1"
LIMITS = "tw:limits"
TIMINGS = "tw:timings:1"
"""Ends in the version of its format."""
LAST_DAG_SLOT = "tw:last-turn"
EXPLAINED = "tw:idle-explained"
ORPHANS_SOUGHT = "tw:orphans-sought"
DOCTOR = "tw:doctor"
TO_COLLECT_SLOWLY = "tw:to-collect-slowly"
"""Format 2 had this second queue. CollectResults moves its tasks to the first."""
UNREADABLE = "tw:unreadable"
BEHIND = "tw:behind"
COLLECTED_UP_TO = "tw:collected-up-to"
UNKNOWN_DAGS = "tw:unknown-dags"
CONFIRMED = "tw:confirmed"
ARTIFACT_SPACE = "tw:artifact-space"
REFUSED_SIZES = "tw:refused-sizes"
DISCARDED = "tw:discarded"
HUNG = "tw:hung"
CRASHED = "tw:crashed"
COMPARED = "tw:compared"
FOLDERS = "tw:folders"

_OUR_PREFIXES = (
    *("task", "copy", "jobs", "log", "proxy", "deleted", "unwanted", "campaign", "submitting"),
    *("collector", "survey", "recurring", "stats", "history", "timeline", "timings", "heartbeats"),
)
"""Besides those of the indexes."""


def task(name: str) -> str:
    return f"tw:task:{name}"


def copy(name: str, field: str) -> str:
    return f"tw:copy:{field}:{name}"


def copies(name: str) -> tuple[str, str]:
    return copy(name, "record"), copy(name, "request")


def jobs(name: str, round_number: int) -> str:
    return f"tw:jobs:{name}:{round_number}"


def log(name: str) -> str:
    return f"tw:log:{name}"


def proxy(name: str, round_number: int) -> str:
    return f"tw:proxy:{name}:{round_number}"


def deleted(name: str) -> str:
    return f"tw:deleted:{name}"


def campaign(name: str) -> str:
    return f"tw:campaign:{name}"


def submitting(campaign: str) -> str:
    return f"tw:submitting:{campaign}"


def unwanted(schedd: str) -> str:
    return f"tw:unwanted:{schedd}"


def collector(name: str | None) -> str:
    return f"tw:collector:{name}"


def survey(collector: str | None, part: str) -> str:
    return f"tw:survey:{collector}:{part}"


def recurring(action: str, subject: str) -> str:
    return f"tw:recurring:{action}:{subject}"


def stats(schedd: str) -> str:
    return f"tw:stats:{schedd}"


def history(schedd: str) -> str:
    return f"tw:history:{schedd}"


def timeline(schedd: str) -> str:
    return f"tw:timeline:{schedd}"


def key_prefix(plugin: str) -> str:
    """Return what a plugin's own Redis keys must begin with. Give it the plugin's entry-point name."""
    is_ours = plugin in _OUR_PREFIXES or any(index.key.startswith(f"tw:{plugin}:") for index in INDEXES)
    if is_ours or not re.fullmatch(r"[\w.-]+", plugin):
        raise SettingsError(f"A plugin cannot keep Redis keys under the name {plugin!r}. Choose another.")
    return f"tw:{plugin}:"


@dataclass(frozen=True)
class Index:
    """A sorted set that is derived from the records, and is changed in the same write as they are."""

    key: str
    """Ends in a placeholder such as <schedd> if there is one set for each value."""
    lists: str
    entries: Callable[[Record], Iterable[tuple[str, str, float]]]
    """Returns (value of the placeholder, member, score) for each of a record's entries."""

    def __call__(self, value: str) -> str:
        """Return the key with this value in its placeholder."""
        start, placeholder, _ = self.key.partition("<")
        return start + value if placeholder else start


INDEXES: list[Index] = []


def indexes(record: Record | None) -> dict[tuple[str, str], float]:
    """Return the score of each (key, member) under which a record is listed."""
    if record is None:
        return {}
    return {
        (index(value), member): score for index in INDEXES for value, member, score in index.entries(record)
    }


def _index_family(
    key: str, lists: str, entries: Callable[[Record], Iterable[tuple[str, str, float]]]
) -> Index:
    """Declare one set for each value of the key's placeholder."""
    INDEXES.append(index := Index(key, lists, entries))
    return index


def _index(key: str, lists: str, score: Callable[[Record], float | None]) -> str:
    """Declare one set of tasks' names. A score of None leaves the task out."""
    return _index_family(key, lists, lambda r: () if (at := score(r)) is None else [("", r.name, at)]).key


def _in_status_since(record: Record) -> float:
    is_waiting = record.status in (Status.NEW, Status.QUEUED)
    if is_waiting and record.input_task and not record.rounds:
        return record.updated  # A long wait for its input is no fault of the service.
    return record.requeued if is_waiting and record.requeued else record.created


def _unfinished_jobs(record: Record) -> int:
    return sum(record.counts.get(state, 0) for state in JobState if not state.final)


ALL = _index("tw:all", "Tasks, by age", lambda r: r.created)
of_user = _index_family("tw:user:<user>", "A user's tasks, by age", lambda r: [(r.user, r.name, r.created)])
in_status = _index_family(
    "tw:status:<status>",
    "Tasks in this status, by age. The age of a NEW or QUEUED task counts from its last restart",
    lambda r: [(r.status, r.name, _in_status_since(r))],
)
DUE = _index("tw:due", "Tasks, by when their step is overdue", lambda r: r.step.overdue if r.step else None)
UNFINISHED = _index(
    "tw:unfinished",
    "Tasks that have not ended, by their number of unfinished jobs, for which memory is kept",
    lambda r: None if r.ended else _unfinished_jobs(r),
)
ENDED = _index(
    "tw:ended",
    "Tasks that can expire, by their last change",
    lambda r: r.updated if r.ended and not r.live_rounds and not r.files_on_their_way else None,
)
WAITING = _index(
    "tw:waiting",
    "Tasks that wait for a DAG slot at any schedd, by the start of the wait",
    lambda r: (r.waiting_since or 0) if r.waiting_for else None,
)
queue = _index_family(
    "tw:queue:<schedd>",
    "Tasks that wait for a DAG slot at this schedd, by the start of the wait",
    lambda r: [(schedd, r.name, r.waiting_since or 0) for schedd in r.waiting_for],
)
dag_slots = _index_family(
    "tw:seats:<schedd>",
    "Rounds that hold a DAG slot at this schedd, as `<name>/<round>`",
    lambda r: [(x.schedd, f"{r.name}/{x.number}", 0) for x in r.rounds if x.schedd and (x.live or x.unsent)],
)
watched = _index_family(
    "tw:watched:<schedd>",
    "Tasks that may have a DAG at this schedd",
    lambda r: [(x.schedd, r.name, 0) for x in r.rounds if x.schedd and x.watched],
)
readers = _index_family(
    "tw:readers:<task>",
    "Tasks whose input is this task's outputs, by age",
    lambda r: [(r.input_task, r.name, r.created)] if r.input_task else [],
)
TO_COLLECT = _index(
    "tw:to-collect",
    "Tasks with results to copy from a schedd, by when that is due. "
    "Those that format 2 kept in `tw:to-collect-slowly` are moved here",
    lambda r: r.collect_at if any(x.schedd and x.uncollected for x in r.rounds) else None,
)
TO_DELIVER = _index(
    "tw:to-deliver",
    "Tasks with files for a delivery plugin, by when that is due",
    lambda r: r.deliver_at if any(x.schedd and x.undelivered for x in r.rounds) else None,
)
HELD_UP = _index(
    "tw:held-up",
    "Tasks that wait for something other than their jobs, by age",
    lambda r: r.created if waiting_for(r) else None,
)
