"""The name of every Redis key of ours, and the indexes that follow from a record.

docs/architecture.md says what each holds.
"""

import re

from worker.errors import SettingsError
from worker.model.record import Record
from worker.model.request import LOCAL
from worker.model.states import Status
from worker.model.waiting import waiting_for

ALL = "tw:all"
DUE = "tw:due"
ENDED = "tw:ended"
OUTBOX = "tw:outbox"
WAITING = "tw:waiting"
SCHEDDS = "tw:schedds"
LOCATIONS = "tw:locations"
EVENTS = "tw:events"
WORKERS = "tw:workers"
LIMITS = "tw:limits"
TIMINGS = "tw:timings:1"
"""Ends in the version of its format."""
LAST_SEATED = "tw:last-turn"
EXPLAINED = "tw:idle-explained"
ORPHANS_SOUGHT = "tw:orphans-sought"
DOCTOR = "tw:doctor"
HELD_UP = "tw:held-up"
TO_COLLECT = "tw:to-collect"
TO_COLLECT_SLOWLY = "tw:to-collect-slowly"
"""Format 2 had this second queue. CollectResults moves its tasks to the first."""
TO_DELIVER = "tw:to-deliver"
UNREADABLE = "tw:unreadable"
BEHIND = "tw:behind"
COLLECTED_UP_TO = "tw:collected-up-to"
UNKNOWN_DAGS = "tw:unknown-dags"
CONFIRMED = "tw:confirmed"
NOTHING = "tw:nothing"
ARTIFACT_SPACE = "tw:artifact-space"
REFUSED_SIZES = "tw:refused-sizes"
DISCARDED = "tw:discarded"
HUNG = "tw:hung"
COMPARED = "tw:compared"
FOLDERS = "tw:folders"

_OUR_PREFIXES = (
    *("history", "timeline"),
    *("deleted", "unwanted", "recovers", "task", "copy", "log", "proxy", "user", "status", "collector"),
    *("recurring", "watched", "seats", "queue", "stats", "timings", "jobs"),
)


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


def unwanted(schedd: str) -> str:
    return f"tw:unwanted:{schedd}"


def recovers(name: str) -> str:
    return f"tw:recovers:{name}"


def of_user(user: str) -> str:
    return f"tw:user:{user}"


def in_status(status: str) -> str:
    return f"tw:status:{status}"


def collector(name: str | None) -> str:
    return f"tw:collector:{name}"


def recurring(action: str, subject: str) -> str:
    return f"tw:recurring:{action}:{subject}"


def watched(schedd: str) -> str:
    return f"tw:watched:{schedd}"


def seats(schedd: str) -> str:
    return f"tw:seats:{schedd}"


def queue(schedd: str) -> str:
    return f"tw:queue:{schedd}"


def stats(schedd: str) -> str:
    return f"tw:stats:{schedd}"


def history(schedd: str) -> str:
    return f"tw:history:{schedd}"


def timeline(schedd: str) -> str:
    return f"tw:timeline:{schedd}"


def key_prefix(plugin: str) -> str:
    """Return what a plugin's own Redis keys must begin with. Give it the plugin's entry-point name."""
    if not re.fullmatch(r"[\w.-]+", plugin) or plugin in _OUR_PREFIXES:
        raise SettingsError(f"A plugin cannot keep Redis keys under the name {plugin!r}. Choose another.")
    return f"tw:{plugin}:"


def indexes(record: Record | None) -> dict[tuple[str, str], float]:
    """Return (sorted set, member) with its score for every index that lists the record."""
    if record is None:
        return {}
    name = record.name
    entries = {(key, name): record.created for key in (ALL, of_user(record.user), in_status(record.status))}
    if record.requeued and record.status in (Status.NEW, Status.QUEUED):
        entries[in_status(record.status), name] = record.requeued
    if record.step and record.step.overdue is not None:
        entries[DUE, name] = record.step.overdue
    if record.ended and not record.live_rounds and not record.files_on_their_way:
        entries[ENDED, name] = record.updated
    if record.recovered_as:
        entries[recovers(record.recovered_as), name] = record.updated
    for key in map(queue, record.waiting_for):
        entries[key, name] = entries[WAITING, name] = record.waiting_since or 0
    for round_ in record.rounds:
        if round_.schedd is None:
            continue
        if round_.live or round_.unsent:
            entries[seats(round_.schedd), f"{name}/{round_.number}"] = 0
        if round_.watched:
            entries[watched(round_.schedd), name] = 0
        if round_.uncollected:
            entries[TO_COLLECT, name] = record.collect_at
        if round_.undelivered:
            entries[TO_DELIVER, name] = record.deliver_at
    if waiting_for(record):
        entries[HELD_UP, name] = record.created
    return entries


def is_reported(record: Record) -> bool:
    return record.origin != LOCAL
