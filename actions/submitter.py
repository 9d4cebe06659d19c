"""DagmanSubmitter: gets exactly one DAG of a round running, by submit, commit and spool.

The round first needs a DAG slot at a schedd. If none is free, its task queues for one.
"""

import re
import secrets
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from actions.chained import pack_inputs
from actions.dag import names
from actions.dag.dag_job import for_submission
from actions.dag.files import runtime_file
from actions.existing_dags import adopt_foreign, check_recovered_tasks, resolve_commit, submitted
from worker import clock
from worker.api import (
    CREDENTIALS,
    DAG,
    SUBMISSION,
    Action,
    Change,
    Context,
    Done,
    Fail,
    Record,
    Refuse,
    Retry,
    Round,
    RoundState,
    Wait,
    all_of,
    equals,
    quoted,
    replace,
)
from worker.condor.dags import NEVER_SPOOLED, TOKEN
from worker.condor.gateway import ScheddError
from worker.contracts.storage import DagSlot, NoRoom
from worker.engine import steps
from worker.errors import LeaseLost
from worker.schedds.availability import Availability, ScheddStatus, choose, schedd_statuses
from worker.store import keys
from worker.store.sandbox import sandbox_of

TRY_AGAIN_S = 120
"""How often a task that queues for a DAG slot looks for a new schedd. Admit wakes it when it gets a slot."""
_WELL = (Availability.READY, Availability.CLOSED)


class DagmanSubmitter(Action):
    needs = (DAG,)
    makes = (SUBMISSION,)

    def run(self, context: Context) -> Done:
        if context.record.unsent_round is None:
            return Done("There is no round to submit.")
        number = context.round.number
        if context.round.state is RoundState.COMMITTED and (recovered := resolve_commit(context, number)):
            return recovered
        check_recovered_tasks(context)
        token = secrets.token_hex(12)
        # Store the new token before any schedd sees it, and retire the previous try's token.
        schedd = take_dag_slot(
            context, number, lambda record: record.without_token(number).with_round(number, token=token)
        )
        if adopted := adopt_foreign(context, number):
            return adopted
        with tempfile.TemporaryDirectory(prefix="taskworker-") as folder:
            description = _write_spool_files(context, number, Path(folder))
            return _submit(context, number, schedd, token, description, Path(folder))


def _write_spool_files(context: Context, number: int, folder: Path) -> str:
    """Gather the files to be spooled, and return the DAG job's description."""
    round_, services = context.record.rounds[number], context.services
    if not (round_.bundle and round_.description and round_.schedd and round_.token):
        raise Fail("No DAG has been built: the chain needs DagmanCreator before DagmanSubmitter.")
    context.artifacts.get_file(round_.bundle, folder / names.BUNDLE)
    if sandbox := sandbox_of(context.request, context.record):
        context.artifacts.get_file(sandbox, folder / names.SANDBOX)
    if context.request.data.input_task:
        pack_inputs(context, folder / names.INPUTS)
    (folder / names.BOOTSTRAP).write_bytes(runtime_file(names.BOOTSTRAP))
    (folder / names.BOOTSTRAP).chmod(0o755)
    if proxy := _proxy(context, round_):
        shutil.copy(proxy, folder / names.PROXY)
    setup = (services.directory.location(round_.schedd) or {}).get("RemoteCondorSetup", "")
    common = context.artifacts.get(round_.description).decode()
    description = for_submission(common, context, round_.token, setup, has_proxy=proxy is not None)
    (folder / names.DESCRIPTION).write_text(description, encoding="utf-8")
    return description


def _proxy(context: Context, round_: Round) -> Path | None:
    """A round that nobody has asked for only continues the task, so any valid proxy will do for it."""
    credentials = context.services.plugin(CREDENTIALS, context.settings.credentials.plugin)
    try:
        return credentials.obtain(context.request.user).proxy
    except Refuse as refusal:
        if refusal.code != "short_proxy" or round_.number == 0 or round_.resubmitted:
            raise
    short = credentials.renew(context.request.user)
    if short.expires:  # RenewProxies would count on min_hours
        key = keys.proxy(context.record.name, round_.number)
        context.services.redis.set(key, short.expires, exat=int(context.record.expires) + 1)
    return short.proxy


def _submit(context: Context, number: int, schedd: str, token: str, description: str, folder: Path) -> Done:
    kept = context.artifacts.put(description.encode())
    context.log.info(f"{names.DESCRIPTION}:\n{description}")
    started = time.monotonic()
    try:
        with context.services.condor.submit(schedd, description, folder) as submission:
            cluster = submission.cluster
            context.task.update(lambda record: _commit(record, number, token, cluster, kept))
            submission.spool()
    except (ScheddError, LeaseLost):
        _remove_uncommitted(context, number, schedd, token)
        raise
    stats = context.services.stats.success(schedd, cluster, time.monotonic() - started)
    context.log.info("ScheddStats", schedd=schedd, summary=stats.summary)
    return Done(
        f"Submitted round {number} to {schedd} as cluster {cluster}.",
        change=lambda record: submitted(record, number),
    )


def _commit(record: Record, number: int, token: str, cluster: int, description: str) -> Record:
    round_ = record.rounds[number]
    if record.kill or round_.state is not RoundState.PLANNED or round_.token != token:
        raise LeaseLost("the round can no longer be committed")
    return record.with_round(number, state=RoundState.COMMITTED, cluster=cluster, description=description)


def _remove_uncommitted(context: Context, number: int, schedd: str, token: str) -> None:
    """Try to remove a DAG that was submitted but not committed. If that fails, SweepStrays removes it."""
    if context.record.rounds[number].state is RoundState.PLANNED:
        with suppress(LeaseLost):
            context.task.update(lambda record: record.without_token(number))
        with suppress(ScheddError, Wait):
            context.services.condor.remove(
                schedd, all_of(equals(TOKEN, token), NEVER_SPOOLED), "Never committed"
            )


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
            f"{other.offer.name} is {other.why}"
            for other in usable
            if other.availability is not Availability.READY
        ]
        context.log.info(f"Chose {candidate.offer.name}: " + "; ".join((reason, *others)) + ".")
        return candidate.offer.name


def _usable_schedds(context: Context, number: int) -> list[ScheddStatus]:
    """Return the schedds that this round may still go to, whatever their state."""
    request, record = context.request, context.record
    listed = schedd_statuses(context.services, request.collector)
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
        failure = _all_failed(context, tuple(name for name in exhausted if name not in abandoned))
        if not steps.outwaits_outages(record):
            raise Fail(failure)
        anew = {"schedd": None, "exhausted": tuple(name for name in exhausted if name in abandoned)}
        context.task.update(lambda record: record.without_token(number).with_round(number, **anew))
        raise Wait(f"Round {number} will be tried again. {failure}", seconds=context.settings.schedds.rest_s)
    if listed and not (allowed or wanted):
        raise Retry("Every schedd that the collector lists has the weight 0 in schedds.weights.")
    if not allowed:
        raise Retry(f"The collector does not list {wanted or 'any schedd that may be used'}.")
    usable = [candidate for candidate in allowed if candidate.offer.name not in exhausted]
    return _without_refusing(usable, record.rounds[number].refused_by)


def _without_refusing(usable: list[ScheddStatus], refused_by: tuple[str, ...]) -> list[ScheddStatus]:
    """Leave out the schedds that have refused the jobs, latest first, while another is in service."""
    for refusing in refused_by:
        others = [candidate for candidate in usable if candidate.offer.name != refusing]
        if any(other.availability in _WELL and not other.stats.drained for other in others):
            usable = others
    return usable


def _choose_schedd(context: Context, usable: list[ScheddStatus]) -> tuple[ScheddStatus, str] | None:
    ready = [
        candidate
        for candidate in usable
        if candidate.availability is Availability.READY and not candidate.queueing
    ]
    for candidate in ready:
        if candidate.offer.name == context.record.schedd and candidate.stats.rest_until is None:
            return candidate, "it has the task's earlier round"
    if all(candidate.availability is Availability.UNREACHABLE for candidate in usable):
        # Try one anyway. That uses up attempts, so the task fails with the errors if no schedd comes back.
        with_room = [candidate for candidate in usable if candidate.offer.dags < candidate.offer.max_dags]
        return (with_room[0], "no schedd is known to answer") if with_room else None
    return choose(context.services, ready, context.record.user)


def _claim_slot(context: Context, number: int, candidate: ScheddStatus, also: Change) -> None:
    def claim(record: Record) -> Record:
        return also(steps.with_dag_slot(record, number, candidate.offer.name))

    last_resort = candidate.availability is Availability.UNREACHABLE
    context.task.update(
        claim, DagSlot(candidate.offer.name, candidate.offer.max_dags, from_queue=last_resort)
    )


def _queue_for_slot(context: Context, number: int, usable: list[ScheddStatus]) -> NoReturn:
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
    reasons = (f"{s.offer.name} is {busy if s.availability is Availability.READY else s.why}" for s in usable)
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
