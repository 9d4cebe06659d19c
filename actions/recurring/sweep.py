"""Removes stray DAGs: copies that were submitted but never committed, and so can never start."""

from collections.abc import Sequence

from worker.api import Ad, Expr, RecurringAction, Services, Settings, all_of, equals, get_logger
from worker.condor.dags import IS_DAG, NEVER_SPOOLED, TOKEN
from worker.engine.each_task import only_this_task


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


def _sweep(services: Services, schedd: str, name: str, dag: Ad) -> None:
    record = services.store.get(name)
    # Any other may be between its submit and its spool, or be another service's.
    if record and dag[TOKEN] in record.retired_tokens:
        services.condor.remove(schedd, all_of(equals(TOKEN, dag[TOKEN]), NEVER_SPOOLED), "Never committed")
        get_logger().info(
            f"Removed cluster {dag['ClusterId']} from {schedd}: it could never start.", task=name
        )
