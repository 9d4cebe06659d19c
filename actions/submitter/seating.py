"""Finds a round a seat at a schedd, or puts its task in the queue for one."""

import re
from typing import NoReturn

from worker import clock
from worker.api import Change, Context, Fail, Record, Refuse, Retry, RoundState, Wait, quoted, replace
from worker.contracts.store import NoRoom, SeatClaim
from worker.engine import steps
from worker.schedds.choosing import choose
from worker.schedds.standing import Fitness, Standing, standings

TRY_AGAIN_S = 120
"""Admit wakes a task that has got a seat. This catches what it cannot see, such as a new schedd."""


def take_seat(context: Context, number: int, also: Change) -> str:
    """Return the round's schedd. `also` goes into the write that confirms the seat."""
    round_ = context.record.rounds[number]
    seat = round_.schedd
    if seat and seat not in round_.exhausted and not context.services.stats.get(seat).drained:
        context.task.update(also)
        return seat
    while True:
        usable = _usable(context, number)
        choice = _choice(context, usable)
        if choice is None:
            _queue(context, number, usable)
        standing, reason = choice
        try:
            _sit_down(context, number, standing, also)
        except NoRoom:
            continue
        others = [
            f"{other.offer.name} is {other.why}" for other in usable if other.fitness is not Fitness.READY
        ]
        context.log.info(f"Chose {standing.offer.name}: " + "; ".join((reason, *others)) + ".")
        return standing.offer.name


def _usable(context: Context, number: int) -> list[Standing]:
    """Return the schedds that this round may still go to, whatever their state."""
    request, record = context.request, context.record
    listed = standings(context.services, request.collector)
    abandoned = {round_.schedd for round_ in record.rounds if round_.state is RoundState.ABANDONED}
    wanted = None if request.schedd in abandoned else request.schedd
    allowed = [s for s in listed if (s.offer.name == wanted if wanted else s.offer.weight > 0)]
    if wanted and listed and not allowed and wanted not in context.settings.schedds.weights:
        known = ", ".join(standing.offer.name for standing in listed)
        if context.services.directory.location(wanted) is None:
            raise Refuse(f"scheddName {quoted(wanted)} is not among this site's schedds: {known}.")
    exhausted = record.rounds[number].exhausted
    if exhausted and all(standing.offer.name in exhausted for standing in allowed):
        if abandoned.issuperset(exhausted):
            raise Fail(f"No schedd is left besides {', '.join(exhausted)}, which was given up.")
        raise Fail(_all_failed(context, tuple(name for name in exhausted if name not in abandoned)))
    if not allowed:
        raise Retry(f"The collector does not list {wanted or 'any schedd that may be used'}.")
    return [standing for standing in allowed if standing.offer.name not in exhausted]


def _choice(context: Context, usable: list[Standing]) -> tuple[Standing, str] | None:
    ready = [standing for standing in usable if standing.fitness is Fitness.READY and not standing.queueing]
    for standing in ready:
        if standing.offer.name == context.record.schedd and standing.stats.rest_until is None:
            return standing, "it has the task's earlier round"
    if all(standing.fitness is Fitness.UNREACHABLE for standing in usable):
        # Trying uses up attempts, so that the task ends with the errors if no schedd comes back.
        with_room = [standing for standing in usable if standing.offer.dags < standing.offer.max_dags]
        return (with_room[0], "no schedd is known to answer") if with_room else None
    return choose(context.services, ready, context.record.user)


def _sit_down(context: Context, number: int, standing: Standing, also: Change) -> None:
    def sit(record: Record) -> Record:
        return also(steps.seated(record, number, standing.offer.name))

    last_resort = standing.fitness is Fitness.UNREACHABLE
    context.task.update(sit, SeatClaim(standing.offer.name, standing.offer.max_dags, from_queue=last_resort))


def _queue(context: Context, number: int, usable: list[Standing]) -> NoReturn:
    before = context.record.rounds[number].schedd

    def join(record: Record) -> Record:
        if record.rounds[number].schedd != before:
            return record  # Admit has given it a seat meanwhile, and woken it
        names = tuple(standing.offer.name for standing in usable)
        record = record.without_token(number).with_round(number, schedd=None)
        return replace(record, waiting_for=names, waiting_since=record.waiting_since or clock.now())

    if clock.now() > context.record.expires:
        raise Fail(f"No schedd had room during the task's life. Contact {context.settings.contact}.")
    context.task.update(join)
    reasons = (
        f"{s.offer.name} is {'serving tasks that came earlier' if s.fitness is Fitness.READY else s.why}"
        for s in usable
    )
    raise Wait(f"Waiting for room at a schedd: {'; '.join(reasons)}.", seconds=TRY_AGAIN_S)


def _all_failed(context: Context, exhausted: tuple[str, ...]) -> str:
    # Errors that differ only in a job's id are the same error.
    errors = {
        schedd: [
            re.sub(r"(?<![\d.])\d+\.0(?![\d.])", "N", error)
            for error in context.record.schedd_errors.get(schedd, ())
        ]
        for schedd in exhausted
    }
    tries = len(exhausted) * (context.settings.retry_policy("DagmanSubmitter").max_retry + 1)
    lines = [
        f"\n  {schedd}: " + "; ".join(f"{error} ({texts.count(error)}x)" for error in dict.fromkeys(texts))
        for schedd, texts in errors.items()
    ]
    return (
        f"The DAG could not be submitted in {tries} tries on {len(exhausted)} schedd(s). "
        f"Contact {context.settings.contact}. The errors:" + "".join(lines)
    )
