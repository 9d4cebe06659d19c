"""Brings results from the schedds into the artifact store, task by task and apart from the look."""

import random
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate

from actions.dag import names
from actions.dag.dag_job import COLLECTING_S
from actions.following.results import Awaited, Key, awaited_in, collected, given_up, with_attempts
from actions.following.spool import Spool
from actions.holdups import noting_faults
from worker import clock
from worker.api import (
    MB,
    Attempt,
    Record,
    RecurringAction,
    Retry,
    Round,
    RoundState,
    Services,
    Settings,
    replace,
)
from worker.condor.dags import dag_of
from worker.condor.gateway import ScheddError
from worker.contracts.store import Write
from worker.engine import steps
from worker.model.dataset import some_of
from worker.model.progress import ids_with, with_jobs
from worker.model.record import UNCOLLECTED
from worker.model.waiting import Waiting, with_holdup
from worker.store import keys
from worker.store.bookkeeping import Bookkeeping

QUICK_AT_ONCE, SLOW_AT_ONCE = 3, 2
JOBS_PER_RUN = 100
QUICK_BYTES, SLOW_BYTES = 8 * MB, 256 * MB
SMALL_ROUND = 1000
"""DAGMan's log of a larger one is not quick to fetch."""
MAX_STRAIN = 8


class CollectResults(RecurringAction):
    """Tasks with large or slow results queue apart, so that they hold up only each other."""

    essential = True

    def period(self, settings: Settings) -> float:
        return min(settings.schedds.look_interval_s, 2) / 4

    def subjects(self, services: Services) -> Sequence[str]:
        return services.store.up_to(keys.TO_COLLECT, clock.now(), QUICK_AT_ONCE + SLOW_AT_ONCE)

    def run(self, services: Services, subject: str) -> None:
        pause_s = 3 * services.settings.schedds.look_interval_s

        def later(record: Record) -> Record:
            strain = min(record.collect_strain + 1, MAX_STRAIN)
            return replace(record, collect_at=clock.now() + pause_s, collect_strain=strain)

        records = services.store.get_many([subject])
        if not records:
            return Bookkeeping(services.redis).put_off(subject)
        with noting_faults(
            services, subject, Waiting.RESULTS, "Results cannot be copied from the schedd yet", later
        ):
            # At random, since the schedd of one round may be away.
            if rounds := [round_ for round_ in records[0].rounds if round_.uncollected]:
                _collect(services, records[0], random.choice(rounds))


def _collect(services: Services, record: Record, round_: Round) -> None:
    strain, schedds = record.collect_strain, services.settings.schedds
    ids = sorted(ids_with(round_, UNCOLLECTED))[:JOBS_PER_RUN]
    awaited = sorted(
        awaited_in(services.store.jobs(record.name, round_.number, ids)), key=lambda item: item.size
    )
    if not strain and (awaited[0].size > QUICK_BYTES if awaited else round_.size > SMALL_ROUND):
        services.store.update(record.name, partial(replace, collect_strain=1))
        return
    # After each failure, less is asked for and more time is given.
    batch = _within(awaited, SLOW_BYTES >> 2 * (strain - 1) if strain else QUICK_BYTES)
    deadline_s = schedds.transfer_deadline_s * 2 ** (strain - 1) if strain else schedds.call_deadline_s
    spool = Spool(services, record, round_, deadline_s)
    is_last = round_.logs_awaited and len(batch) == len(awaited) and len(ids) < JOBS_PER_RUN
    logs: dict[str, str] | None = None
    try:
        attempts = collected(spool, batch)
        if is_last and (strain or round_.size <= SMALL_ROUND):
            artifacts = services.artifacts.of(record.name)
            kept = (names.NODE_STATE, names.DAGMAN_LOG, names.DAG_ERRORS)
            logs = {path.name: artifacts.put_file(path) for path in spool.files(kept)}
    except Retry as error:
        if not _is_hopeless(spool, error):
            raise
        attempts, logs = given_up(awaited), {}
    services.dispatcher.update_and_wake(record.name, partial(_with_results, services, round_, attempts, logs))


def _within(awaited: list[Awaited], limit: int) -> list[Awaited]:
    totals = accumulate(item.size for item in awaited)
    return awaited[: max(1, sum(total <= limit for total in totals))]


def _is_hopeless(spool: Spool, error: Retry) -> bool:
    record, round_ = spool.record, spool.round
    if clock.now() > record.expires + COLLECTING_S:
        return True
    if not isinstance(error, ScheddError):
        return False
    assert round_.schedd
    return round_.state is RoundState.ABANDONED or not spool.services.condor.query(
        round_.schedd, dag_of(record, round_), ["ClusterId"]
    )


def _with_results(
    services: Services,
    round_: Round,
    attempts: Mapping[Key, Attempt],
    logs: dict[str, str] | None,
    record: Record,
) -> Record | Write:
    number = round_.number
    if number >= len(record.rounds) or record.rounds[number].token != round_.token:
        return record
    before = services.store.jobs(record.name, number, {job_id for job_id, _ in attempts})
    after = with_attempts(before, attempts)
    record = with_holdup(with_jobs(record, number, before, after), Waiting.RESULTS, "")
    if logs is not None:
        record = record.with_round(number, logs_awaited=False, spool=logs or record.rounds[number].spool)
    if lost := [
        job_id for (job_id, _), attempt in attempts.items() if not attempt.exit_code and not attempt.result
    ]:
        record = record.with_warnings(
            [
                f"Job(s) {some_of(lost)} succeeded, but their results are no longer at {round_.schedd}: "
                "their logs are lost, and any outputs that they did not write to storage."
            ]
        )
    more = any(other.uncollected for other in record.rounds)
    record = replace(record, collect_at=clock.now() * more, collect_strain=record.collect_strain * more)
    if any(node.deliveries for node in after.values()):
        record = replace(record, deliver_at=min(record.deliver_at, clock.now()))
    return Write(steps.wake_for_files(record, services.settings), jobs={number: after})
