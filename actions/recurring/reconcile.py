"""Publishes overdue steps again, so that a task goes on after a lost message or a dead worker."""

from functools import partial

from worker import clock
from worker.api import Command, Record, RecurringAction, Services, Settings, get_logger, replace
from worker.contracts.registry import ACTIONS
from worker.engine import steps
from worker.engine.each_task import for_each_task
from worker.store import keys

BATCH = 1000
BACKLOG = 50
"""With more messages than this in the queue, a step that has not started is probably among them."""
BACKLOG_PATIENCE = 5
"""Such a step gets this many more grace periods, since a second message would only lengthen the queue."""


class Reconcile(RecurringAction):
    essential = True

    def period(self, settings: Settings) -> float:
        return settings.engine.reconcile_interval_s

    def run(self, services: Services, subject: str) -> None:
        overdue = services.store.up_to(keys.DUE, clock.now(), BATCH)
        backlog = bool(overdue) and services.dispatcher.backlog() > BACKLOG
        publish = partial(_reconcile, services, backlog=backlog)
        for_each_task(services, overdue, publish, "Its step could not be published again", queue=keys.DUE)


def _reconcile(services: Services, name: str, backlog: bool) -> None:
    grace_s = services.settings.engine.grace_s
    before = services.store.require(name)
    step = before.step
    if step is None or step.overdue is None or step.overdue > clock.now():
        return
    if step.actions and step.actions[0] not in ACTIONS.entries():
        return _give_up_on_action(services, before, step.actions[0])
    only_queued = step.lease_until is None and not step.parked and step.command is not Command.KILL
    patient = backlog and only_queued and step.deferrals < BACKLOG_PATIENCE
    again = replace(
        step, parked=False, overdue=clock.now() + grace_s, deferrals=step.deferrals + 1 if patient else 0
    )

    def postpone(record: Record) -> Record:
        return replace(record, step=again) if record.step == step else record

    record = services.store.update(name, postpone, known=before)
    if record.step == again and not patient:
        if not step.parked:
            why = "its process fell silent" if step.lease_until else "it had not started"
            get_logger().warning(f"Published {(*step.actions, 'the first step')[0]} again: {why}.", task=name)
        services.dispatcher.publish(record)


def _give_up_on_action(services: Services, before: Record, action: str) -> None:
    """Handle a step whose action is no longer installed. Celery silently discards its messages."""
    settings = services.settings
    reason = (
        f"The task's chain has the action {action}, which is no longer installed. Contact {settings.contact}."
    )

    def change(record: Record) -> Record:
        if not record.step or record.step != before.step:
            return record
        if record.step.command is Command.KILL:
            return steps.begin(record.with_event(reason), Command.KILL, settings)
        if record.live_rounds:
            return steps.follow(record.with_event(reason), settings)
        return steps.give_up(record, reason, settings)

    get_logger().error(reason, task=before.name)
    services.dispatcher.update_and_wake(before.name, change)
