"""The queue of events: one Redis stream, with a consumer group for each listener."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from redis import Redis, ResponseError

from worker import clock
from worker.store import keys

BATCH = 100
_READER = "any"


class EventQueue:
    """An event is pending for a listener from when `due` yields it until `settle` is called."""

    def __init__(self, redis: Redis) -> None:
        self._redis: Any = redis

    def enrol(self, listeners: Collection[str]) -> None:
        """Create a group for each new listener. It also gets the events that the stream still has."""
        for listener in set(listeners) - self._groups().keys():
            with suppress(ResponseError):  # another worker was quicker
                self._redis.xgroup_create(keys.EVENTS, listener, id="0", mkstream=True)

    def due(self, listener: str, again_after_s: float) -> Iterator[tuple[bytes, bytes]]:
        """Yield (position, stored event): all the new ones, then some of the pending ones."""
        while fresh := self._redis.xreadgroup(listener, _READER, {keys.EVENTS: ">"}, count=1):
            [(position, fields)] = fresh[0][1]
            yield position, fields[b"event"]
        idle_ms = int(again_after_s * 1000)
        # The longest untried first, so that events which always fail keep no other waiting.
        owed = self._redis.xpending_range(keys.EVENTS, listener, "-", "+", 10 * BATCH, idle=idle_ms or None)
        for entry in sorted(owed, key=lambda entry: -entry["time_since_delivered"])[:BATCH]:
            claimed = self._redis.xclaim(keys.EVENTS, listener, _READER, idle_ms, [entry["message_id"]])
            yield from ((position, fields[b"event"]) for position, fields in claimed if fields)

    def settle(self, listener: str, position: bytes) -> None:
        self._redis.xack(keys.EVENTS, listener, position)

    def owed(self) -> dict[str, int]:
        """Return how many events each listener has yet to deal with."""
        return {name: group["pending"] + (group.get("lag") or 0) for name, group in self._groups().items()}

    def trim(self, keep_s: float, listeners: Collection[str]) -> list[tuple[str, bytes]]:
        """Drop the events that all listeners have handled, and failed ones that are older than `keep_s`.

        Return the failed ones, each with its listener. A group that is not among our `listeners` may be
        another worker's, so it is deleted only when it is more than `keep_s` behind.
        """
        now_ms = int(clock.now() * 1000)
        oldest_ms, needed = now_ms - int(keep_s * 1000), [now_ms]
        tried_ms, kept = [oldest_ms], []
        for name, group in self._groups().items():
            if name in listeners:
                untried = self._redis.xrange(keys.EVENTS, b"(" + group["last-delivered-id"], count=1)
                tried_ms += [int(position.partition(b"-")[0]) for position, _ in untried]
            first = group["last-delivered-id"]
            if group["pending"]:
                first = self._redis.xpending(keys.EVENTS, name)["min"] or first
            first_ms = int(first.partition(b"-")[0])
            if not first_ms and (stored := self._redis.xrange(keys.EVENTS, count=1)):
                first_ms = int(stored[0][0].partition(b"-")[0])  # it has yet to be given any
            if name in listeners or first_ms >= oldest_ms:
                needed.append(first_ms)
                kept += [name] if group["pending"] else []
            else:
                self._redis.xgroup_destroy(keys.EVENTS, name)
        cut_ms = max(min(needed), min(tried_ms))
        dropped = [(name, event) for name in kept for event in self._give_up(name, cut_ms)]
        self._redis.xtrim(keys.EVENTS, minid=cut_ms, approximate=False)
        return dropped

    def _give_up(self, listener: str, before_ms: int) -> Iterator[bytes]:
        while owed := self._redis.xpending_range(keys.EVENTS, listener, "-", f"({before_ms}-0", BATCH):
            for position in (entry["message_id"] for entry in owed):
                for _, fields in self._redis.xrange(keys.EVENTS, position, position):
                    yield fields[b"event"]
                self.settle(listener, position)

    def _groups(self) -> dict[str, Any]:
        if not self._redis.exists(keys.EVENTS):
            return {}
        return {group["name"].decode(): group for group in self._redis.xinfo_groups(keys.EVENTS)}
