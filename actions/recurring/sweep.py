"""Removes stray DAGs: copies that were submitted but never committed, and so can never start."""

from collections.abc import Sequence

from worker.api import Expr, RecurringAction, Services, Settings, all_of, equals, get_logger
from worker.condor.dags import IS_DAG, NEVER_SPOOLED, TOKEN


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
            record = services.store.get(str(ad.get("CRAB_ReqName")))
            # Any other may be between its submit and its spool, or be another service's.
            if record and ad[TOKEN] in record.retired_tokens:
                services.condor.remove(
                    subject, all_of(equals(TOKEN, ad[TOKEN]), NEVER_SPOOLED), "Never committed"
                )
                get_logger().info(
                    f"Removed cluster {ad['ClusterId']} from {subject}: it could never start.",
                    task=record.name,
                )
