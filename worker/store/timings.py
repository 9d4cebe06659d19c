"""How many steps each action has run, how they ended and how long they took, summed over all workers."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from redis import Redis

from worker.contracts.store import RedisCommand
from worker.store import keys

OUTCOMES = ("done", "wait", "retry", "refused", "failed")
BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800, math.inf)

# A field is "<action> <outcome> <upper bound of a bucket, or sum>".
_SUM = "sum"


@dataclass
class Timings:
    outcomes: Counter[str] = field(default_factory=Counter)
    buckets: Counter[float] = field(default_factory=Counter)
    total_s: float = 0


def counted(action: str, outcome: str, seconds: float) -> list[RedisCommand]:
    """Return the commands that count one step, to be sent within the write that ends it."""
    bucket = next(bound for bound in BUCKETS_S if seconds <= bound)
    return [
        ("HINCRBY", keys.TIMINGS, f"{action} {outcome} {bucket}", 1),
        ("HINCRBYFLOAT", keys.TIMINGS, f"{action} {outcome} {_SUM}", f"{seconds:.6f}"),
    ]


def by_action(redis: Redis) -> dict[str, Timings]:
    found: dict[str, Timings] = defaultdict(Timings)
    stored: Any = redis.hgetall(keys.TIMINGS)
    for name, value in stored.items():
        action, outcome, bucket = name.decode().rsplit(" ", 2)
        if bucket == _SUM:
            found[action].total_s += float(value)
        else:
            found[action].outcomes[outcome] += int(value)
            found[action].buckets[float(bucket)] += int(value)
    return dict(found)
