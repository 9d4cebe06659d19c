"""Recurring work for crabserver."""

from worker.contracts.actions import RecurringAction
from worker.errors import Fail
from worker.services import Services
from worker.settings import Settings


class PollCrabserver(RecurringAction):
    def period(self, settings: Settings) -> float | None:
        return settings.crabserver.poll_interval_s if settings.crabserver.url else None

    def run(self, services: Services, subject: str) -> None:
        raise Fail("crabserver's REST interface is not spoken yet.")
