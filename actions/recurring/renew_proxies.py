"""Gives the DAGs of running tasks fresh proxies."""

from collections.abc import Sequence

from worker.contracts.actions import RecurringAction
from worker.contracts.registry import CREDENTIALS
from worker.services import Services
from worker.settings import Settings


class RenewProxies(RecurringAction):
    def period(self, settings: Settings) -> float | None:
        return None if settings.credentials.plugin == "none" else 3600

    def subjects(self, services: Services) -> Sequence[str]:
        return services.store.watched_schedds()

    def run(self, services: Services, subject: str) -> None:
        credentials = services.plugin(CREDENTIALS, services.settings.credentials.plugin)
        for name in services.store.watched(subject):
            record = services.store.get(name)
            proxy = credentials.obtain(services.store.request(name).user).proxy
            for round_ in record.live_rounds if record and proxy else ():
                if round_.schedd == subject:
                    services.condor.refresh_proxy(subject, round_.cluster, proxy)
