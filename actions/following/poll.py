"""LookAtSchedds, the poll: two queries to each schedd bring the states of all our jobs there into Redis."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from actions.dag.tidy_job import submit_tidy_job
from actions.following.catch_up import is_unknown_to
from actions.following.job_states import COOLS_DOWN_UNTIL, NOT_YET_GONE, QueueSnapshot
from actions.following.rounds import follow_round, stop_killed_jobs
from worker import clock
from worker.api import (
    Ad,
    Expr,
    Record,
    RecurringAction,
    Round,
    RoundState,
    Services,
    Settings,
    Status,
    all_of,
    any_of,
    equals,
    get_logger,
)
from worker.condor import dags
from worker.condor.dags import (
    COLLECTED,
    COLLECTED_AS,
    IS_DAG,
    IS_LIVE,
    ROUND_ENDED,
    TOKEN,
    JobStatus,
    is_paused,
    was_sent,
)
from worker.condor.gateway import ScheddError
from worker.condor.writer import literal
from worker.engine.each_task import record_errors
from worker.model.waiting import Waiting
from worker.schedds.task_dags import note_compared
from worker.store.restarts import Restarts, UnknownDag, note_unknown_dags

DAGS_PER_CALL = 100
REST_PER_AD_S, LONGEST_REST_S = 0.01, 3.0
"""A poll costs in step with the queue's length. So a short `look_interval_s` is only for a short one."""

_COMMON = (TOKEN, "CRAB_ReqName", "ClusterId", "JobStatus", "HoldReason", "EnteredCurrentStatus")
_OF_DAGS = (
    *(*_COMMON, ROUND_ENDED, COLLECTED, COLLECTED_AS, "HoldReasonCode", "LastHoldReasonCode"),
    *("RemoveReason", "LastJobStatus"),
    *(dags.KILLED_JOBS_SENT, dags.FINISHED_WITH, dags.RESTART_ASKED, COOLS_DOWN_UNTIL),
    *("NumJobStarts", "CurrentHosts", "ExitCode", "DAG_NodesDone", "DAG_NodesFailed", "CRAB_FailedNodeLimit"),
)
_OF_NODES = (*_COMMON, "CRAB_Id", dags.PACKED_JOBS, "MachineAttrGLIDEIN_CMSSite0")

Watched = tuple[Record, Round]
Seen = tuple[Record, Round, QueueSnapshot]

MARKED_AT_ONCE = 500


@dataclass(frozen=True)
class _Queue:
    """The ads by submit token. An adopted DAG without one is keyed by cluster, and its jobs by task name."""

    dags: dict[object, Ad]
    nodes: dict[str, dict[str, Ad]]

    def of(self, token: str) -> QueueSnapshot:
        return QueueSnapshot(self.dags.get(token), self.nodes.get(token, {}).values())

    def of_round(self, record: Record, round_: Round) -> QueueSnapshot:
        if round_.token:
            return self.of(round_.token)
        return QueueSnapshot(self.dags.get(round_.cluster), self.nodes.get(record.name, {}).values())


class LookAtSchedds(RecurringAction):
    essential = True

    def period(self, settings: Settings) -> float:
        return settings.schedds.look_interval_s

    def subjects(self, services: Services) -> Sequence[str]:
        return sorted({*services.directory.listed(), *services.store.watched_schedds()})

    def run(self, services: Services, subject: str) -> float:
        # Read before the queries: a DAG that was submitted after them must not be taken for missing.
        known_mark = Restarts(services.redis).collected_up_to(subject)
        rounds = _watched(services, subject)
        tokens = {round_.token for _, round_ in rounds}
        adopted = [record.name for record, round_ in rounds if not round_.token]
        queue = _query_queue(services, subject, adopted, known_mark, {token for token in tokens if token})
        seen = [(record, round_, queue.of_round(record, round_)) for record, round_ in rounds]
        _enforce(services, subject, seen)
        random.shuffle(seen)  # so that a round that is slow to read does not always delay the same others
        for record, round_, snapshot in sorted(seen, key=lambda one: not one[0].kill):
            with record_errors(
                services, record.name, Waiting.FAULT, f"Round {round_.number} cannot be followed"
            ):
                _follow(services, record, round_, snapshot)
        _prompt_restarts(services, subject, seen)
        highest_mark = max((known_mark, *(ad.get(COLLECTED_AS) or 0 for ad in queue.dags.values())))
        handle_unknown_dags(
            services, subject, [ad for key, ad in queue.dags.items() if key not in tokens], highest_mark
        )
        return min(REST_PER_AD_S * sum(len(snapshot.nodes) for *_, snapshot in seen), LONGEST_REST_S)


def _watched(services: Services, schedd: str) -> list[Watched]:
    return [
        (record, round_)
        for record in services.store.get_many(services.store.watched(schedd))
        for round_ in record.rounds
        if round_.schedd == schedd and round_.watched
    ]


def _query_queue(
    services: Services, schedd: str, adopted: list[str], known_mark: int, tokens: set[str]
) -> _Queue:
    condor = services.condor
    ours = any_of(Expr(f"{TOKEN} =!= undefined"), *(equals("CRAB_ReqName", name) for name in adopted))
    unaccounted = Expr(f"({COLLECTED} =!= true || {COLLECTED_AS} > {known_mark})")
    before = services.stats.get(schedd)
    try:
        dag_ads = condor.query(schedd, all_of(dags.IS_DAG, unaccounted, ours), _OF_DAGS, even_if_silent=True)
        if before.unreachable:
            services.stats.set_reachable(schedd)
            get_logger().info("The schedd answers again.", schedd=schedd)
        if missing := sorted(tokens.difference(ad.get(TOKEN) for ad in dag_ads)):
            # A restored record may still have a live round whose DAG is marked as collected.
            dag_ads += condor.query(schedd, all_of(dags.IS_DAG, with_tokens(missing)), _OF_DAGS)
        node_ads = condor.query(schedd, all_of(dags.IS_NODE, ours, NOT_YET_GONE), _OF_NODES)
    except ScheddError as error:
        if not error.silent:
            services.stats.set_unreachable(schedd, str(error), silent=False)
        raise
    nodes: dict[str, dict[str, Ad]] = defaultdict(dict)
    for ad in sorted(node_ads, key=lambda ad: ad["ClusterId"]):
        nodes[ad.get(TOKEN) or ad["CRAB_ReqName"]][str(ad.get("CRAB_Id"))] = ad
    return _Queue({ad.get(TOKEN) or ad["ClusterId"]: ad for ad in dag_ads}, nodes)


def _enforce(services: Services, schedd: str, seen: list[Seen]) -> None:
    """Mark the DAGs that have ended, and remove jobs that must not run on. The next poll sees the result."""
    ended: list[Expr] = []
    unwanted: dict[str, list[Expr]] = {dags.KILLED: [], "Its round is over": []}
    for record, round_, snapshot in seen:
        dag, into = (
            snapshot.dag,
            unwanted[dags.KILLED if record.kill is Status.KILLED else "Its round is over"],
        )
        stopped = dag is None or dag["JobStatus"] in (JobStatus.REMOVED, JobStatus.COMPLETED)
        nodes_left = any(ad["JobStatus"] != JobStatus.REMOVED for ad in snapshot.nodes)
        if record.kill or round_.state is RoundState.ABANDONED:
            if nodes_left or not stopped:
                into.append(dags.jobs_of(record, round_))
        elif (
            dag
            and dag["JobStatus"] == JobStatus.HELD
            and not dag.get(ROUND_ENDED)
            and not dags.awaits_spool(dag)
        ):
            if not snapshot.paused or clock.now() >= record.expires:
                ended.append(dags.dag_of(record, round_))
        elif nodes_left and not snapshot.dag_is_live and round_.state is not RoundState.COMMITTED:
            into.append(all_of(dags.jobs_of(record, round_), dags.IS_NODE))
    for reason, jobs in unwanted.items():
        for start in range(0, len(jobs), DAGS_PER_CALL):
            with _ignoring_refusals(schedd):
                services.condor.remove(
                    schedd, all_of(any_of(*jobs[start : start + DAGS_PER_CALL]), dags.IS_LIVE), reason
                )
    for start in range(0, len(ended), DAGS_PER_CALL):
        with _ignoring_refusals(schedd):
            held = all_of(any_of(*ended[start : start + DAGS_PER_CALL]), Expr("JobStatus == 5"))
            services.condor.edit(schedd, held, ROUND_ENDED, True)


def _prompt_restarts(services: Services, schedd: str, seen: list[Seen]) -> None:
    """Make the schedd start the DAGs that have become idle again, as after a job kill.

    A quiet schedd looks for them only every SCHEDD_INTERVAL, five minutes by default, and HTCondor 25 ignores
    condor_reschedule. It does look whenever a job's files have been spooled, so send one with nothing to do.
    """
    by_starts: dict[int, list[str]] = defaultdict(list)
    for record, round_, snapshot in seen:
        if snapshot.dag and snapshot.awaits_restart and round_.token and round_.live and not record.kill:
            by_starts[snapshot.dag["NumJobStarts"]].append(round_.token)
    with _ignoring_refusals(schedd):
        # Mark first, so that a schedd which refuses the job is not sent one at every poll.
        for starts, tokens in by_starts.items():
            services.condor.edit(schedd, all_of(IS_DAG, with_tokens(tokens)), dags.RESTART_ASKED, starts)
        if by_starts:
            submit_tidy_job(services, schedd, [])


@contextmanager
def _ignoring_refusals(schedd: str) -> Iterator[None]:
    """Log a refused edit or removal, as of an adopted DAG, so that the other DAGs are still followed."""
    try:
        yield
    except ScheddError as error:
        if error.silent:
            raise
        get_logger().warning(str(error), schedd=schedd)


def _follow(services: Services, record: Record, round_: Round, snapshot: QueueSnapshot) -> None:
    if round_.live:
        stop_killed_jobs(services, record, round_, snapshot)
        follow_round(services, record, round_, snapshot)
    elif not snapshot.is_live:
        removed = f"The abandoned DAG of round {round_.number} is gone from {round_.schedd}."

        def swept(record: Record) -> Record:
            if record.rounds[round_.number : round_.number + 1] != (round_,):
                return record
            return record.with_round(round_.number, swept=True).with_event(removed)

        services.store.update(record.name, swept)


def handle_unknown_dags(services: Services, schedd: str, unknown_dags: list[Ad], highest_mark: int) -> None:
    """Handle the DAGs that belong to no live round: note, remove, report or mark each as collected.

    `highest_mark` is the highest sequence number of a collected DAG that this or an earlier poll has seen.
    """
    restarts = Restarts(services.redis)
    sent = [ad for ad in unknown_dags if ad.get(TOKEN) and was_sent(ad)]
    names = {str(ad.get("CRAB_ReqName")) for ad in sent}
    records = {record.name: record for record in services.store.get_many(names)}
    known = [(records[name], ad) for ad in sent if (name := str(ad.get("CRAB_ReqName"))) in records]
    restarts.note_behind({record.name for record, ad in known if is_unknown_to(record, ad)})
    note_compared(services, schedd)
    if missing := names - records.keys():
        missing -= services.store.unreadable().keys()
        _report_unknown(services, schedd, [ad for ad in sent if str(ad.get("CRAB_ReqName")) in missing])
    if disowned := [ad[TOKEN] for r, ad in known if ad[TOKEN] in r.disowned_tokens and _may_run(ad)]:
        services.condor.remove(schedd, all_of(with_tokens(disowned), IS_LIVE), "Its round was given up")
    done = [(record, ad) for record, ad in known if _is_done_with(record, ad) and not ad.get(COLLECTED)]
    if done := done[:MARKED_AT_ONCE]:
        # Ended DAGs stay in the queue for weeks. Mark them, so that later polls leave them out.
        highest_mark = max(highest_mark + 1, int(clock.now() * 1000))
        dags = all_of(IS_DAG, with_tokens([ad[TOKEN] for _, ad in done]))
        services.condor.edit(schedd, dags, COLLECTED_AS, highest_mark)
        services.condor.edit(schedd, dags, COLLECTED, True)
    if highest_mark > restarts.collected_up_to(schedd):
        restarts.note_collected_up_to(schedd, highest_mark)


def with_tokens(tokens: list[str]) -> Expr:
    return Expr(f"member({TOKEN}, {literal(tokens)})")


def _may_run(dag: Ad) -> bool:
    return bool(dag["JobStatus"] <= JobStatus.RUNNING or is_paused(dag))


def _is_done_with(record: Record, dag: Ad) -> bool:
    if _may_run(dag):
        return False
    return dag[TOKEN] in record.disowned_tokens or any(
        round_.token == dag[TOKEN]
        and (round_.state is RoundState.ENDED or round_.swept)
        and not round_.uncollected
        for round_ in record.rounds
    )


def _report_unknown(services: Services, schedd: str, ads: list[Ad]) -> None:
    """Report DAGs whose task has no record. They may be another service's, so they are not removed."""
    dags = [UnknownDag(schedd, ad["ClusterId"], str(ad.get("CRAB_ReqName")), _may_run(ad)) for ad in ads]
    for dag in note_unknown_dags(services.redis, dags):
        get_logger().warning("A DAG's task has no record.", schedd=schedd, cluster=dag.cluster, of=dag.task)
