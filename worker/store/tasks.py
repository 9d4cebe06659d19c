"""Task records in Redis. Every change is one compare-and-set that also keeps the indexes right."""

import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from redis import Redis, RedisError, ResponseError

from worker import clock
from worker.contracts.storage import DagSlot, NoRoom, RedisCommand, UnknownTask, Unreadable, Write
from worker.errors import Fail
from worker.model.base import dump, load, replace
from worker.model.events import TaskEvent, events_between
from worker.model.history import count_states, counted_alike, job_histories
from worker.model.job_ids import IdSet
from worker.model.jobs import Node, Nodes, job_order
from worker.model.record import Record
from worker.model.request import LOCAL, TaskRequest
from worker.model.states import Status, check_move
from worker.settings.core import StorageSettings
from worker.store import folders, keys
from worker.store.campaigns import Campaigns
from worker.store.connection import is_wrong_type
from worker.store.deleted import Deletions
from worker.store.job_fields import in_one_value, job_commands
from worker.store.replicas import Replicas, carries_guarantee
from worker.store.task_jobs import counts_by_ids

T = TypeVar("T")

MAX_LOG_LINES = 5000
_PUT_OFF_S = 20

# KEYS: a task, then some of its rounds. ARGV: fields of the task. Unlike MULTI, this works in a full Redis.
_READ = """
local reply = {redis.call('HMGET', KEYS[1], unpack(ARGV))}
for at = 2, #KEYS do reply[at] = redis.call('HGETALL', KEYS[at]) end
return reply
"""

# KEYS: a schedd's DAG slots and its queue, if a slot is claimed. ARGV: the number of slots, then commands,
# each preceded by its length. The first are conditions: EXPECT, a reply, and the command that must give it.
_COMPARE_AND_SET = """
local at = 2
while ARGV[at + 1] == 'EXPECT' do
    local last = at + tonumber(ARGV[at])
    if tostring(redis.call(unpack(ARGV, at + 3, last)) or 0) ~= ARGV[at + 2] then return 0 end
    at = last + 1
end
if KEYS[1] and redis.call('ZCARD', KEYS[1]) >= tonumber(ARGV[1]) then return -1 end
if KEYS[2] and redis.call('ZCARD', KEYS[2]) > 0 then return -1 end
while at <= #ARGV do
    local last = at + tonumber(ARGV[at])
    if ARGV[at + 1] == 'RPUSH' and redis.call('TYPE', ARGV[at + 2]).ok ~= 'list' then
        redis.call('DEL', ARGV[at + 2])
    end
    redis.call(unpack(ARGV, at + 1, last))
    at = last + 1
end
return 1
"""

# ARGV: an event's id, and the event.
_ANNOUNCE_ONCE = """
if redis.call('EXISTS', KEYS[1]) == 1 and redis.call('HSETNX', KEYS[1], 'announced:' .. ARGV[1], 1) == 1 then
    redis.call('XADD', KEYS[2], '*', 'event', ARGV[2])
end
"""

# KEYS: a task, and a queue. ARGV: the task's name, and when it is next due.
_PUT_OFF = """
if redis.call('EXISTS', KEYS[1]) == 1 then
    redis.call('ZADD', KEYS[2], 'XX', ARGV[2], ARGV[1])
else
    redis.call('ZREM', KEYS[2], ARGV[1])
end
"""


class TaskStore:
    def __init__(self, redis: Redis, replicas: Replicas | None = None) -> None:
        self._redis: Any = redis
        self._replicas = replicas or Replicas(redis, StorageSettings())
        self.deletions = Deletions(redis)
        self.campaigns = Campaigns(redis, self)
        self._script = redis.register_script(_COMPARE_AND_SET)
        self._read: Any = redis.register_script(_READ)
        self._announce_once = redis.register_script(_ANNOUNCE_ONCE)

    def get(self, name: str) -> Record | None:
        with self._of_right_type(name, "record"):
            return self._record(name, *self._redis.hmget(keys.task(name), "record", "revision"))

    def exists(self, name: str) -> bool:
        """Whether the task has a record, even one that cannot be read."""
        return bool(self._redis.exists(keys.task(name)))

    def require(self, name: str) -> Record:
        record = self.get(name)
        if record is None:
            raise UnknownTask(name, self.deletions.of(name))
        return record

    def get_many(self, names: Iterable[str]) -> list[Record]:
        names, records = list(names), []
        pipeline = self._redis.pipeline(transaction=False)
        for name in names:
            pipeline.hmget(keys.task(name), "record", "revision")
        for name, data in zip(names, pipeline.execute(raise_on_error=False), strict=True):
            with suppress(Unreadable), self._of_right_type(name, "record"):
                if isinstance(data, Exception):
                    raise data
                if record := self._record(name, *data):
                    records.append(record)
        return records

    def request(self, name: str) -> TaskRequest:
        with self._of_right_type(name, "request"):
            data = self._redis.hget(keys.task(name), "request")
        if data is None and self.exists(name):
            raise self._noted(name, Unreadable(name, "request", "it is missing"))
        if data is None:
            raise UnknownTask(name, self.deletions.of(name))
        return self._loaded(name, "request", data, TaskRequest)

    def nodes(self, name: str, numbers: Sequence[int]) -> dict[int, Nodes]:
        return self._read_rounds(name, numbers)[1] if numbers else {}

    def jobs(self, name: str, number: int, ids: Collection[str]) -> Nodes:
        if not ids:
            return {}
        with self._of_right_type(name, "jobs"):
            stored = zip(ids, self._redis.hmget(keys.jobs(name, number), list(ids)), strict=True)
        found = {job_id: self._loaded(name, "jobs", data, Node) for job_id, data in stored if data}
        if found or self._redis.exists(keys.jobs(name, number)):
            return found
        return {i: node for i, node in self.nodes(name, [number]).get(number, {}).items() if i in ids}

    def snapshot(self, name: str) -> tuple[Record, dict[int, Nodes]]:
        """Return a record with the jobs of all its rounds, as they stood at one moment."""
        rounds = 1
        while True:
            data, nodes = self._read_rounds(name, range(rounds), "record", "revision")
            if (record := self._record(name, *data)) is None:
                raise UnknownTask(name, self.deletions.of(name))
            if len(record.rounds) <= rounds:
                if short := [r.number for r in record.rounds if len(nodes.get(r.number, ())) < r.size]:
                    raise self._noted(name, Unreadable(name, "jobs", f"round {short[0]} lacks some"))
                return record, nodes
            rounds = len(record.rounds)

    def _read_rounds(
        self, name: str, numbers: Sequence[int], *fields: str
    ) -> tuple[list[bytes | None], dict[int, Nodes]]:
        with self._of_right_type(name, "record or jobs"):
            reply = self._read(
                [keys.task(name), *(keys.jobs(name, number) for number in numbers)],
                [*fields, *(in_one_value(number) for number in numbers)],
            )
        rounds: dict[int, Nodes] = {}
        for number, whole, flat in zip(numbers, reply[0][len(fields) :], reply[1:], strict=True):
            if flat:
                jobs = {job_id.decode(): data for job_id, data in zip(flat[::2], flat[1::2], strict=True)}
                # Most jobs of a large round are stored alike, until they run.
                loaded = {data: self._loaded(name, "jobs", data, Node) for data in set(jobs.values())}
                rounds[number] = {job_id: loaded[jobs[job_id]] for job_id in sorted(jobs, key=job_order)}
            elif whole:
                rounds[number] = self._loaded(name, "jobs", whole, Nodes)
        return reply[0][: len(fields)], rounds

    def _record(self, name: str, data: bytes | None, revision: bytes | None = None) -> Record | None:
        if data is None and revision is None:
            return None
        record = self._loaded(name, "record", data or b"", Record)
        if revision != b"%d" % record.revision:  # no write would ever go through
            raise self._noted(name, Unreadable(name, "record", "its revision is not the stored one"))
        return record

    @contextmanager
    def _of_right_type(self, name: str, part: str) -> Iterator[None]:
        try:
            yield
        except ResponseError as error:
            if not is_wrong_type(error):
                raise
            raise self._noted(name, Unreadable(name, part, "its Redis key is of the wrong type")) from None

    def _loaded(self, name: str, part: str, data: bytes, kind: type[T]) -> T:
        try:
            return load(data, kind)
        except (ValueError, RecursionError, Fail) as problem:
            raise self._noted(name, Unreadable(name, part, problem)) from None

    def _noted(self, name: str, error: Unreadable) -> Unreadable:
        with suppress(RedisError):
            if self._redis.sadd(keys.UNREADABLE, name):
                from worker.logs import get_logger  # slow to import, which `status` would feel

                get_logger().error(str(error), task=name)
        return error

    def unreadable(self) -> dict[str, str]:
        found = {}
        for name in sorted(_decoded(self._redis.smembers(keys.UNREADABLE))):
            try:
                with suppress(UnknownTask):
                    self.snapshot(name)
                    self.request(name)
            except Unreadable as error:
                found[name] = str(error)
            else:
                self._redis.srem(keys.UNREADABLE, name)
        return found

    def create(self, write: Write, *, over_revision: int = 0) -> Record | None:
        """Store a new task. Return None if its name is taken by a record of another revision."""
        return self._write(None, write, over_revision)

    def accept(self, record: Record, request: TaskRequest, recovered: Record | None = None) -> Record | None:
        """In one write, store a new task, claim its folder, and change the task that it recovers.

        `recovered` is the new record of that task, with the revision that it was read at. Return None if the
        name is taken, or if something has changed meanwhile. Raise Refuse if the folder is another task's.
        """
        expected: list[RedisCommand] = []
        also: list[RedisCommand] = []
        if request.label and request.label.claim:
            expected, also = self.campaigns.on_accepting(record, request.label)
            request = replace(request, label=record.label)
        if folder := folders.folder_of(request):
            self._add_earlier_claims()
            claim, count = folders.claim(self._redis, folder)
            expected.append(("EXPECT", count, "ZCARD", keys.FOLDERS))
            also.append(claim)
        if recovered:
            if (old := self.require(recovered.name)).revision != recovered.revision:
                return None
            expected.append(_at_revision(old.name, old.revision))
            also += self._commands(old, Write(recovered), old.revision)[1]
        return self._write(None, Write(record, request=request, also=also), expected=expected)

    def check_folder(self, request: TaskRequest) -> None:
        """Raise Refuse if `accept` would refuse the folder now."""
        if folder := folders.folder_of(request):
            folders.claim(self._redis, folder)

    def check_own_folder(self, name: str) -> None:
        """Raise Refuse if an earlier release let this task share its folder with another."""
        if folder := folders.folder_of(self.request(name)):
            self._add_earlier_claims()
            folders.check_is_not_shared(self._redis, folder)

    def _add_earlier_claims(self) -> None:
        def requests() -> Iterator[TaskRequest]:
            for name in self.names():
                with suppress(UnknownTask, Unreadable):
                    request = self.request(name)
                    if not any(r.status is Status.SUBMITREFUSED for r in self.get_many([name])):
                        yield request

        folders.add_earlier_claims(self._redis, requests())

    def update(
        self, name: str, change: Callable[[Record], Record | Write], known: Record | None = None
    ) -> Record:
        """Apply `change` to the newest record until the write goes through.

        Returning the record itself writes nothing. Passing `known` saves the first read.
        """
        while True:
            old = known or self.require(name)
            changed = change(old)
            if changed is old and known is None:
                return old
            known = None
            if changed is not old:
                new = self._write(old, changed if isinstance(changed, Write) else Write(changed))
                if new:
                    return new

    def delete(self, record: Record, also: Sequence[RedisCommand] = ()) -> bool:
        """Delete a task, unless it has changed since `record` was read."""
        self._add_earlier_claims()
        commands: list[RedisCommand] = [("ZREM", *entry) for entry in keys.indexes(record)]
        commands += [
            ("ZREM", keys.OUTBOX, record.name),
            ("DEL", keys.task(record.name), keys.log(record.name), *keys.copies(record.name)),
            *(("DEL", keys.jobs(record.name, round_.number)) for round_ in record.rounds),
            *self.campaigns.on_deleting(record),
            *also,
        ]
        return self._run(record.name, record.revision, commands)

    def _write(
        self, old: Record | None, write: Write, over_revision: int = 0, expected: Sequence[RedisCommand] = ()
    ) -> Record | None:
        revision = old.revision if old else over_revision
        new, commands = self._commands(old, write, revision)
        conditions, after = self.campaigns.on_writing(old, new)
        commands = [*expected, *conditions, *commands, *after]
        run = partial(self._run, new.name, revision, commands, write.dag_slot)
        written = self._replicas.confirmed(run) if carries_guarantee(old, new) else run()
        return new if written else None

    def _commands(self, old: Record | None, write: Write, revision: int) -> tuple[Record, list[RedisCommand]]:
        """Record and request also get a copy, from which `repair` restores all but the timeline."""
        new = replace(write.record, revision=revision + 1, updated=clock.now())
        if old and not write.corrects:
            check_move(old.status, new.status)
        with suppress(Unreadable):  # jobs that cannot be read must not hold up a kill
            if old and (write.nodes or not counted_alike(old, new) or self._are_in_a_later_round(write)):
                new = self._recounted(new, write)
        key = keys.task(new.name)
        commands: list[RedisCommand] = [("HSET", key, "revision", new.revision, "record", dump(new))]
        commands.append(("SET", keys.copy(new.name, "record"), dump(replace(new, events=()))))
        commands += job_commands(old, write)
        if write.request:
            commands.append(("HSET", key, "request", request := dump(write.request)))
            commands.append(("SET", keys.copy(new.name, "request"), zlib.compress(request, 1)))
        before, after = keys.indexes(old), keys.indexes(new)
        commands += [("ZREM", *entry) for entry in before if entry not in after]
        commands += [
            ("ZADD", index, score, member)
            for (index, member), score in after.items()
            if before.get((index, member)) != score
        ]
        if new.schedd and new.schedd != (old and old.schedd):
            commands.append(("SADD", keys.SCHEDDS, new.schedd))
        if new.origin != LOCAL:
            commands.append(("ZADD", keys.OUTBOX, "NX", new.updated, new.name))
        commands += [("XADD", keys.EVENTS, "*", "event", dump(event)) for event in events_between(old, new)]
        commands += (*_log_commands(new.name, write.log), *write.also)
        return new, commands

    def confirm(self) -> None:
        self._replicas.confirm()

    def _are_in_a_later_round(self, write: Write) -> bool:
        """Whether a changed job is also in a later round, whose state is the one that is counted.

        After a restore, a record can get the later round before it gets the earlier round's results.
        """
        for number, jobs in write.jobs.items():
            later = write.record.rounds[number + 1 :]
            in_parts = IdSet.of_ranges(*(round_.jobs for round_ in later if round_.part))
            if in_parts and in_parts & IdSet.of(jobs):
                return True
            if any(self.jobs(write.record.name, r.number, jobs) for r in later if not r.part):
                return True
        return False

    def _recounted(self, record: Record, write: Write) -> Record:
        if record.is_large and (counts := counts_by_ids(record)):
            return replace(record, counts=counts)
        kept = [round_.number for round_ in record.rounds if round_.number not in write.nodes]
        rounds = {**self.nodes(record.name, kept), **write.nodes}
        rounds |= {number: {**rounds.get(number, {}), **jobs} for number, jobs in write.jobs.items()}
        return replace(record, counts=count_states(job_histories(record, rounds)))

    def _run(
        self,
        name: str,
        revision: int,
        commands: list[RedisCommand],
        dag_slot: DagSlot | None = None,
        client: Redis | None = None,
    ) -> bool:
        guarded, commands = [], [_at_revision(name, revision), *commands]
        if dag_slot:
            guarded += [
                keys.dag_slots(dag_slot.schedd),
                *([] if dag_slot.from_queue else [keys.queue(dag_slot.schedd)]),
            ]
        with self._of_right_type(name, "record or jobs"):
            outcome = self._script(
                keys=guarded, args=[dag_slot.limit if dag_slot else 0, *_flat(commands)], client=client
            )
        if outcome == -1:
            raise NoRoom
        return bool(outcome)

    def announce(self, events: Sequence[TaskEvent]) -> None:
        """Queue events for the listeners, leaving out those that were queued before."""
        pipeline = self._redis.pipeline(transaction=False)
        for event in events:
            own_id = event.id.removeprefix(event.task)
            self._announce_once([keys.task(event.task), keys.EVENTS], [own_id, dump(event)], pipeline)
        pipeline.execute()

    def append_log(self, name: str, lines: Sequence[str]) -> None:
        exists: RedisCommand = ("EXPECT", 1, "EXISTS", keys.task(name))
        self._script(args=[0, *_flat([exists, *_log_commands(name, lines)])])

    def log(self, name: str) -> str:
        with self._of_right_type(name, "log"):
            return "".join(f"{line.decode()}\n" for line in self._redis.lrange(keys.log(name), 0, -1))

    def names(self, *, user: str | None = None, status: str | None = None, limit: int = 0) -> list[str]:
        """Return names, newest first; all of them if `limit` is 0."""
        if user and status:
            both = self._redis.zinter([keys.of_user(user), keys.in_status(status)])
            return _decoded(reversed(both))[: limit or None]
        index = keys.of_user(user) if user else keys.in_status(status) if status else keys.ALL
        return _decoded(self._redis.zrange(index, 0, limit - 1, desc=True))

    def up_to(self, index: str, score: float, limit: int) -> list[str]:
        """Return the first members of an index in worker.store.keys."""
        return _decoded(self._redis.zrangebyscore(index, "-inf", score, start=0, num=limit))

    def put_off(self, name: str, queue: str) -> None:
        """Move a task that cannot be served behind the others that are due, or remove it if it is gone."""
        self._redis.eval(_PUT_OFF, 2, keys.task(name), queue, name, clock.now() + _PUT_OFF_S)

    def sizes(self, indexes: Sequence[str]) -> list[int]:
        pipeline = self._redis.pipeline(transaction=False)
        for index in indexes:
            pipeline.zcard(index)
        return list(pipeline.execute())

    def watched(self, schedd: str) -> list[str]:
        """Return the tasks that may have a DAG at a schedd."""
        return _decoded(self._redis.zrange(keys.watched(schedd), 0, -1))

    def held_up(self) -> list[Record]:
        return self.get_many(_decoded(self._redis.zrange(keys.HELD_UP, 0, -1)))

    def watched_schedds(self) -> list[str]:
        used = sorted(_decoded(self._redis.smembers(keys.SCHEDDS)))
        sizes = self.sizes([keys.watched(schedd) for schedd in used])
        return [schedd for schedd, size in zip(used, sizes, strict=True) if size]

    def outbox(self, limit: int) -> list[str]:
        """Return the tasks whose front end has yet to hear of a change, oldest first."""
        return self.up_to(keys.OUTBOX, clock.now(), limit)

    def settle(self, name: str, revision: int) -> bool:
        """Take a task out of the outbox, unless it has changed since that revision."""
        return self._run(name, revision, [("ZREM", keys.OUTBOX, name)])

    def postpone(self, name: str, until: float) -> None:
        self._redis.zadd(keys.OUTBOX, {name: until}, xx=True)


def _at_revision(name: str, revision: int) -> RedisCommand:
    return "EXPECT", revision, "HGET", keys.task(name), "revision"


def _flat(commands: Iterable[RedisCommand]) -> list[str | bytes | float]:
    return [part for command in commands for part in (len(command), *command)]


def _log_commands(name: str, lines: Sequence[str]) -> list[RedisCommand]:
    if not lines:
        return []
    return [("RPUSH", keys.log(name), *lines[-1000:]), ("LTRIM", keys.log(name), -MAX_LOG_LINES, -1)]


def _decoded(members: Iterable[bytes]) -> list[str]:
    return [member.decode() for member in members]
