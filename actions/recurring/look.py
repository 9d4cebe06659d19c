"""The periodic look: two queries per schedd bring the states of all our jobs there into the store."""

import random
from collections import defaultdict
from collections.abc import Sequence

from actions.following.nodes import NOT_YET_GONE
from actions.following.rounds import Sighting, follow_round
from worker.api import (
    Ad,
    Expr,
    Record,
    RecurringAction,
    Round,
    RoundState,
    Services,
    Settings,
    TaskWorkerError,
    all_of,
    any_of,
    equals,
    get_logger,
)
from worker.condor import dags
from worker.condor.dags import COLLECTED, SEALED, TOKEN, JobStatus
from worker.condor.gateway import ScheddError
from worker.condor.writer import literal

_COMMON = (TOKEN, "CRAB_ReqName", "ClusterId", "JobStatus", "HoldReason")
_OF_DAGS = (
    *(*_COMMON, SEALED, "HoldReasonCode", "RemoveReason", "NumJobStarts", "CurrentHosts", "ExitCode"),
    *("DAG_NodesDone", "DAG_NodesFailed", "CRAB_FailedNodeLimit"),
)
_OF_NODES = (*_COMMON, "CRAB_Id", "EnteredCurrentStatus", "MachineAttrGLIDEIN_CMSSite0")


class LookAtSchedds(RecurringAction):
    def period(self, settings: Settings) -> float:
        return settings.schedds.look_interval_s

    def subjects(self, services: Services) -> Sequence[str]:
        return sorted({*services.directory.listed(), *services.store.watched_schedds()})

    def run(self, services: Services, subject: str) -> None:
        # Read before the queries: a DAG that was submitted after them must not be taken for missing.
        rounds = [
            (record, round_)
            for record in services.store.get_many(services.store.watched(subject))
            for round_ in record.rounds
            if round_.schedd == subject and (round_.live or _is_unswept(round_))
        ]
        dag_ads, node_ads = _ask(
            services, subject, [record.name for record, round_ in rounds if not round_.token]
        )
        by_key = {ad.get(TOKEN) or ad["ClusterId"]: ad for ad in dag_ads}
        queued: dict[str, dict[str, Ad]] = defaultdict(dict)
        for ad in node_ads:
            queued[ad.get(TOKEN) or ad["CRAB_ReqName"]][str(ad.get("CRAB_Id"))] = ad
        sightings = [
            (
                record,
                round_,
                Sighting(
                    by_key.pop(round_.token or round_.cluster, None), queued[round_.token or record.name]
                ),
            )
            for record, round_ in rounds
        ]
        _enforce(services, subject, sightings)
        random.shuffle(sightings)  # a round that makes the schedd miss a deadline must not always come first
        for record, round_, sighting in sightings:
            try:
                _follow(services, record, round_, sighting)
            except TaskWorkerError as error:
                get_logger().warning(f"Could not follow round {round_.number}: {error}", task=record.name)
            except (LookupError, ValueError, TypeError):
                get_logger().exception(f"Could not follow round {round_.number}", task=record.name)
        _mark_collected(services, subject, list(by_key.values()))


def _is_unswept(round_: Round) -> bool:
    return round_.state is RoundState.ABANDONED and not round_.swept


def _ask(services: Services, schedd: str, adopted: list[str]) -> tuple[list[Ad], list[Ad]]:
    ours = any_of(Expr(f"{TOKEN} =!= undefined"), *(equals("CRAB_ReqName", name) for name in adopted))
    uncollected = all_of(dags.IS_DAG, Expr(f"{COLLECTED} =!= true"), ours)
    before = services.stats.get(schedd)
    try:
        dag_ads = services.condor.query(schedd, uncollected, _OF_DAGS, even_if_silent=True)
        if before.unreachable:
            services.stats.set_reachable(schedd)
            get_logger().info("The schedd answers again.", schedd=schedd)
        return dag_ads, services.condor.query(schedd, all_of(dags.IS_NODE, ours, NOT_YET_GONE), _OF_NODES)
    except ScheddError as error:
        if not error.silent:
            services.stats.set_unreachable(schedd, str(error), silent=False)
        raise


def _enforce(services: Services, schedd: str, sightings: list[tuple[Record, Round, Sighting]]) -> None:
    """Seal the DAGs that are held, and remove what must not run on. The next look sees the outcome."""
    held, unwanted = [], []
    for record, round_, sighting in sightings:
        dag = sighting.dag
        stopped = dag is None or dag["JobStatus"] in (JobStatus.REMOVED, JobStatus.COMPLETED)
        nodes_left = any(ad["JobStatus"] != JobStatus.REMOVED for ad in sighting.queued.values())
        if record.kill or round_.state is RoundState.ABANDONED:
            if nodes_left or not stopped:
                unwanted.append(dags.jobs_of(record, round_))
        elif (
            dag and dag["JobStatus"] == JobStatus.HELD and not dag.get(SEALED) and not dags.awaits_spool(dag)
        ):
            held.append(dags.dag_of(record, round_))
        elif nodes_left and not sighting.dag_is_live and round_.state is not RoundState.COMMITTED:
            unwanted.append(all_of(dags.jobs_of(record, round_), dags.IS_NODE))
    for start in range(0, len(unwanted), 100):
        services.condor.remove(
            schedd, all_of(any_of(*unwanted[start : start + 100]), dags.IS_LIVE), "Its round is over"
        )
    for start in range(0, len(held), 100):
        services.condor.edit(
            schedd, all_of(any_of(*held[start : start + 100]), Expr("JobStatus == 5")), SEALED, True
        )


def _follow(services: Services, record: Record, round_: Round, sighting: Sighting) -> None:
    if round_.live:
        follow_round(services, record, round_, sighting)
    elif not sighting.is_live:
        removed = f"The abandoned DAG of round {round_.number} is gone from {round_.schedd}."
        services.store.update(
            record.name, lambda r: r.with_round(round_.number, swept=True).with_event(removed)
        )


def _mark_collected(services: Services, schedd: str, others: list[Ad]) -> None:
    """Ended DAGs stay in the queue for weeks. Marked, they no longer add to every look."""
    stopped = [ad for ad in others if ad.get(TOKEN) and ad["JobStatus"] > JobStatus.RUNNING]
    over = {
        round_.token
        for record in services.store.get_many({ad["CRAB_ReqName"] for ad in stopped})
        for round_ in record.rounds
        if round_.state is RoundState.ENDED or round_.swept
    }
    if tokens := [ad[TOKEN] for ad in stopped if ad[TOKEN] in over][:500]:
        services.condor.edit(
            schedd, all_of(dags.IS_DAG, Expr(f"member({TOKEN}, {literal(tokens)})")), COLLECTED, True
        )
