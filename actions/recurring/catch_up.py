"""Corrects the records that a poll has found to lack a DAG."""

from actions.following.catching_up import catch_up
from actions.holdups import noting_faults
from worker.api import RecurringAction, Services, Settings
from worker.model.waiting import Waiting
from worker.schedds.task_dags import abandoned_by, ask_schedds
from worker.store.restarts import Restarts

TASKS_PER_RUN = 200


class CatchUp(RecurringAction):
    """Corrects the records that a poll has found to lack a DAG.

    The poll does not do this itself, because it would then depend on the artifact store.
    """

    essential = True

    def period(self, settings: Settings) -> float:
        return min(settings.schedds.look_interval_s, 2)

    def run(self, services: Services, subject: str) -> None:
        restarts = Restarts(services.redis)
        for name in restarts.behind(TASKS_PER_RUN):
            with noting_faults(services, name, Waiting.FAULT, "The record is behind its schedds"):
                if record := services.store.get(name):
                    collector = services.store.request(name).collector
                    dags, silent = ask_schedds(services, name, collector, given_up=abandoned_by(record))
                    catch_up(services, record, dags)
                    if silent:  # a silent schedd may have more DAGs, so try again
                        continue
                restarts.forget_behind(name)
