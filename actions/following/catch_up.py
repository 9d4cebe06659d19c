"""Adds to a record the DAGs that it lacks, as after Redis was restored from a backup."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from actions.following.layout1 import layout_1_round_copy
from worker.api import (
    Ad,
    Command,
    Nodes,
    Record,
    RecurringAction,
    Retry,
    Round,
    RoundState,
    Services,
    Settings,
    Status,
    get_logger,
    load,
    replace,
)
from worker.condor.dags import BUNDLE, TOKEN, was_sent
from worker.contracts.storage import Unreadable, Write
from worker.engine import steps
from worker.engine.each_task import record_errors
from worker.model.record import RoundCopy
from worker.model.waiting import Waiting
from worker.schedds.task_dags import Found, abandoned_by, ask_schedds
from worker.store.bundle import ROUND, member_of
from worker.store.restarts import Restarts

TASKS_PER_RUN = 200


def is_unknown_to(record: Record, dag: Ad) -> bool:
    """Whether a DAG has received its files, although the record has no commit for it."""
    token = dag.get(TOKEN)
    if not token or not was_sent(dag) or token in record.disowned_tokens:
        return False
    return not any(round_.token == token and round_.cluster is not None for round_ in record.rounds)


def catch_up(services: Services, record: Record, dags: Iterable[Found]) -> bool:
    """Add the DAGs that the record lacks.

    Return whether any was; the running step has then lost its lease.
    """
    behind, oldest_first = False, sorted(dags, key=lambda found: found[1].get("QDate") or 0)
    sent = {dag.get(TOKEN) for _, dag in oldest_first if was_sent(dag)}
    for schedd, dag in oldest_first:
        if is_unknown_to(record, dag) and (copy := copy_of(services, record, dag)):
            copy = _with_stored_jobs(services, record, copy)
            change = partial(
                _with_dag, copy=copy, schedd=schedd, dag=dag, sent=sent, settings=services.settings
            )
            record, behind = services.dispatcher.update_and_wake(record.name, change), True
            get_logger().warning(
                f"The record was behind: {schedd} has round {copy.round.number}.",
                task=record.name,
            )
    return behind


def _with_stored_jobs(services: Services, record: Record, copy: RoundCopy) -> RoundCopy:
    """Prefer the round's jobs as Redis has them, with their results.

    Redis has the jobs of a round that the record lacks only after `repair` has rebuilt the record.
    """
    number, stored = copy.round.number, {}
    if number >= len(record.rounds):
        with suppress(Unreadable):
            stored = services.store.nodes(record.name, [number]).get(number, {})
    return replace(copy, nodes={job_id: stored.get(job_id, node) for job_id, node in copy.nodes.items()})


def copy_of(services: Services, record: Record, dag: Ad) -> RoundCopy | None:
    """Return the copy of the round that the DAG's bundle holds, or None if another service made the DAG."""
    if bundle := dag.get(BUNDLE):
        try:
            with services.artifacts.of(record.name).open(str(bundle)) as packed:
                copy = load(member_of(packed, ROUND), RoundCopy)
        except Retry as error:
            if isinstance(error.__cause__, FileNotFoundError):
                return None
            raise
        return replace(copy, round=replace(copy.round, bundle=bundle))
    return layout_1_round_copy(services, record, dag)


def _with_dag(
    record: Record, copy: RoundCopy, schedd: str, dag: Ad, sent: set[Any], settings: Settings
) -> Record | Write:
    """Add one DAG to the record. `sent` has the tokens of the task's DAGs that have received their files."""
    if not is_unknown_to(record, dag):
        return record
    number, token = copy.round.number, dag[TOKEN]
    own = record.rounds[number] if number < len(record.rounds) else None
    if own and own.state is RoundState.COMMITTED and own.token not in sent:
        # The committed DAG never got its files, and the DAG that was found replaced it.
        record = record.with_round(number, state=RoundState.PLANNED, cluster=None)
    elif own and own.cluster is not None:
        doubled = (
            f"{schedd} had a second DAG for round {number}, which is removed. Its jobs may have run twice."
        )
        return replace(record.with_warnings([doubled]), disowned_tokens=(*record.disowned_tokens, token))
    record = steps.cancel_planned(record, "It was planned from a record that was behind.")
    while record.rounds and record.rounds[-1].cluster is None and len(record.rounds) > number:
        record = replace(record, rounds=record.rounds[:-1])
    nodes: dict[int, Nodes] = {gap: {} for gap in range(len(record.rounds), number)}
    gaps = (Round(number=gap, plan=copy.round.plan, size=0, state=RoundState.CANCELLED) for gap in nodes)
    place = {"schedd": schedd, "cluster": dag["ClusterId"], "token": token, "spooled_at": dag.get("QDate")}
    round_ = replace(copy.round, state=RoundState.SPOOLED, caught_up=True, **place)
    record = replace(
        record.with_event(f"Round {number} was found at {schedd}; the record had been behind."),
        rounds=(*record.rounds[:number], *gaps, round_, *record.rounds[number + 1 :]),
        retired_tokens=tuple(retired for retired in record.retired_tokens if retired != token),
        artifacts={**record.artifacts, **copy.artifacts},
        groups=copy.groups or record.groups,
        excused=tuple(dict.fromkeys((*record.excused, *copy.excused))),
        proceeded=True,
    )
    return Write(_resumed(record, dag, settings), nodes={**nodes, number: copy.nodes}, corrects=True)


def _resumed(record: Record, dag: Ad, settings: Settings) -> Record:
    record = replace(record, status=Status.SUBMITTED)
    # A DAG that is newer than the kill comes from a resubmit, which cancels the kill.
    if record.kill and (dag.get("QDate") or 0) <= (record.killed_at or record.updated) + 1:
        return steps.begin(record, Command.KILL, settings)
    return steps.follow(replace(record.with_failure(None), kill=None), settings)


class CatchUp(RecurringAction):
    """Corrects the records that a poll has found to lack a DAG.

    The poll does not do this itself, because it would then depend on the artifact store.
    """

    essential = True

    def period(self, settings: Settings) -> float:
        return min(settings.schedds.look_interval_s, 2)

    def run(self, services: Services, subject: str) -> None:
        restarts = Restarts(services.redis)
        for name in restarts.behind(TASKS_PER_RUN):
            with record_errors(services, name, Waiting.FAULT, "The record is behind its schedds"):
                if record := services.store.get(name):
                    collector = services.store.request(name).collector
                    dags, silent = ask_schedds(services, name, collector, given_up=abandoned_by(record))
                    catch_up(services, record, dags)
                    if silent:  # a silent schedd may have more DAGs, so try again
                        continue
                restarts.forget_behind(name)
