"""Hands events to the listeners. Each listener has its own runs, so a slow one delays no other."""

from collections.abc import Sequence

from worker.api import RecurringAction, Services, Settings, TaskEvent, TaskWorkerError, get_logger, load
from worker.contracts.registry import LISTENERS
from worker.model.base import DAY
from worker.store.events import EventQueue

_TRIMMING = ""


class TellListeners(RecurringAction):
    essential = True

    def period(self, settings: Settings) -> float:
        return settings.hooks.interval_s

    def subjects(self, services: Services) -> Sequence[str]:
        return [_TRIMMING, *services.hooks(LISTENERS)]

    def run(self, services: Services, subject: str) -> None:
        queue, settings = EventQueue(services.redis), services.settings.hooks
        queue.enrol(services.hooks(LISTENERS))
        if subject == _TRIMMING:
            for name, stored in queue.trim(settings.keep_days * DAY, services.hooks(LISTENERS)):
                event = stored.decode(errors="replace")
                get_logger().error(
                    "Dropped an event that a listener kept failing on.", listener=name, dropped=event
                )
            return
        listener, log = services.plugin(LISTENERS, subject), get_logger().bind(listener=subject)
        for position, stored in queue.due(subject, settings.retry_s):
            try:
                listener.hear(load(stored, TaskEvent))
            except (Exception, SystemExit) as error:
                is_bug = not isinstance(error, TaskWorkerError)
                log.warning("A listener failed, and gets the event again", error=str(error), exc_info=is_bug)
            else:
                queue.settle(subject, position)
