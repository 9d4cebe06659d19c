"""The poll: two queries to each schedd bring the states of all our jobs there into Redis."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from actions.following.kills import stop_killed_jobs
from actions.following.nodes import NOT_YET_GONE
from actions.following.rounds import follow_round
from actions.following.sighting import Sighting
from actions.following.strangers import handle_unknown_dags, with_tokens
from actions.holdups import noting_faults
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
from worker.condor.dags import COLLECTED, COLLECTED_AS, SEALED, TOKEN, JobStatus
from worker.condor.gateway import ScheddError
from worker.model.waiting import Waiting
from worker.store.restarts import Restarts

DAGS_PER_CALL = 100

_COMMON = (TOKEN, "CRAB_ReqName", "ClusterId", "JobStatus", "HoldReason", "EnteredCurrentStatus")
_OF_DAGS = (
    *(*_COMMON, SEALED, COLLECTED, COLLECTED_AS, "HoldReasonCode", "LastHoldReasonCode", "RemoveReason"),
    *(dags.KILLED_JOBS_SENT, dags.FINISHED_WITH),
    *("NumJobStarts", "CurrentHosts", "ExitCode", "DAG_NodesDone", "DAG_NodesFailed", "CRAB_FailedNodeLimit"),
)
_OF_NODES = (*_COMMON, "CRAB_Id", "MachineAttrGLIDEIN_CMSSite0")

Watched = tuple[Record, Round]
Seen = tuple[Record, Round, Sighting]


@dataclass(frozen=True)
class _Queue:
    """The ads by submit token. An adopted DAG without one is keyed by cluster, and its jobs by task name."""

    dags: dict[object, Ad]
    nodes: dict[str, dict[str, Ad]]

    def of(self, token: str) -> Sighting:
        return Sighting(self.dags.get(token), self.nodes.get(token, {}))

    def of_round(self, record: Record, round_: Round) -> Sighting:
        if round_.token:
            return self.of(round_.token)
        return Sighting(self.dags.get(round_.cluster), self.nodes.get(record.name, {}))


class LookAtSchedds(RecurringAction):
    essential = True

    def period(self, settings: Settings) -> float:
        return settings.schedds.look_interval_s

    def subjects(self, services: Services) -> Sequence[str]:
        return sorted({*services.directory.listed(), *services.store.watched_schedds()})

    def run(self, services: Services, subject: str) -> None:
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
            with noting_faults(
                services, record.name, Waiting.FAULT, f"Round {round_.number} cannot be followed"
            ):
                _follow(services, record, round_, snapshot)
        highest_mark = max((known_mark, *(ad.get(COLLECTED_AS) or 0 for ad in queue.dags.values())))
        handle_unknown_dags(
            services, subject, [ad for key, ad in queue.dags.items() if key not in tokens], highest_mark
        )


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
        nodes_left = any(ad["JobStatus"] != JobStatus.REMOVED for ad in snapshot.queued.values())
        if record.kill or round_.state is RoundState.ABANDONED:
            if nodes_left or not stopped:
                into.append(dags.jobs_of(record, round_))
        elif (
            dag and dag["JobStatus"] == JobStatus.HELD and not dag.get(SEALED) and not dags.awaits_spool(dag)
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
            services.condor.edit(schedd, held, SEALED, True)


@contextmanager
def _ignoring_refusals(schedd: str) -> Iterator[None]:
    """Log a refused edit or removal, as of an adopted DAG, so that the other DAGs are still followed."""
    try:
        yield
    except ScheddError as error:
        if error.silent:
            raise
        get_logger().warning(str(error), schedd=schedd)


def _follow(services: Services, record: Record, round_: Round, snapshot: Sighting) -> None:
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
