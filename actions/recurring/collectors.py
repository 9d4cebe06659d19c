"""Keeps the copy of each collector's list of schedds fresh."""

from collections.abc import Sequence

from worker.api import RecurringAction, Services, Settings, get_logger


class ReadCollectors(RecurringAction):
    def period(self, settings: Settings) -> float:
        return settings.schedds.collector_refresh_s

    def subjects(self, services: Services) -> Sequence[str]:
        return [services.settings.collector or "", *services.settings.schedds.other_collectors]

    def run(self, services: Services, subject: str) -> None:
        listing = services.directory.refresh(subject)
        if listing.asked - listing.answered > 1:
            get_logger().warning("The collector gave no list; working from the last one.", collector=subject)
