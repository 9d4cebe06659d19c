"""Finds the tasks that wait. It reads only Redis."""

from worker import clock
from worker.contracts.services import Services
from worker.model.waiting import Waiting, waiting_for
from worker.store import keys


def unreachable_schedds(services: Services) -> dict[str, str]:
    """Return the error of each schedd that has a DAG of ours and does not answer."""
    stats = services.stats.get_many(services.store.watched_schedds())
    return {schedd: one.unreachable for schedd, one in stats.items() if one.unreachable}


def waiting_tasks(services: Services) -> dict[Waiting, dict[str, str]]:
    """Return the waiting tasks by kind of wait, each with its sentence."""
    store, unreachable = services.store, unreachable_schedds(services)
    stranded = store.get_many({name for schedd in unreachable for name in store.watched(schedd)})
    found: dict[Waiting, dict[str, str]] = {kind: {} for kind in Waiting}
    for record in (*store.held_up(), *stranded):
        for kind, sentence in waiting_for(record, unreachable):
            found[kind].setdefault(record.name, sentence)
    return found


def undelivered_s(services: Services) -> dict[str, float]:
    """Return, by task, how long ago a round ended whose files have yet to be delivered."""
    records = services.store.get_many(services.store.up_to(keys.TO_DELIVER, float("inf"), -1))
    ends = ((r.name, [one.ended_at for one in r.rounds if one.undelivered and one.ended_at]) for r in records)
    return {name: clock.now() - min(times) for name, times in ends if times}
