"""Which task each sample of a campaign has, and whether all of them have ended.

A campaign is one hash. It lists every sample before the first is submitted, and keeps a sample whose task was
deleted, so that a campaign that lacks a sample never passes for whole.
"""

import secrets
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from redis import Redis, ResponseError

from worker.contracts.storage import RedisCommand, TaskStore
from worker.errors import Fail, Refuse
from worker.model.base import Frozen, dump, load
from worker.model.events import campaign_ended
from worker.model.record import Record
from worker.model.request import Label
from worker.model.states import Status
from worker.model.waiting import INPUT_FAILED
from worker.store import keys
from worker.store.recoveries import has_taken_over

UNSUBMITTED, DELETED, UNREADABLE = "UNSUBMITTED", "DELETED", "UNREADABLE"
"""The status of a sample that lacks a task."""

# Fields of the hash beside the samples, whose names have no dot.
_CHANGES = ".changes"
"""Counts its tasks' starts and ends, so that of two that end together exactly one is the last."""
_ANNOUNCED = ".announced"
_INPUT = ".input"
"""The whole name of the campaign that this one reads, or nothing."""

Guarded = tuple[list[RedisCommand], list[RedisCommand]]
"""The conditions of a write, and its commands."""


class Entry(Frozen, frozen=True, kw_only=True):
    """A sample, as the campaign's hash holds it."""

    task: str | None = None
    """Its first task. None until that is stored."""
    claim: str = ""
    """A random name that the task has to show. It also claims a folder that is the task's storageSite."""
    replaces: str | None = None
    """Until it has its task: the one that it had before."""


@dataclass(frozen=True)
class Sample:
    """A task with its recoveries and its merge, as their records stood at one moment."""

    task: str | None
    tasks: Sequence[Record]
    """The first task, then its recoveries."""
    merges: Sequence[Record]
    """The merge, then its recoveries."""
    lacking: str | None
    """UNSUBMITTED, DELETED or UNREADABLE, if one of these tasks is."""
    live: Sequence[Record]
    """Those that can go on without their user. One that waits for a failed input cannot."""

    @property
    def current(self) -> Record | None:
        """The task that says how the sample stands: the merge only once the data is whole."""
        own = latest(self.tasks)
        return latest(self.merges) or own if own and own.status is Status.COMPLETED else own

    @property
    def status(self) -> str:
        return self.lacking or (self.current.status if self.current else UNSUBMITTED)


def latest(tasks: Sequence[Record]) -> Record | None:
    """Of a task and its recoveries, return the one that has not ended, or else the last."""
    return next((task for task in tasks if not task.ended), tasks[-1]) if tasks else None


def status_of(samples: Collection[Sample]) -> Status:
    if any(sample.live for sample in samples):
        return Status.SUBMITTED
    others = {sample.status for sample in samples} - {Status.COMPLETED}
    return Status.KILLED if others == {Status.KILLED} else Status.FAILED if others else Status.COMPLETED


class Records:
    """Reads each record once, and many in one call. The `known` ones take the place of the stored ones."""

    def __init__(self, store: TaskStore, *known: Record) -> None:
        self._store = store
        self._read: dict[str, Record | None] = {record.name: record for record in known}

    def samples(self, entries: Mapping[str, Entry]) -> dict[str, Sample]:
        self._fetch(entry.task for entry in entries.values())
        return {name: self.sample(entry.task) for name, entry in entries.items()}

    def sample(self, task: str | None) -> Sample:
        """This works for a task of no campaign too."""
        tasks, merges, lacking = self._tasks(task)
        # A merge is deleted only after its task, so one that is not there has yet to be submitted.
        if task is None or (lacking == DELETED and tasks and not (merges or tasks[-1].recovered_as)):
            lacking = UNSUBMITTED
        return Sample(task, tasks, merges, lacking, [t for t in (*tasks, *merges) if not self.is_over(t)])

    def is_over(self, record: Record) -> bool:
        """Whether a task has ended, or waits for an input that has failed.

        The input is read too, since the task may have yet to notice that it was resubmitted.
        """
        if not (step := record.step) or step.wait_code != INPUT_FAILED:
            return record.ended
        tasks, merges, _ = self._tasks(record.input_task)
        parts = [tasks] if record.name in (merge.name for merge in merges) else [tasks, merges]
        inputs = [task for part in parts for task in part]
        has_failed = any(part[-1].status is not Status.COMPLETED for part in parts if part)
        is_current = step.parked and all(record.updated >= task.updated for task in inputs)
        return (has_failed or is_current) and all(map(self.is_over, inputs))

    def _tasks(self, first: str | None) -> tuple[list[Record], list[Record], str | None]:
        tasks, lacking = self._with_recoveries(first)
        merges, lacking_merge = self._with_recoveries(tasks[0].merged_as if tasks else None)
        return tasks, merges, lacking or lacking_merge

    def _with_recoveries(self, name: str | None) -> tuple[list[Record], str | None]:
        found: list[Record] = []
        while name and name not in (record.name for record in found):
            self._fetch([name])
            if not (record := self._read[name]):
                return found, UNREADABLE if self._store.exists(name) else DELETED
            if found and not has_taken_over(record):
                break
            found.append(record)
            name = record.recovered_as
        return found, None

    def _fetch(self, names: Iterable[str | None]) -> None:
        if wanted := [name for name in names if name and name not in self._read]:
            records = self._store.get_many(wanted)
            self._read |= dict.fromkeys(wanted) | {record.name: record for record in records}
            self._fetch(name for record in records for name in (record.recovered_as, record.merged_as))


def is_over(store: TaskStore, record: Record) -> bool:
    """Whether a task has ended, or waits for an input that has failed."""
    return Records(store, record).is_over(record)


def whole_name(user: str, campaign: str) -> str:
    """No task's name has a slash."""
    return f"{user}/{campaign}"


class Campaigns:
    """A campaign is named by its `whole_name`."""

    def __init__(self, redis: Redis, store: TaskStore) -> None:
        self._redis: Any = redis
        self._store = store

    def exists(self, name: str) -> bool:
        return bool(self._redis.exists(keys.campaign(name)))

    def entries(self, name: str) -> dict[str, Entry]:
        """Return the samples in order of name; none if there is no such campaign.

        A campaign that reads another has all of that one's samples, also those that were added later.
        """
        found, seen = dict[str, Entry](), set[str]()
        while name and name not in seen:
            try:
                stored = {
                    key.decode(): data for key, data in self._redis.hgetall(keys.campaign(name)).items()
                }
                for sample in (field for field in stored if not field.startswith(".")):
                    found.setdefault(sample, Entry() if seen else load(stored[sample], Entry))
                seen.add(name)
                name = stored.get(_INPUT, b"").decode()
            except (ValueError, ResponseError) as error:
                raise Fail(f"The campaign {name} cannot be read: {error}") from None
        return dict(sorted(found.items()))

    def samples(self, name: str) -> dict[str, Sample]:
        return Records(self._store).samples(self.entries(name))

    def successor(self, first: Record) -> Entry | None:
        """If --again has given a task's sample another task, return the sample as it is now."""
        if not (label := first.label):
            return None
        stored = self._redis.hget(keys.campaign(whole_name(first.user, label.campaign)), label.sample)
        entry = load(stored, Entry) if stored else None
        return entry if entry and entry.task != first.name else None

    def reserve(self, name: str, new: Mapping[str, str | None], dropped: Collection[str]) -> dict[str, Entry]:
        """List samples that are about to be submitted, and return them with their claims.

        `new` has the task that each sample gives up, if any. A sample that has another by now is left out.
        The `dropped` samples are forgotten, unless they have a task.
        """
        key = keys.campaign(name)

        def write(together: Any) -> dict[str, Entry]:
            entries, reserved = self.entries(name), {}
            together.multi()
            for sample, given_up in new.items():
                if (old := entries.get(sample, Entry())).task in (None, given_up):
                    claim = old.claim or secrets.token_hex(8)
                    reserved[sample] = Entry(claim=claim, replaces=old.task or old.replaces)
                    together.hset(key, sample, dump(reserved[sample]))
            for sample in dropped:
                if not entries.get(sample, Entry()).task:
                    together.hdel(key, sample)
            together.hincrby(key, _CHANGES)
            return reserved

        return dict(self._redis.transaction(write, key, value_from_callable=True))

    def on_accepting(self, record: Record, label: Label) -> Guarded:
        """Give a sample its task, in the write that stores the task. Raise Refuse if it has one."""
        key = keys.campaign(whole_name(record.user, label.campaign))
        stored = self._redis.hget(key, label.sample)
        if not stored or load(stored, Entry).claim != label.claim:
            raise Refuse(f"Another command has changed the sample {label.sample} meanwhile.")
        source = label.input_campaign and whole_name(record.user, label.input_campaign)
        write: RedisCommand = ("HSET", key, label.sample, dump(Entry(task=record.name)), _INPUT, source)
        return [("EXPECT", stored, "HGET", key, label.sample)], [write]

    def on_writing(self, old: Record | None, new: Record) -> Guarded:
        """Queue the campaign's end for the listeners, in the write that ends its last task.

        It is queued again only after a task has started again, and a kill is no start.
        """
        if new.label and not (old and _phase(old) == _phase(new)):
            with suppress(Fail, ResponseError):  # a damaged campaign must not stop its tasks
                return self._on_start_or_end(whole_name(new.user, new.label.campaign), new)
        return [], []

    def _on_start_or_end(self, name: str, record: Record) -> Guarded:
        key = keys.campaign(name)
        changes, announced = self._redis.hmget(key, _CHANGES, _ANNOUNCED)
        if not (changes and changes.isdigit()):
            return [], []
        commands: list[RedisCommand] = [("HINCRBY", key, _CHANGES, 1)]
        if not any(_phase(record)):
            return [], commands if record.kill else [*commands, ("HDEL", key, _ANNOUNCED)]
        samples = [] if announced else [*Records(self._store, record).samples(self.entries(name)).values()]
        if samples and not any(sample.live or sample.lacking == UNSUBMITTED for sample in samples):
            event = campaign_ended(record, status_of(samples), Counter(str(s.status) for s in samples))
            commands += [("HSET", key, _ANNOUNCED, 1), ("XADD", keys.EVENTS, "*", "event", dump(event))]
        return [("EXPECT", changes, "HGET", key, _CHANGES)], commands

    def on_deleting(self, record: Record) -> list[RedisCommand]:
        """A campaign is deleted with the last task of its samples."""
        with suppress(Fail):
            if record.label:
                name = whole_name(record.user, record.label.campaign)
                tasks = {entry.task for entry in self.entries(name).values() if entry.task}
                others = [keys.task(task) for task in tasks - {record.name}]
                if record.name in tasks and not (others and self._redis.exists(*others)):
                    return [("DEL", keys.campaign(name))]
        return []


def _phase(record: Record) -> tuple[bool, bool]:
    return record.ended, bool(record.step and record.step.wait_code == INPUT_FAILED)
