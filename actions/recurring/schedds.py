"""Keeps track of the schedds, and shares them out.

ReadCollectors refreshes the list of schedds. SampleSchedds keeps the history that Flower plots. Admit gives
free DAG slots to queued tasks, first to the user who last got one longest ago.
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any

from worker import clock
from worker.api import Record, RecurringAction, RoundState, Services, Settings, get_logger
from worker.contracts.storage import DagSlot, NoRoom, Write
from worker.engine import steps
from worker.engine.each_task import only_this_task
from worker.schedds.availability import (
    Availability,
    ScheddStatus,
    choose,
    last_known,
    sample_of,
    schedd_statuses,
)
from worker.store import keys
from worker.store.schedds import SAMPLE_S, ScheddHistory


class ReadCollectors(RecurringAction):
    def period(self, settings: Settings) -> float:
        return settings.schedds.collector_refresh_s

    def subjects(self, services: Services) -> Sequence[str]:
        return [services.settings.collector or "", *services.settings.schedds.other_collectors]

    def run(self, services: Services, subject: str) -> None:
        listing = services.directory.refresh(subject)
        if listing.asked - listing.answered > 1:
            get_logger().warning("The collector gave no list; working from the last one.", collector=subject)


class SampleSchedds(RecurringAction):
    def period(self, settings: Settings) -> float:
        return SAMPLE_S

    def subjects(self, services: Services) -> Sequence[str]:
        # A new service has nothing to sample until its collector has answered.
        return [""] if services.directory.copy(None) else []

    def run(self, services: Services, subject: str) -> None:
        history = ScheddHistory(services.redis)
        for status in last_known(services):
            history.add(status.offer.name, sample_of(status))


class Admit(RecurringAction):
    essential = True

    def period(self, settings: Settings) -> float:
        return settings.engine.reconcile_interval_s / 2

    def run(self, services: Services, subject: str) -> None:
        if services.store.sizes([keys.WAITING]) != [0]:
            for collector in (None, *services.settings.schedds.other_collectors):
                _admit(services, collector)


def _admit(services: Services, collector: str | None) -> None:
    ready = _ready(services, collector)
    names = {
        name
        for candidate in ready
        for name in services.store.up_to(keys.queue(candidate.offer.name), math.inf, -1)
    }
    by_user: dict[str, deque[Record]] = {}
    for record in sorted(services.store.get_many(names), key=lambda record: record.waiting_since or 0):
        by_user.setdefault(record.user, deque()).append(record)
    redis: Any = services.redis
    last_served = {user.decode(): at for user, at in redis.zrange(keys.LAST_DAG_SLOT, 0, -1, withscores=True)}
    users = deque(sorted(by_user, key=lambda user: last_served.get(user, 0)))
    while users and ready:
        user, served = users.popleft(), False
        # If a task needs another schedd, try the same user's next task.
        while by_user[user] and not served:
            waiting = by_user[user].popleft()
            with only_this_task(services, waiting.name, "It could not be given its place at a schedd"):
                served = _give_slot(services, waiting, ready)
        if served:
            redis.zadd(keys.LAST_DAG_SLOT, {user: clock.now()})
            ready = _ready(services, collector)
        if by_user[user]:
            users.append(user)


def _ready(services: Services, collector: str | None) -> list[ScheddStatus]:
    return [
        candidate
        for candidate in schedd_statuses(services, collector)
        if candidate.availability is Availability.READY
    ]


def _give_slot(services: Services, waiting: Record, ready: list[ScheddStatus]) -> bool:
    choice = choose(services, [s for s in ready if s.offer.name in waiting.waiting_for], waiting.user)
    if choice is None:
        return False
    offer, reason = choice[0].offer, choice[1]

    def claim(record: Record) -> Record | Write:
        round_ = next((round_ for round_ in record.rounds if round_.state is RoundState.PLANNED), None)
        if round_ is None or round_.schedd or offer.name not in record.waiting_for:
            return record
        placed = steps.with_dag_slot(record, round_.number, offer.name)
        return Write(
            steps.wake(placed, services.settings),
            dag_slot=DagSlot(offer.name, offer.max_dags, from_queue=True),
        )

    try:
        record = services.dispatcher.update_and_wake(waiting.name, claim)
    except NoRoom:
        return False
    get_logger().info(f"There is room now. Chose {offer.name}: {reason}.", task=record.name)
    return True
