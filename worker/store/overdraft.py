"""A Redis client whose writes go through when Redis is at its `maxmemory`.

Such a Redis refuses every write that could take memory, down to the lock and the message without which no
task can be killed, end or be deleted. Yet it lets a script finish whose first write takes none, so refused
writes are repeated in such a script. What bounds the memory is that worker.store.room lets no new work in.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

from redis import Redis
from redis.client import Pipeline
from redis.exceptions import ExecAbortError, OutOfMemoryError

from worker.store import keys

_FIRST_WRITE = f"redis.call('DEL', '{keys.NOTHING}') "
_SCRIPTS = ("EVAL", "EVALSHA", "FCALL")

# ARGV: commands, each preceded by its length.
_REPEAT = """
local replies, at = {}, 1
while at <= #ARGV do
    local last = at + tonumber(ARGV[at])
    replies[#replies + 1] = redis.call(unpack(ARGV, at + 1, last))
    at = last + 1
end
return replies
"""

Call = tuple[Sequence[Any], dict[str, Any]]


class OverdraftRedis(Redis):
    """Covers single commands, registered scripts, and transactions that watch no key."""

    def execute_command(self, *args: Any, **options: Any) -> Any:
        try:
            return self.within_limit(*args, **options)
        except OutOfMemoryError:
            if args[0] in _SCRIPTS:
                raise
            return _repeated(self, [(args, options)])[0]

    def within_limit(self, *args: Any, **options: Any) -> Any:
        return super().execute_command(*args, **options)  # type: ignore[no-untyped-call]

    def register_script(self, script: Any) -> Any:
        has_no_flags = isinstance(script, str) and not script.startswith("#!")
        return super().register_script(_FIRST_WRITE + script if has_no_flags else script)

    def pipeline(self, transaction: bool = True, shard_hint: Any = None) -> Pipeline:
        return _Pipeline(self.connection_pool, self.response_callbacks, transaction, shard_hint)


class _Pipeline(Pipeline):
    def execute(self, raise_on_error: bool = True) -> list[Any]:
        calls: list[Any] = list(self.command_stack)
        is_transaction: Any = self.transaction  # an attribute that hides a method
        repeatable = is_transaction and not self.watching
        try:
            return super().execute(raise_on_error)
        except (OutOfMemoryError, ExecAbortError) as error:
            if not repeatable or not (isinstance(error, OutOfMemoryError) or "OOM" in str(error)):
                raise
            redis: Any = Redis(connection_pool=self.connection_pool)
            scripts = [args for args, _ in calls if args[0] in _SCRIPTS]
            if not scripts:
                return _repeated(redis, calls)
            if len(scripts) < len(calls):
                raise
            # As kombu sends them. A script cannot call another, so they go one by one.
            return [redis.execute_command(*args) for args in scripts]


def _repeated(redis: Any, calls: Sequence[Call]) -> list[Any]:
    commands = [(*args[0].split(), *args[1:]) for args, _ in calls]
    flat = [part for command in commands for part in (len(command), *command)]
    replies = redis.eval(_FIRST_WRITE + _REPEAT, 0, *flat)
    return [_parsed(call, reply) for call, reply in zip(calls, replies, strict=True)]


def _parsed(call: Call, reply: Any) -> Any:
    (name, *_), options = call
    parse = _parsers().get(name)
    return parse(reply, **{key: value for key, value in options.items() if key != "keys"}) if parse else reply


@cache
def _parsers() -> Any:
    """A script gets its replies in the older protocol, whichever the connection speaks."""
    return Redis(protocol=2).response_callbacks
