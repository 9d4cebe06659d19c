"""When each part of each worker last did its work. Any one of them can stop while the others go on."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from worker import clock
from worker.settings import Settings
from worker.store import keys

ALIVE_S = 15
FORGET_S = 3600
_PROCESS = "process "


@dataclass(frozen=True)
class Worker:
    """The fields are times. A part that has yet to report has the time of its start."""

    name: str
    started: float
    main: float
    """Celery's own process, which hands the messages to the others."""
    queue: float
    """When it last asked the queue for a message, or had no need to because it was running steps."""
    housekeeper: float
    processes: tuple[float, ...]
    """Those that run the steps."""
    step: float
    """When one of them last took or renewed a lease; 0 if none has."""

    @property
    def latest(self) -> float:
        return max(self.main, self.housekeeper, *self.processes)


def interval_s(settings: Settings) -> float:
    return min(5, settings.monitoring.silence_s / 6)


def beat_housekeeper(redis: Any, worker: str) -> None:
    now, pipeline = clock.now(), redis.pipeline()
    pipeline.zadd(keys.HEARTBEATS, _members(worker, {"housekeeper": now}))
    pipeline.zadd(keys.HEARTBEATS, _members(worker, {"started": now}), nx=True).execute()


def beat_main(redis: Any, worker: str, queue: float, pids: Collection[int]) -> None:
    """Also forget the step processes that have ended, and the workers that are long gone."""
    now, stored, pipeline = clock.now(), _parts(redis), redis.pipeline()
    processes = {f"{_PROCESS}{pid}": now for pid in pids}
    for name, parts in stored.items():
        is_gone = max(parts.values()) < now - FORGET_S
        for part in parts:
            if is_gone or (name == worker and part.startswith(_PROCESS) and part not in processes):
                pipeline.zrem(keys.HEARTBEATS, f"{name}\n{part}")
    pipeline.zadd(keys.HEARTBEATS, _members(worker, {"started": now, **processes}), nx=True)
    pipeline.zadd(keys.HEARTBEATS, _members(worker, {"main": now, "queue": queue}), gt=True).execute()


def beat_process(redis: Any, worker: str, pid: int, step: float) -> None:
    redis.zadd(keys.HEARTBEATS, _members(worker, {f"{_PROCESS}{pid}": clock.now(), "step": step}), gt=True)


def leave(redis: Any, worker: str) -> None:
    redis.zrem(keys.HEARTBEATS, *_members(worker, {"started": 0, **_parts(redis)[worker]}))


def alive(redis: Any) -> list[str]:
    """Return the workers whose housekeeper runs. That does not show that they take messages."""
    since = clock.now() - ALIVE_S
    return [name for name, parts in _parts(redis).items() if parts.get("housekeeper", 0) >= since]


def read(redis: Any) -> list[Worker]:
    """Return the workers that have not left, by name."""
    found = []
    for name, parts in sorted(_parts(redis).items()):
        if started := parts.get("started"):
            main, queue, keeper = (max(parts.get(p, 0), started) for p in ("main", "queue", "housekeeper"))
            processes = tuple(at for part, at in parts.items() if part.startswith(_PROCESS))
            found.append(Worker(name, started, main, queue, keeper, processes, parts.get("step", 0)))
    return found


def _members(worker: str, parts: dict[str, float]) -> dict[str, float]:
    return {f"{worker}\n{part}": at for part, at in parts.items()}


def _parts(redis: Any) -> dict[str, dict[str, float]]:
    found: dict[str, dict[str, float]] = defaultdict(dict)
    for member, at in redis.zrange(keys.HEARTBEATS, 0, -1, withscores=True):
        worker, _, part = member.decode().partition("\n")
        found[worker][part] = at
    return found
