"""Adds to a record the DAGs that it lacks, as after Redis was restored from a backup."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from actions.following.layout1 import layout_1_round_copy
from worker.api import (
    Ad,
    Command,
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
from worker.model.history import summed_up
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
            change = partial(_with_dag, services=services, copy=copy, schedd=schedd, dag=dag, sent=sent)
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
    round_, stored = copy.round, {}
    if round_.number >= len(record.rounds) or _has_part(record, round_):
        with suppress(Unreadable):
            stored = services.store.nodes(record.name, [round_.number]).get(round_.number, {})
    if round_.part:  # a job that was killed since the restore, as if it still waited, may have run
        stored = {job_id: node for job_id, node in stored.items() if node.attempts}
    nodes = {job_id: stored.get(job_id, node) for job_id, node in copy.nodes.items()}
    return replace(copy, round=summed_up(round_, nodes) if round_.part or copy.parts else round_, nodes=nodes)


def _has_part(record: Record, round_: Round) -> bool:
    return bool(round_.part) and any(own.part == round_.part for own in record.rounds)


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
    record: Record, services: Services, copy: RoundCopy, schedd: str, dag: Ad, sent: set[Any]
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
    record = _without_own_plans(record, copy)
    place = {"schedd": schedd, "cluster": dag["ClusterId"], "token": token, "spooled_at": dag.get("QDate")}
    new = {part.round.number: (part.round, part.nodes) for part in _parts_lacking(services, record, copy)}
    new[number] = replace(copy.round, state=RoundState.SPOOLED, caught_up=True, **place), copy.nodes
    for gap in range(len(record.rounds), max(new)):
        new.setdefault(gap, (Round(number=gap, plan=copy.round.plan, size=0, state=RoundState.CANCELLED), {}))
    rounds = dict(enumerate(record.rounds)) | {at: new[at][0] for at in sorted(new)}
    record = replace(
        record.with_event(f"Round {number} was found at {schedd}; the record had been behind."),
        rounds=tuple(rounds.values()),
        retired_tokens=tuple(retired for retired in record.retired_tokens if retired != token),
        artifacts={**record.artifacts, **copy.artifacts},
        groups=copy.groups or record.groups,
        excused=tuple(dict.fromkeys((*record.excused, *copy.excused))),
        proceeded=True,
    )
    nodes = {at: jobs for at, (_, jobs) in new.items()}
    return Write(_resumed(record, dag, services.settings), nodes=nodes, corrects=True)


def _without_own_plans(record: Record, copy: RoundCopy) -> Record:
    """Undo what was planned from the record that was behind. A part that some DAG knows of waits again."""
    reason, parts = "It was planned from a record that was behind.", {part.part for part in copy.parts}
    known = {r.number for r in record.rounds if r.part and (r.caught_up or r.part in parts)}
    for round_ in record.rounds:
        if round_.number in known and round_.state is RoundState.PLANNED:
            unbuilt = {"state": RoundState.WAITING, "bundle": None, "description": None, "schedd": None}
            record = record.without_token(round_.number).with_round(round_.number, **unbuilt)
        elif round_.number not in known and round_.state is RoundState.WAITING:
            record = record.with_round(round_.number, state=RoundState.CANCELLED, reason=reason)
    record = steps.cancel_planned(record, reason)
    for last in reversed(record.rounds[copy.round.number :]):
        if last.cluster is not None or last.number in known:
            break
        record = replace(record, rounds=record.rounds[:-1])
    return record


def _parts_lacking(services: Services, record: Record, copy: RoundCopy) -> Iterator[RoundCopy]:
    """Yield a large task's other parts that the record lacks. Each waits until its own DAG is found."""
    committed = {round_.number for round_ in record.rounds if round_.cluster is not None}
    for part in copy.parts:
        if part.part and part.number not in (copy.round.number, *committed) and not _has_part(record, part):
            first = services.artifacts.of(record.name).load(part.part, RoundCopy)
            state = part.state if part.state is RoundState.CANCELLED else RoundState.WAITING
            round_ = replace(first.round, part=part.part, state=state, reason=part.reason, caught_up=True)
            yield _with_stored_jobs(services, record, replace(first, round=round_))


def _resumed(record: Record, dag: Ad, settings: Settings) -> Record:
    record = replace(record, status=Status.SUBMITTED)
    # A DAG that is newer than the kill comes from a resubmit, which cancels the kill.
    if record.kill and (dag.get("QDate") or 0) <= (record.killed_at or record.updated) + 1:
        return steps.begin(steps.cancel_waiting(record, steps.STOPPED), Command.KILL, settings)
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
