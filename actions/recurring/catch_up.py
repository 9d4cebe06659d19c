"""Corrects the records that a look has found to be behind."""

from actions.following.catching_up import catch_up
from actions.holdups import noting_faults
from worker.api import RecurringAction, Services, Settings
from worker.model.waiting import Waiting
from worker.schedds.task_dags import abandoned_by, ask_schedds
from worker.store.restarts import Restarts

AT_ONCE = 200


class CatchUp(RecurringAction):
    """Apart from the look, because it reads the artifact store."""

    essential = True

    def period(self, settings: Settings) -> float:
        return min(settings.schedds.look_interval_s, 2)

    def run(self, services: Services, subject: str) -> None:
        restarts = Restarts(services.redis)
        for name in restarts.behind(AT_ONCE):
            with noting_faults(services, name, Waiting.FAULT, "The record is behind its schedds"):
                if record := services.store.get(name):
                    collector = services.store.request(name).collector
                    dags, silent = ask_schedds(services, name, collector, given_up=abandoned_by(record))
                    catch_up(services, record, dags)
                    if silent:  # they may have more
                        continue
                restarts.forget_behind(name)
