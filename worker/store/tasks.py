"""Task records in Redis. Every change is one compare-and-set that also keeps the indexes right."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from redis import Redis, RedisError

from worker import clock
from worker.contracts.store import NoRoom, RedisCommand, SeatClaim, UnknownTask, Unreadable, Write
from worker.errors import Fail
from worker.model.base import dump, load, replace
from worker.model.events import TaskEvent, events_between
from worker.model.history import count_states, job_histories
from worker.model.jobs import Node, Nodes, job_order
from worker.model.progress import counted_alike
from worker.model.record import Record
from worker.model.request import TaskRequest
from worker.model.states import check_move
from worker.settings.storage import StorageSettings
from worker.store import keys
from worker.store.deleted import Deletions
from worker.store.job_fields import in_one_value, job_commands
from worker.store.replicas import Replicas, carries_guarantee

T = TypeVar("T")

MAX_LOG_LINES = 5000

# KEYS: a task, then some of its rounds. ARGV: fields of the task. Unlike MULTI, this works in a full Redis.
_READ = """
local reply = {redis.call('HMGET', KEYS[1], unpack(ARGV))}
for at = 2, #KEYS do reply[at] = redis.call('HGETALL', KEYS[at]) end
return reply
"""

# ARGV: expected revision, seat limit, then commands, each preceded by its length.
_COMPARE_AND_SET = """
if (redis.call('HGET', KEYS[1], 'revision') or '0') ~= ARGV[1] then return 0 end
if KEYS[2] and redis.call('ZCARD', KEYS[2]) >= tonumber(ARGV[2]) then return -1 end
if KEYS[3] and redis.call('ZCARD', KEYS[3]) > 0 then return -1 end
local at = 3
while at <= #ARGV do
    local last = at + tonumber(ARGV[at])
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


class TaskStore:
    def __init__(self, redis: Redis, replicas: Replicas | None = None) -> None:
        self._redis: Any = redis
        self._replicas = replicas or Replicas(redis, StorageSettings())
        self.deletions = Deletions(redis)
        self._script = redis.register_script(_COMPARE_AND_SET)
        self._read: Any = redis.register_script(_READ)
        self._announce_once = redis.register_script(_ANNOUNCE_ONCE)

    def get(self, name: str) -> Record | None:
        data = self._redis.hget(keys.task(name), "record")
        return self._loaded(name, "record", data, Record) if data is not None else None

    def require(self, name: str) -> Record:
        record = self.get(name)
        if record is None:
            raise UnknownTask(name, self.deletions.of(name))
        return record

    def get_many(self, names: Iterable[str]) -> list[Record]:
        names, records = list(names), []
        pipeline = self._redis.pipeline(transaction=False)
        for name in names:
            pipeline.hget(keys.task(name), "record")
        for name, data in zip(names, pipeline.execute(raise_on_error=False), strict=True):
            with suppress(Unreadable):
                if isinstance(data, bytes):
                    records.append(self._loaded(name, "record", data, Record))
        return records

    def request(self, name: str) -> TaskRequest:
        data = self._redis.hget(keys.task(name), "request")
        if data is None:
            raise UnknownTask(name, self.deletions.of(name))
        return self._loaded(name, "request", data, TaskRequest)

    def nodes(self, name: str, numbers: Sequence[int]) -> dict[int, Nodes]:
        return self._read_rounds(name, numbers)[1] if numbers else {}

    def jobs(self, name: str, number: int, ids: Collection[str]) -> Nodes:
        if not ids:
            return {}
        stored = zip(ids, self._redis.hmget(keys.jobs(name, number), list(ids)), strict=True)
        found = {job_id: self._loaded(name, "jobs", data, Node) for job_id, data in stored if data}
        if found or self._redis.exists(keys.jobs(name, number)):
            return found
        return {i: node for i, node in self.nodes(name, [number]).get(number, {}).items() if i in ids}

    def snapshot(self, name: str) -> tuple[Record, dict[int, Nodes]]:
        """Return a record with the jobs of all its rounds, as they stood at one moment."""
        rounds = 1
        while True:
            data, nodes = self._read_rounds(name, range(rounds), "record")
            if data[0] is None:
                raise UnknownTask(name, self.deletions.of(name))
            record = self._loaded(name, "record", data[0], Record)
            if len(record.rounds) <= rounds:
                if short := [r.number for r in record.rounds if len(nodes.get(r.number, ())) < r.size]:
                    raise self._noted(name, Unreadable(name, "jobs", f"round {short[0]} lacks some"))
                return record, nodes
            rounds = len(record.rounds)

    def _read_rounds(
        self, name: str, numbers: Sequence[int], *fields: str
    ) -> tuple[list[bytes | None], dict[int, Nodes]]:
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
        """Store a new task. Return None if its name is taken, unless by a record of that revision."""
        return self._write(None, write, over_revision)

    def update(
        self, name: str, change: Callable[[Record], Record | Write], known: Record | None = None
    ) -> Record:
        """Apply `change` to the newest record until the write goes through.

        Returning the record itself writes nothing. `known` spares the first read.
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
        commands: list[RedisCommand] = [("ZREM", *entry) for entry in keys.indexes(record)]
        commands += [
            ("ZREM", keys.OUTBOX, record.name),
            ("DEL", keys.task(record.name), keys.log(record.name)),
            *(("DEL", keys.jobs(record.name, round_.number)) for round_ in record.rounds),
            *also,
        ]
        return self._run(record.name, record.revision, commands)

    def _write(self, old: Record | None, write: Write, over_revision: int = 0) -> Record | None:
        revision = old.revision if old else over_revision
        new = replace(write.record, revision=revision + 1, updated=clock.now())
        if old and not write.corrects:
            check_move(old.status, new.status)
        with suppress(Unreadable):  # jobs that cannot be read must not hold up a kill
            if old and (write.nodes or not counted_alike(old, new) or self._are_in_a_later_round(write)):
                new = self._recounted(new, write)
        key = keys.task(new.name)
        commands: list[RedisCommand] = [("HSET", key, "revision", new.revision, "record", dump(new))]
        commands += job_commands(old, write)
        if write.request:
            commands.append(("HSET", key, "request", dump(write.request)))
        before, after = keys.indexes(old), keys.indexes(new)
        commands += [("ZREM", *entry) for entry in before if entry not in after]
        commands += [
            ("ZADD", index, score, member)
            for (index, member), score in after.items()
            if before.get((index, member)) != score
        ]
        if new.schedd and new.schedd != (old and old.schedd):
            commands.append(("SADD", keys.SCHEDDS, new.schedd))
        if keys.is_reported(new):
            commands.append(("ZADD", keys.OUTBOX, "NX", new.updated, new.name))
        commands += [("XADD", keys.EVENTS, "*", "event", dump(event)) for event in events_between(old, new)]
        commands += (*_log_commands(new.name, write.log), *write.also)
        run = partial(self._run, new.name, revision, commands, write.seat)
        written = self._replicas.confirmed(run) if carries_guarantee(old, new) else run()
        return new if written else None

    def confirm(self) -> None:
        self._replicas.confirm()

    def _are_in_a_later_round(self, write: Write) -> bool:
        """Only that one counts. A record that was behind can learn of it before it hears of the earlier."""
        return any(
            self.jobs(write.record.name, later.number, jobs)
            for number, jobs in write.jobs.items()
            for later in write.record.rounds[number + 1 :]
        )

    def _recounted(self, record: Record, write: Write) -> Record:
        kept = [round_.number for round_ in record.rounds if round_.number not in write.nodes]
        rounds = {**self.nodes(record.name, kept), **write.nodes}
        rounds |= {number: {**rounds.get(number, {}), **jobs} for number, jobs in write.jobs.items()}
        return replace(record, counts=count_states(job_histories(record, rounds)))

    def _run(
        self,
        name: str,
        revision: int,
        commands: list[RedisCommand],
        seat: SeatClaim | None = None,
        client: Redis | None = None,
    ) -> bool:
        guarded = [keys.task(name)]
        if seat:
            guarded += [keys.seats(seat.schedd), *([] if seat.from_queue else [keys.queue(seat.schedd)])]
        flat = [part for command in commands for part in (len(command), *command)]
        outcome = self._script(keys=guarded, args=[revision, seat.limit if seat else 0, *flat], client=client)
        if outcome == -1:
            raise NoRoom
        return bool(outcome)

    def announce(self, events: Sequence[TaskEvent]) -> None:
        """Queue events for the listeners, but for those that were queued before."""
        pipeline = self._redis.pipeline(transaction=False)
        for event in events:
            own_id = event.id.removeprefix(event.task)
            self._announce_once([keys.task(event.task), keys.EVENTS], [own_id, dump(event)], pipeline)
        pipeline.execute()

    def append_log(self, name: str, lines: Sequence[str]) -> None:
        if self._redis.exists(keys.task(name)):
            for command in _log_commands(name, lines):
                self._redis.execute_command(*command)

    def log(self, name: str) -> str:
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

    def sizes(self, indexes: Sequence[str]) -> list[int]:
        pipeline = self._redis.pipeline(transaction=False)
        for index in indexes:
            pipeline.zcard(index)
        return list(pipeline.execute())

    def watched(self, schedd: str) -> list[str]:
        """Return the tasks that may have a DAG at a schedd."""
        return _decoded(self._redis.zrange(keys.watched(schedd), 0, -1))

    def quiet(self, schedd: str) -> dict[str, dict[str, str]]:
        """Return the tasks that need no attention while their rounds' digests are these, by token."""
        members = map(str.split, _decoded(self._redis.zrangebyscore(keys.quiet(schedd), clock.now(), "+inf")))
        return {name: dict(zip(rest[::2], rest[1::2], strict=True)) for name, *rest in members}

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


def _log_commands(name: str, lines: Sequence[str]) -> list[RedisCommand]:
    if not lines:
        return []
    return [("RPUSH", keys.log(name), *lines[-1000:]), ("LTRIM", keys.log(name), -MAX_LOG_LINES, -1)]


def _decoded(members: Iterable[bytes]) -> list[str]:
    return [member.decode() for member in members]
