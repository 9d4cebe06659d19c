"""Updates one round in the record from its schedd, and stops the jobs that its user has killed.

Only the jobs that have changed are read and written.
"""

from dataclasses import dataclass, field
from functools import reduce

from actions.dag import names
from actions.following.attempts import Verdict, from_event_log, from_history, read_journal
from actions.following.destination import as_not_started, with_attempts
from actions.following.job_states import (
    QUEUED,
    UNFINISHED,
    QueueSnapshot,
    ending_of,
    judged,
    moved,
    observed,
)
from actions.following.layout1 import has_layout_1, read_layout_1_journal
from actions.following.removals import kill_if_removed, last_ad, was_killed
from actions.following.spool import Spool
from actions.runtime.judge import KILLED_BY_USER, MAX_MESSAGE
from worker import clock
from worker.api import (
    Ad,
    Expr,
    JobState,
    Nodes,
    Record,
    Round,
    RoundState,
    Services,
    Settings,
    Status,
    all_of,
    get_logger,
    job_histories,
    replace,
)
from worker.condor.dags import (
    IS_LIVE,
    IS_NODE,
    KILLED_JOBS,
    KILLED_JOBS_SENT,
    JobStatus,
    awaits_spool,
    dag_of,
    jobs_of,
    killed_jobs_text,
)
from worker.condor.writer import literal
from worker.contracts.storage import Write
from worker.engine import steps
from worker.model.history import count_states, id_set, ids_with, with_jobs
from worker.model.job_ids import IdSet
from worker.model.jobs import from_ranges
from worker.model.waiting import Waiting, with_wait_reason
from worker.store.task_jobs import counts_by_ids

NOT_BEGUN = "Its round did not begin, because most of an earlier round's jobs had failed."


@dataclass(frozen=True)
class _SpoolReading:
    """What was read from the round's spool folder."""

    journal_at: tuple[int, int]
    verdicts: list[Verdict] = field(default_factory=list)
    complete: bool = True
    errors: str = ""
    """What the DAG job wrote to its standard error."""
    unplaced: list[str] = field(default_factory=list)
    """What was not understood in DAGMan's event log."""
    history_is_short: bool = False
    """The DAG has vanished, and the schedd's history does not reach back to its submission."""


def follow_round(services: Services, record: Record, round_: Round, snapshot: QueueSnapshot) -> None:
    has_vanished = snapshot.dag is None and round_.state is RoundState.STARTED and not record.kill
    dag = last_ad(services, record, round_) if has_vanished else snapshot.dag
    record = kill_if_removed(services, record, round_, dag)
    if round_.state is RoundState.COMMITTED and not record.kill:
        # DagmanSubmitter resolves a commit. But if it has crashed and the DAG runs, follow the DAG anyway.
        if snapshot.has_started and record.step and record.step.crashes:
            _follow_committed(services, record, round_)
        return None
    if round_.state is not RoundState.STARTED and not snapshot.has_started and not record.kill:
        if _will_never_start(services, record, round_, snapshot.dag):
            return _return_to_submitter(services, record, round_)
        if snapshot.is_live and not snapshot.is_steady:
            return None
    if snapshot.is_live and round_.seen == snapshot.digest and not _is_due(round_):
        return None
    found = _read_spool(Spool(services, record, round_), snapshot)
    over = not snapshot.is_live and found.complete
    record = services.dispatcher.update_and_wake(
        record.name, lambda newest: _updated(services, newest, round_, snapshot, found), known=record
    )
    for warning in _warnings(round_, found):
        get_logger().error(warning, task=record.name, schedd=round_.schedd)
    if over:
        get_logger().info(f"Round {round_.number} has ended.", task=record.name, jobs=record.counts)


def _warnings(round_: Round, found: _SpoolReading) -> list[str]:
    errors = [f"in {names.NODES_LOG}, {error}" for error in found.unplaced]
    errors += [f"in that of job {each.id}, {error}" for each in found.verdicts for error in each.errors]
    if not errors:
        return []
    return [
        f"The event log of round {round_.number} at {round_.schedd} was not understood: {errors[0]} "
        f"({len(errors)} error(s) in all). Jobs whose end it does not show are judged by their own reports. "
        "Tell the service's operator."
    ]


def _is_due(round_: Round) -> bool:
    return round_.seen_until is not None and round_.seen_until <= clock.now()


def _will_never_start(services: Services, record: Record, round_: Round, dag: Ad | None) -> bool:
    if dag is None or dag["JobStatus"] == JobStatus.REMOVED:
        return not round_.adopted and not was_killed(record, dag)
    waited = clock.now() - (round_.spooled_at or 0)
    return awaits_spool(dag) and waited > services.settings.schedds.start_timeout_s


def _return_to_submitter(services: Services, record: Record, round_: Round) -> None:
    """Return a round whose DAG did not start to DagmanSubmitter, which checks that and submits again."""

    def unresolved(record: Record) -> Record:
        if record.rounds[round_.number : round_.number + 1] != (round_,):
            return record
        record = record.with_round(round_.number, state=RoundState.COMMITTED, seen="", paused="")
        return steps.wake(
            record.with_event(f"The DAG of round {round_.number} did not start."), services.settings
        )

    services.dispatcher.update_and_wake(record.name, unresolved)


def _follow_committed(services: Services, record: Record, round_: Round) -> None:
    def started(record: Record) -> Record:
        if record.kill or record.rounds[round_.number : round_.number + 1] != (round_,):
            return record
        record = record.with_round(round_.number, state=RoundState.STARTED)
        return steps.follow(replace(record, status=Status.SUBMITTED), services.settings)

    services.dispatcher.update_and_wake(record.name, started)


def _read_spool(spool: Spool, snapshot: QueueSnapshot) -> _SpoolReading:
    round_, over = spool.round, not snapshot.is_live
    nothing = _SpoolReading(round_.journal_at)
    if not round_.token:
        return nothing
    if snapshot.dag is None:
        if over and round_.state is RoundState.STARTED:
            successes, is_whole = from_history(spool, _unfinished(spool, []))
            return _SpoolReading(round_.journal_at, successes, history_is_short=not is_whole)
        return nothing
    due = over or bool(to_be_stopped(spool.record, round_))
    if not snapshot.has_started or not (
        due or _journal_may_have_grown(round_, snapshot, spool.services.settings)
    ):
        return nothing
    if has_layout_1(round_):
        reading = read_layout_1_journal(spool, snapshot.queued, over=over)
    else:
        reading = read_journal(spool)
    verdicts, errors, unplaced = reading.verdicts, "", list[str]()
    # The journal may be late or missing. Once it can no longer grow, judge the rest by the event log.
    if reading.complete and (over or (snapshot.paused and not snapshot.nodes)):
        unfinished = _unfinished(spool, verdicts)
        late, unplaced = from_event_log(spool, unfinished, over=over)
        verdicts = [*verdicts, *late]
        if over and unfinished and not spool.record.kill:
            errors = spool.read(names.DAG_ERRORS).decode(errors="replace").strip()[-MAX_MESSAGE:]
    return _SpoolReading(reading.journal_at, verdicts, reading.complete, errors, unplaced)


def _stored_jobs(services: Services, name: str, round_: Round, ids: set[str]) -> Nodes:
    if round_.ids is None:
        return services.store.nodes(name, [round_.number]).get(round_.number, {})
    return services.store.jobs(name, round_.number, sorted(ids))


def _unfinished(spool: Spool, verdicts: list[Verdict]) -> Nodes:
    nodes = _stored_jobs(spool.services, spool.record.name, spool.round, ids_with(spool.round, *UNFINISHED))
    return {job_id: node for job_id, node in judged(nodes, verdicts, ()).items() if not node.state.final}


def _journal_may_have_grown(round_: Round, snapshot: QueueSnapshot, settings: Settings) -> bool:
    if round_.ids is None:
        return len(snapshot.queued) < round_.size
    behind = snapshot.ended_by_dagman > round_.size - len(id_set(round_, *UNFINISHED))
    return behind or JobState.COOLOFF in round_.ids or _may_miss_a_job(round_, snapshot, settings)


def _may_miss_a_job(round_: Round, snapshot: QueueSnapshot, settings: Settings) -> bool:
    """Whether a job has left the queue without a verdict, or may start and end between two polls."""
    idle = sum(ad["JobStatus"] == JobStatus.IDLE for ad in snapshot.nodes)
    may_come = JobState.UNSUBMITTED in (round_.ids or ()) and 2 * idle < settings.jobs.max_idle
    return may_come or bool(reduce(IdSet.__sub__, snapshot.by_state.values(), id_set(round_, *QUEUED)))


def _updated(
    services: Services, record: Record, read: Round, snapshot: QueueSnapshot, found: _SpoolReading
) -> Record | Write:
    number, settings = read.number, services.settings
    round_ = record.rounds[number] if number < len(record.rounds) else None
    if (
        round_ is None
        or not round_.live
        or (round_.token, round_.journal_at) != (read.token, read.journal_at)
    ):
        return record
    over = not snapshot.is_live and found.complete
    ids = ids_with(round_, *UNFINISHED) if over else moved(round_, snapshot)
    before = _stored_jobs(services, record.name, round_, ids | {verdict.id for verdict in found.verdicts})
    in_doubt = bool(found.unplaced) or found.history_is_short
    ending = ending_of(record, round_, snapshot.dag, found.errors, in_doubt=in_doubt) if over else None
    killed = before.keys() if record.kill is Status.KILLED else from_ranges(record.killed_jobs)
    after = judged(before, found.verdicts, round_.deliveries, killed)
    if round_.starts_no_jobs:
        for job_id in after.keys() - from_ranges(record.killed_jobs):
            if after[job_id].state in (JobState.KILLED, JobState.FAILED) and not before[job_id].state.final:
                after[job_id] = as_not_started(after[job_id])
    after = observed(after, snapshot.queued, ending, paused=bool(snapshot.paused))
    changed = with_wait_reason(with_jobs(record, number, before, after), Waiting.FAULT, "")
    changed = with_attempts(changed, number, before, after, settings)
    changed = changed.with_round(number, journal_at=found.journal_at).with_warnings(_warnings(round_, found))
    if changed.rounds[number].uncollected and not any(other.uncollected for other in record.rounds):
        changed = replace(changed, collect_at=clock.now())
    if over:
        changed = _with_ended_round(changed, number, snapshot, settings)
    else:
        changed = _with_live_round(changed, number, snapshot, found.complete, settings)
    if changed == record and after == before:
        return record
    moved_jobs = {job_id: node for job_id, node in after.items() if node != before[job_id]}
    if any(node.state is JobState.FAILED != before[job_id].state for job_id, node in after.items()):
        changed = steps.wake(changed, settings)
    if ending and ending.of_too_many_failures and round_.part:
        changed = steps.cancel_waiting(changed, NOT_BEGUN)
    if over and not record.is_large:
        rounds = services.store.nodes(record.name, range(len(record.rounds)))
        rounds[number] = {**rounds.get(number, {}), **after}
        changed = replace(changed, counts=count_states(job_histories(changed, rounds)))
    elif over:
        changed = replace(changed, counts=counts_by_ids(changed) or changed.counts)
    if round_.ids is None:
        return Write(changed, nodes={number: after})
    return Write(changed, jobs={number: moved_jobs})


def _with_live_round(
    record: Record, number: int, snapshot: QueueSnapshot, complete: bool, settings: Settings
) -> Record:
    round_, paused = record.rounds[number], snapshot.paused
    if bool(paused) != bool(round_.paused):
        change = f"is paused: {paused}" if paused else "is no longer paused."
        record = steps.wake(record.with_event(f"Round {number} {change}"), settings)
    dagman_runs = snapshot.has_started and not paused
    settled = complete and snapshot.is_steady and not record.kill and not to_be_stopped(record, round_)
    until = record.expires if paused else None
    if dagman_runs and JobState.COOLOFF in (round_.ids or ()):
        # A short retry may start and end between two polls, so read the journal again after the delay.
        until = clock.now() + settings.jobs.retry_delay_s
        settled = settled and settings.jobs.retry_delay_s > settings.schedds.look_interval_s
    if not settled or (dagman_runs and _may_miss_a_job(round_, snapshot, settings)):
        seen, until = "", None
    else:
        seen = snapshot.digest
    state = RoundState.STARTED if snapshot.has_started else round_.state
    record = record.with_round(number, cools_down_until=snapshot.cools_down_until)
    return record.with_round(number, state=state, paused=paused, seen=seen, seen_until=until)


def _with_ended_round(record: Record, number: int, snapshot: QueueSnapshot, settings: Settings) -> Record:
    has_files = bool(record.rounds[number].token and snapshot.dag and snapshot.has_started)
    record = record.with_round(
        number, state=RoundState.ENDED, paused="", seen="", ended_at=clock.now(), logs_awaited=has_files
    ).with_event(f"Round {number} has ended.")
    return steps.wake(record, settings)


def to_be_stopped(record: Record, round_: Round) -> set[str]:
    waiting = (JobState.UNSUBMITTED, JobState.COOLOFF, JobState.IDLE) if round_.starts_no_jobs else ()
    return _killed(record, round_) | ids_with(round_, *waiting)


def _killed(record: Record, round_: Round) -> set[str]:
    return from_ranges(record.killed_jobs) & ids_with(round_, *UNFINISHED) if record.killed_jobs else set()


def stop_killed_jobs(services: Services, record: Record, round_: Round, snapshot: QueueSnapshot) -> None:
    """Stop the jobs that are killed or may not start. This is safe to repeat; the journal shows their end.

    A job in the queue is removed. For one that is not, the ids go into the DAG's ad and DAGMan is restarted,
    because it reads them only when it starts. Its other jobs keep running meanwhile. A pack is stopped
    whole, and the jobs that it has not finished get a new round.
    """
    if record.kill or not to_be_stopped(record, round_):
        return
    assert round_.schedd
    condor, schedd, listed = services.condor, round_.schedd, killed_jobs_text(_killed(record, round_))
    queued = [i for i in listed.split() if i in snapshot.queued]
    if any(snapshot.queued[i]["JobStatus"] != JobStatus.REMOVED for i in queued):
        nodes = list(dict.fromkeys(str(snapshot.queued[i]["CRAB_Id"]) for i in queued))
        these = Expr(f"member(CRAB_Id, {literal(nodes)})")
        condor.remove(schedd, all_of(jobs_of(record, round_), IS_NODE, IS_LIVE, these), KILLED_BY_USER)
    if round_.starts_no_jobs:
        idle = all_of(jobs_of(record, round_), IS_NODE, Expr("JobStatus == 1"))
        condor.remove(schedd, idle, "The outputs of its task cannot be stored")
        # A running job that is listed runs on, and only loses its retries. So one restart serves for all.
        listed = killed_jobs_text(ids_with(round_, *UNFINISHED))
    if snapshot.dag is None or has_layout_1(round_):
        return
    waiting = ids_with(round_, JobState.UNSUBMITTED, JobState.COOLOFF) - snapshot.queued.keys()
    if waiting.intersection(listed.split()) - set(str(snapshot.dag.get(KILLED_JOBS_SENT)).split()):
        dag = dag_of(record, round_)
        condor.edit(schedd, dag, KILLED_JOBS, listed)
        condor.restart(schedd, all_of(dag, Expr("JobStatus == 2")))
        condor.edit(schedd, dag, KILLED_JOBS_SENT, listed)
