"""SampleSchedds: keeps the history from which Flower plots each schedd's last day."""

from collections.abc import Sequence

from worker.api import RecurringAction, Services, Settings
from worker.schedds.last_known import last_known, sample_of
from worker.store.schedd_history import SAMPLE_S, ScheddHistory


class SampleSchedds(RecurringAction):
    def period(self, settings: Settings) -> float:
        return SAMPLE_S

    def subjects(self, services: Services) -> Sequence[str]:
        # A new service has nothing to sample until its collector has answered.
        return [""] if services.directory.copy(None) else []

    def run(self, services: Services, subject: str) -> None:
        history = ScheddHistory(services.redis)
        for status in last_known(services):
            history.add(status.offer.name, sample_of(status))
