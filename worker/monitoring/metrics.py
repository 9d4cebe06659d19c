"""Prometheus metrics. Each scrape reads Redis and nothing else, so one exporter covers all workers."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import Any

from kombu.exceptions import OperationalError
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString
from redis import RedisError

from worker import clock
from worker.contracts.condor import Stats
from worker.contracts.registry import FRONTENDS
from worker.engine.waiting_tasks import undelivered_s, waiting_tasks
from worker.health import Kind, health
from worker.logs import get_logger
from worker.model.states import Status
from worker.monitoring.redis_checks import unsafe_settings
from worker.services import Services
from worker.store import keys, workers
from worker.store.connection import trouble
from worker.store.events import EventQueue
from worker.store.replicas import replicas_online, wants_replica
from worker.store.restarts import unknown_dags
from worker.store.space import FreeSpace

_SCHEDD_GAUGES: dict[str, tuple[str, Callable[[Stats], float]]] = {
    "reachable": ("Whether it answered the last periodic query.", lambda stats: not stats.unreachable),
    "drained": ("Whether an operator has drained it.", lambda stats: stats.drained),
    "resting": ("Whether it is rested, or awaits its probe.", lambda stats: stats.rest_until is not None),
    "failures_in_a_row": ("Failed submissions since its last success.", lambda s: s.failures_in_a_row),
    "last_success_timestamp_seconds": ("When it last took a DAG.", lambda stats: stats.last_success or 0),
}


class ServiceMetrics(Collector):
    def __init__(self, services: Services) -> None:
        self._services = services

    def collect(self) -> list[Metric]:
        try:
            parts = (_health, _tasks, _held_up, _engine, _storage, _actions, _schedds)
            found = [metric for part in parts for metric in part(self._services)]
        except (RedisError, OperationalError) as error:
            get_logger().warning(trouble(error))
            found = []
        return [_gauge("redis_up", "Whether Redis answered this scrape.", bool(found)), *found]


def _health(services: Services) -> Iterator[Metric]:
    judged = health(services)
    yield _gauge("health_level", "0 while the service is well, up to 4 while no task moves.", judged.level)
    yield _gauge("workers", "Workers with a recent heartbeat.", len(judged.workers))
    found = {(kind, ""): 0 for kind in Kind} | {(one.kind, one.subject): 1 for one in judged.problems}
    problems = GaugeMetricFamily("taskworker_problem", "Whether it has this one.", labels=["kind", "subject"])
    for labels, value in found.items():
        problems.add_metric(list(map(str, labels)), value)
    yield problems


def _tasks(services: Services) -> Iterator[Metric]:
    sizes = services.store.sizes([keys.in_status(status) for status in Status])
    yield _gauges("tasks", "Stored tasks.", "status", dict(zip(Status, sizes, strict=True)))
    ages = {
        "submission": _oldest_s(services, keys.in_status(Status.NEW), keys.in_status(Status.QUEUED)),
        "schedd": _oldest_s(services, keys.WAITING),
    }
    meaning = "The longest present wait: for a task's first DAG, or in any round for room at a schedd."
    yield _gauges("oldest_waiting_task_seconds", meaning, "waiting_for", ages)
    awaited = any(services.plugin(FRONTENDS, name).empties_outbox() for name in FRONTENDS.entries())
    backlog = len(services.store.up_to(keys.OUTBOX, sys.float_info.max, -1)) if awaited else 0
    yield _gauge("outbox_tasks", "Tasks with a change that their front end has yet to hear of.", backlog)
    owed = EventQueue(services.redis).owed()
    owed = {name: count for name, count in owed.items() if name not in services.settings.hooks.disabled}
    yield _gauges("undelivered_events", "Events that a listener has yet to deal with.", "listener", owed)


def _held_up(services: Services) -> Iterator[Metric]:
    waiting = {kind: len(tasks) for kind, tasks in waiting_tasks(services).items()}
    yield _gauges(
        "waiting_tasks", "Tasks that wait for something other than their jobs.", "waiting_for", waiting
    )
    meaning = "The longest present wait for a delivery, since the end of the jobs' round."
    yield _gauge("oldest_undelivered_seconds", meaning, max(undelivered_s(services).values(), default=0))
    meaning = "Tasks whose stored data cannot be read."
    yield _gauge("unreadable_tasks", meaning, len(services.store.unreadable()))
    unknown = Counter(dict.fromkeys(services.directory.listed(), 0))
    unknown.update(dag.schedd for dag in unknown_dags(services.redis) if dag.live)
    yield _gauges("unknown_dags", "Live DAGs of tasks that Redis does not know.", "schedd", unknown)
    chains = services.settings.chains
    hung = dict.fromkeys((*chains.recurring, *chains.also_recurring), 0)
    hung |= {name: len(runs) for name, runs in workers.failed_runs(services.redis, keys.HUNG).items()}
    yield _gauges("hung_runs", "Runs of a recurring action that passed the time limit.", "action", hung)


def _storage(services: Services) -> Iterator[Metric]:
    spaces = FreeSpace(services.redis, services.settings).spaces()
    free = {store: space.free for store, space in spaces.items() if space.free is not None}
    yield _gauges("storage_free_bytes", "Room that is left, where the limit is known.", "store", free)
    low = {store: space.low for store, space in spaces.items()}
    yield _gauges("storage_low", "Whether less than twice the reserve is free.", "store", low)
    full = {store: space.full for store, space in spaces.items()}
    yield _gauges("storage_full", "Whether new work is refused for lack of room.", "store", full)
    if (unsafe := unsafe_settings(services.redis)) is not None:
        yield _gauge("redis_durable", "Whether Redis keeps every write that it acknowledges.", not unsafe)
    yield _gauge("redis_replicas", "Replicas that follow the master.", replicas_online(services.redis))
    wanted = wants_replica(services.redis, services.settings.storage)
    yield _gauge("redis_replicas_wanted", "Whether there should be a replica.", wanted)


def _engine(services: Services) -> Iterator[Metric]:
    yield _gauge("queued_messages", "Messages that wait for a worker.", services.dispatcher.backlog())
    meaning = "How long the most overdue step has waited to be published again."
    yield _gauge("overdue_step_seconds", meaning, _oldest_s(services, keys.DUE))


def _actions(services: Services) -> Iterator[Metric]:
    chains = services.settings.chains
    # Series that start at zero let rate() see their first step.
    actions = {name: workers.Timings() for name in (*chains.submit, *chains.resubmit, *chains.kill)}
    steps = CounterMetricFamily("taskworker_steps", "Steps, by how they ended.", labels=["action", "outcome"])
    seconds = HistogramMetricFamily("taskworker_action_seconds", "The time of one step.", labels=["action"])
    for name, timed in sorted((actions | workers.by_action(services.redis)).items()):
        for outcome in workers.OUTCOMES:
            steps.add_metric([name, outcome], timed.outcomes[outcome])
        counts = accumulate(timed.buckets[bound] for bound in workers.BUCKETS_S)
        bounds = map(floatToGoString, workers.BUCKETS_S)
        seconds.add_metric([name], list(zip(bounds, counts, strict=True)), timed.total_s)
    yield from (steps, seconds)


def _schedds(services: Services) -> Iterator[Metric]:
    listed = services.directory.listed()
    names = sorted({*listed, *services.store.watched_schedds(), *services.settings.schedds.weights})
    stats = services.stats.get_many(names)
    yield _gauges("schedd_listed", "Whether a collector lists it.", "schedd", {n: n in listed for n in names})
    for name, (meaning, value_of) in _SCHEDD_GAUGES.items():
        yield _gauges(f"schedd_{name}", meaning, "schedd", {n: value_of(stats[n]) for n in names})
    for name, meaning, index in (
        ("dags", "Our DAGs that it has or is about to get.", keys.dag_slots),
        ("waiting_tasks", "Tasks that wait for room at it.", keys.queue),
    ):
        sizes = services.store.sizes([index(schedd) for schedd in names])
        yield _gauges(f"schedd_{name}", meaning, "schedd", dict(zip(names, sizes, strict=True)))

    tries = CounterMetricFamily("taskworker_schedd_submissions", "Tries.", labels=["schedd", "result"])
    seconds = CounterMetricFamily(
        "taskworker_schedd_submission_seconds", "Time in successful submissions.", labels=["schedd"]
    )
    for name in names:
        tries.add_metric([name, "success"], stats[name].successes)
        tries.add_metric([name, "failure"], stats[name].failures)
        seconds.add_metric([name], stats[name].total_s)
    yield from (tries, seconds)

    if listing := services.directory.copy(None):
        meaning = "Since the collector last listed the schedds."
        yield _gauge("collector_age_seconds", meaning, clock.now() - listing.answered)


def _oldest_s(services: Services, *indexes: str) -> float:
    """Return the age of the earliest entry in indexes whose scores are times; 0 if none is in the past."""
    redis: Any = services.redis
    now = clock.now()
    firsts = [score for index in indexes for _, score in redis.zrange(index, 0, 0, withscores=True)]
    return now - float(min([now, *firsts]))


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"taskworker_{name}", meaning, value)


def _gauges(name: str, meaning: str, label: str, values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(f"taskworker_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([str(key)], value)
    return family
