"""Removes DAGs that were never committed and so can never start, and the DAGs of deleted tasks."""

from collections.abc import Sequence

from actions.following.strangers import with_tokens
from worker.api import Ad, Expr, RecurringAction, Services, Settings, all_of, equals, get_logger
from worker.condor.dags import IS_DAG, NEVER_SPOOLED, TOKEN
from worker.condor.writer import literal
from worker.engine.each_task import only_this_task
from worker.store.deleted import Deletions, UnwantedDags

DELETED_PER_RUN = 200


class SweepStrays(RecurringAction):
    def period(self, settings: Settings) -> float:
        return settings.engine.cleanup_interval_s

    def subjects(self, services: Services) -> Sequence[str]:
        return services.directory.listed()

    def run(self, services: Services, subject: str) -> None:
        if services.stats.get(subject).unreachable:
            return
        unspooled = all_of(IS_DAG, NEVER_SPOOLED, Expr(f"{TOKEN} =!= undefined"))
        for ad in services.condor.query(subject, unspooled, [TOKEN, "CRAB_ReqName", "ClusterId"]):
            name = str(ad.get("CRAB_ReqName"))
            with only_this_task(services, name, "A DAG that can never start was not removed"):
                _sweep(services, subject, name, ad)
        _sweep_deleted(services, subject)


def _sweep(services: Services, schedd: str, name: str, dag: Ad) -> None:
    record = services.store.get(name)
    # Remove only retired tokens. Any other DAG may be about to get its files, or be another service's.
    if record and dag[TOKEN] in record.retired_tokens:
        services.condor.remove(schedd, all_of(equals(TOKEN, dag[TOKEN]), NEVER_SPOOLED), "Never committed")
        get_logger().info(
            f"Removed cluster {dag['ClusterId']} from {schedd}: it could never start.", task=name
        )


def _sweep_deleted(services: Services, schedd: str) -> None:
    """Remove the DAGs of deleted tasks, which also frees their spool folders.

    A task stays on the schedd's list of deleted tasks until the schedd shows none of its jobs.
    """
    deletions = Deletions(services.redis)
    if not (unwanted := deletions.unwanted(schedd, DELETED_PER_RUN)):
        return
    named = Expr(f"member(CRAB_ReqName, {literal([dags.task for dags in unwanted])})")
    ads = services.condor.query(schedd, all_of(named, Expr(f"isString({TOKEN})")), [TOKEN, "CRAB_ReqName"])
    gone = []
    for dags in unwanted:
        with only_this_task(services, dags.task, "The DAGs of this deleted task were not removed"):
            if tokens := _tokens_to_remove(services, dags, ads):
                # An ended DAG would stay until the end of its task's life.
                services.condor.edit(schedd, with_tokens(tokens), "LeaveJobInQueue", False)
                services.condor.remove(schedd, with_tokens(tokens), "Its task was deleted")
            else:
                gone.append(dags)
    deletions.forget(schedd, gone)


def _tokens_to_remove(services: Services, dags: UnwantedDags, ads: list[Ad]) -> list[str]:
    tokens = {ad[TOKEN] for ad in ads if ad["CRAB_ReqName"] == dags.task}
    if dags.tokens:
        return sorted(tokens.intersection(dags.tokens))
    # A new task may have this name. Check after the query, so that none of its DAGs is removed.
    return [] if services.store.get(dags.task) else sorted(tokens)
