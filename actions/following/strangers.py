"""Handles the DAGs that a poll finds and that belong to no live round."""

from actions.following.catching_up import is_unknown_to
from worker import clock
from worker.api import Ad, Expr, Record, RoundState, Services, all_of, get_logger
from worker.condor.dags import COLLECTED, COLLECTED_AS, IS_DAG, IS_LIVE, TOKEN, JobStatus, is_paused, was_sent
from worker.condor.writer import literal
from worker.schedds.task_dags import note_compared
from worker.store.restarts import Restarts
from worker.store.unknown_dags import UnknownDag, note_unknown_dags

MARKED_AT_ONCE = 500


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
