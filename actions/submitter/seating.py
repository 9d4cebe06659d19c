"""Gets a round a DAG slot at a schedd, or queues its task for one."""

import re
from typing import NoReturn

from worker import clock
from worker.api import Change, Context, Fail, Record, Refuse, Retry, RoundState, Wait, quoted, replace
from worker.contracts.store import NoRoom, SeatClaim
from worker.engine import steps
from worker.schedds.choosing import choose
from worker.schedds.standing import Fitness, Standing, standings

TRY_AGAIN_S = 120
"""Admit wakes a queued task when it gets a slot. It also retries this often, to notice a new schedd."""


def take_dag_slot(context: Context, number: int, also: Change) -> str:
    """Return the schedd at which the round has a DAG slot. `also` goes into the write that takes the slot."""
    round_ = context.record.rounds[number]
    schedd = round_.schedd
    if schedd and schedd not in round_.exhausted and not context.services.stats.get(schedd).drained:
        context.task.update(also)
        return schedd
    while True:
        usable = _usable_schedds(context, number)
        choice = _choose_schedd(context, usable)
        if choice is None:
            _queue_for_slot(context, number, usable)
        candidate, reason = choice
        try:
            _claim_slot(context, number, candidate, also)
        except NoRoom:
            continue
        others = [
            f"{other.offer.name} is {other.why}" for other in usable if other.fitness is not Fitness.READY
        ]
        context.log.info(f"Chose {candidate.offer.name}: " + "; ".join((reason, *others)) + ".")
        return candidate.offer.name


def _usable_schedds(context: Context, number: int) -> list[Standing]:
    """Return the schedds that this round may still go to, whatever their state."""
    request, record = context.request, context.record
    listed = standings(context.services, request.collector)
    abandoned = {round_.schedd for round_ in record.rounds if round_.state is RoundState.ABANDONED}
    wanted = None if request.schedd in abandoned else request.schedd
    allowed = [s for s in listed if (s.offer.name == wanted if wanted else s.offer.weight > 0)]
    if wanted and listed and not allowed and wanted not in context.settings.schedds.weights:
        known = ", ".join(candidate.offer.name for candidate in listed)
        if context.services.directory.location(wanted) is None:
            raise Refuse(f"scheddName {quoted(wanted)} is not among this site's schedds: {known}.")
    exhausted = record.rounds[number].exhausted
    if exhausted and all(candidate.offer.name in exhausted for candidate in allowed):
        if abandoned.issuperset(exhausted):
            raise Fail(f"No schedd is left besides {', '.join(exhausted)}, which was given up.")
        raise Fail(_all_failed(context, tuple(name for name in exhausted if name not in abandoned)))
    if not allowed:
        raise Retry(f"The collector does not list {wanted or 'any schedd that may be used'}.")
    return [candidate for candidate in allowed if candidate.offer.name not in exhausted]


def _choose_schedd(context: Context, usable: list[Standing]) -> tuple[Standing, str] | None:
    ready = [
        candidate for candidate in usable if candidate.fitness is Fitness.READY and not candidate.queueing
    ]
    for candidate in ready:
        if candidate.offer.name == context.record.schedd and candidate.stats.rest_until is None:
            return candidate, "it has the task's earlier round"
    if all(candidate.fitness is Fitness.UNREACHABLE for candidate in usable):
        # Try one anyway. That uses up attempts, so the task fails with the errors if no schedd comes back.
        with_room = [candidate for candidate in usable if candidate.offer.dags < candidate.offer.max_dags]
        return (with_room[0], "no schedd is known to answer") if with_room else None
    return choose(context.services, ready, context.record.user)


def _claim_slot(context: Context, number: int, candidate: Standing, also: Change) -> None:
    def claim(record: Record) -> Record:
        return also(steps.seated(record, number, candidate.offer.name))

    last_resort = candidate.fitness is Fitness.UNREACHABLE
    context.task.update(
        claim, SeatClaim(candidate.offer.name, candidate.offer.max_dags, from_queue=last_resort)
    )


def _queue_for_slot(context: Context, number: int, usable: list[Standing]) -> NoReturn:
    before = context.record.rounds[number].schedd

    def join(record: Record) -> Record:
        if record.rounds[number].schedd != before:
            return record  # Admit has given it a slot meanwhile, and woken it
        names = tuple(candidate.offer.name for candidate in usable)
        record = record.without_token(number).with_round(number, schedd=None)
        return replace(record, waiting_for=names, waiting_since=record.waiting_since or clock.now())

    if clock.now() > context.record.expires:
        raise Fail(f"No schedd had room during the task's life. Contact {context.settings.contact}.")
    context.task.update(join)
    busy = "serving tasks that came earlier"
    reasons = (f"{s.offer.name} is {busy if s.fitness is Fitness.READY else s.why}" for s in usable)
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
