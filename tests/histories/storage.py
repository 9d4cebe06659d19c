"""The real Redis and an artifact store in memory, both behind the faults."""

import shutil
import time
from functools import partial
from io import BytesIO

import msgspec
from redis import ConnectionError, Redis, RedisError, ResponseError, TimeoutError
from redis.client import Pipeline
from redis.connection import UnixDomainSocketConnection

from worker.contracts.storage import ArtifactStore
from worker.stack.children import Child

_COPY = """
for _, key in ipairs(redis.call('KEYS', '*')) do redis.call('COPY', key, key, 'DB', ARGV[1]) end
"""
_OVERVIEW = """
local revisions, sets, jobs = {}, {}, {}
for _, key in ipairs(redis.call('KEYS', 'tw:*')) do
    if key:sub(1, 8) == 'tw:task:' then
        revisions[#revisions + 1] = {key:sub(9), tonumber(redis.call('HGET', key, 'revision'))}
    elseif key:sub(1, 8) == 'tw:jobs:' then
        jobs[#jobs + 1] = key
    elseif redis.call('TYPE', key).ok == 'zset' then
        sets[#sets + 1] = {key, redis.call('ZRANGE', key, 0, -1, 'WITHSCORES')}
    end
end
return cmsgpack.pack({revisions, sets, jobs})
"""


class QuickRedis(Child):
    """It writes nothing to disk. Database 0 is the service's, and 1 is the copy that can be restored."""

    def __init__(self, folder):
        self.socket = str(folder / "redis.sock")
        program = shutil.which("redis-server") or shutil.which("valkey-server")
        options = ["--port", "0", "--unixsocket", self.socket, "--save", "", "--dir", str(folder)]
        super().__init__("Redis", [program, *options], folder / "redis.log")
        self._connection = UnixDomainSocketConnection(self.socket, protocol=2, socket_timeout=None)
        self.started = 0
        self.wait_until(self._answers)

    def _answers(self):
        try:
            return self.ask("PING")
        except RedisError:
            return False

    def ask(self, *command):
        self._connection.send_command(*command, check_health=False)
        return self._connection.read_response()

    def ask_many(self, commands):
        connection, replies = self._connection, []
        connection.send_packed_command(connection.pack_commands(commands), check_health=False)
        for _ in commands:
            try:
                replies.append(connection.read_response())
            except ResponseError as error:
                replies.append(error)
        return replies

    def back_up(self):
        self.ask_many([("SELECT", 1), ("FLUSHDB",), ("SELECT", 0), ("EVAL", _COPY, 0, 1)])

    def restore(self):
        self.started = time.time()
        self.ask_many([("FLUSHDB",), ("SELECT", 1), ("EVAL", _COPY, 0, 0), ("SELECT", 0)])

    def overview(self):
        """Return each task's revision, the score of each (sorted set, member), and the keys of jobs."""
        revisions, sets, jobs = msgspec.msgpack.decode(self.ask("EVAL", _OVERVIEW, 0))
        scores = {(key, flat[at]): float(flat[at + 1]) for key, flat in sets for at in range(0, len(flat), 2)}
        return dict(revisions), scores, set(jobs)


class Client(Redis):
    """All share one connection: redis-py's pool would take longer than the commands."""

    def __init__(self, server, faults):
        super().__init__(unix_socket_path=server.socket, protocol=2)
        self._server = server
        self.faults = faults

    def client(self):
        return self

    def info(self, section):
        """A restore is a new start, by the history's clock."""
        if section == "server":
            return {"server_time_usec": 0, "uptime_in_seconds": -self._server.started}
        return super().info(section)

    def time(self):
        """The history's."""
        return time.time(), 0

    def execute_command(self, *command, **options):
        ask = partial(self._server.ask, *command)
        if command[0] == "EVALSHA":
            ask = partial(self.faults.call, "script", ask, self._error)
        return self._parsed(command, options, self.faults.call("redis", ask, self._error))

    def pipeline(self, transaction=True, shard_hint=None):
        pipeline = Pipeline(self.connection_pool, self.response_callbacks, transaction, shard_hint)
        pipeline.execute = partial(self._execute, pipeline)
        return pipeline

    def _execute(self, pipeline, raise_on_error=True):
        """Nothing else runs meanwhile, so it is a transaction in any case."""
        stack, pipeline.command_stack = pipeline.command_stack, []
        if not stack:
            return []
        ask = partial(self._server.ask_many, [command for command, _ in stack])
        replies = self.faults.call("redis", ask, self._error)
        if raise_on_error and (errors := [reply for reply in replies if isinstance(reply, Exception)]):
            raise errors[0]
        return [self._parsed(*call, reply) for call, reply in zip(stack, replies, strict=True)]

    def _parsed(self, command, options, reply):
        options.pop("keys", None)
        parse = self.response_callbacks.get(command[0])
        return parse(reply, **options) if parse and not isinstance(reply, Exception) else reply

    def _error(self, timed_out):
        # A step that cannot write to Redis leaves its lease to run out, just like one that has died.
        self.faults.trouble("death")
        return (
            TimeoutError("Timeout reading from socket") if timed_out else ConnectionError("Connection reset")
        )


class Store(ArtifactStore):
    def __init__(self, story, faults):
        self._story, self._faults = story, faults
        self.files, self._written = {}, {}
        self.down = False

    def _call(self, do):
        def unless_down():
            if self.down:
                raise self._error(False)
            return do()

        return self._faults.call("store", unless_down, self._error)

    def _error(self, _timed_out):
        self._faults.trouble("store")
        return OSError(5, "Input/output error")

    def write(self, task, ref, content):
        self._written[task] = self._story.now
        self._call(lambda: self.files.setdefault(task, {}).update({ref: content.read()}))

    def open(self, task, ref):
        if (content := self._call(lambda: self.files.get(task, {}).get(ref))) is None:
            raise FileNotFoundError(ref)
        return BytesIO(content)

    def tasks(self):
        return self._call(lambda: list(self.files))

    def last_write(self, task):
        return self._written[task]

    def delete(self, task):
        self._call(lambda: self.files.pop(task, None))
