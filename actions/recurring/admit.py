"""Gives free DAG slots to queued tasks. The user who last got one longest ago is served first."""

import math
from collections import deque
from typing import Any

from worker import clock
from worker.api import Record, RecurringAction, RoundState, Services, Settings, get_logger
from worker.contracts.store import NoRoom, SeatClaim, Write
from worker.engine import steps
from worker.engine.each_task import only_this_task
from worker.schedds.choosing import choose
from worker.schedds.standing import Fitness, Standing, standings
from worker.store import keys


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
    last_seated = {user.decode(): at for user, at in redis.zrange(keys.LAST_SEATED, 0, -1, withscores=True)}
    users = deque(sorted(by_user, key=lambda user: last_seated.get(user, 0)))
    while users and ready:
        user, seated = users.popleft(), False
        # If a task needs another schedd, try the same user's next task.
        while by_user[user] and not seated:
            waiting = by_user[user].popleft()
            with only_this_task(services, waiting.name, "It could not be given its place at a schedd"):
                seated = _give_slot(services, waiting, ready)
        if seated:
            redis.zadd(keys.LAST_SEATED, {user: clock.now()})
            ready = _ready(services, collector)
        if by_user[user]:
            users.append(user)


def _ready(services: Services, collector: str | None) -> list[Standing]:
    return [candidate for candidate in standings(services, collector) if candidate.fitness is Fitness.READY]


def _give_slot(services: Services, waiting: Record, ready: list[Standing]) -> bool:
    choice = choose(services, [s for s in ready if s.offer.name in waiting.waiting_for], waiting.user)
    if choice is None:
        return False
    offer, reason = choice[0].offer, choice[1]

    def claim(record: Record) -> Record | Write:
        round_ = next((round_ for round_ in record.rounds if round_.state is RoundState.PLANNED), None)
        if round_ is None or round_.schedd or offer.name not in record.waiting_for:
            return record
        seated = steps.seated(record, round_.number, offer.name)
        return Write(
            steps.wake(seated, services.settings), seat=SeatClaim(offer.name, offer.max_dags, from_queue=True)
        )

    try:
        record = services.dispatcher.update_and_wake(waiting.name, claim)
    except NoRoom:
        return False
    get_logger().info(f"There is room now. Chose {offer.name}: {reason}.", task=record.name)
    return True
