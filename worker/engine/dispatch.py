"""Sends the Celery message for a task's next step. If a message is lost, Reconcile sends it again."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from celery import chain
from kombu.exceptions import OperationalError
from redis import RedisError

from worker.contracts.actions import Action
from worker.contracts.storage import TaskStore, Write
from worker.engine import steps
from worker.engine.admission import admitted, with_allowed_collector, with_own_run_times
from worker.engine.app import START, make_app, queue_length
from worker.errors import Refuse
from worker.logs import get_logger
from worker.model.base import DAY, replace
from worker.model.record import Record
from worker.model.request import LOCAL, TaskRequest
from worker.model.states import Command
from worker.settings import Settings
from worker.store.connection import trouble

# On Redis, 0 is served first.
PRIORITY = {Command.KILL: 0, Command.RESUBMIT: 3, Command.SUBMIT: 6}


class Dispatcher:
    def __init__(
        self, settings: Settings, store: TaskStore, action_named: Callable[[str], Action], *, in_worker: bool
    ) -> None:
        self._settings = settings
        self._store = store
        self._action_named = action_named
        self.in_worker = in_worker

    @cached_property
    def app(self) -> Any:
        return make_app(self._settings)

    def actions_for(self, command: Command, request: TaskRequest) -> tuple[str, ...]:
        return tuple(
            name
            for name in self._settings.chains.of(command)
            if self._action_named(name).applies(request, self._settings)
        )

    def publish(self, record: Record) -> None:
        """Send the rest of the chain, unless the task has ended or is parked."""
        if record.step and not record.step.actions and self.in_worker:
            record = self._store.update(record.name, self._with_actions, known=record)
        step = record.step
        if step is None or step.parked:
            return
        options = {"immutable": True, "priority": PRIORITY[step.command]}
        if step.actions:
            signatures = (
                self.app.signature(action, (record.name, step.turn + offset), **options)
                for offset, action in enumerate(step.actions)
            )
            message = chain(*signatures, app=self.app)
        else:
            message = self.app.signature(START, (record.name,), **options)
        try:
            message.apply_async()
        except (OperationalError, RedisError) as error:
            get_logger().warning(f"The step will be published again. {trouble(error)}", task=record.name)

    def update_and_wake(
        self, name: str, change: Callable[[Record], Record | Write], known: Record | None = None
    ) -> Record:
        """Apply a change that may call `steps.wake` or begin a step, and publish if it did."""
        before: list[Record] = []

        def remembered(record: Record) -> Record | Write:
            before.append(record)
            return change(record)

        record = self._store.update(name, remembered, known)
        old = before[-1]
        if record.turns != old.turns or (old.step and old.step.parked):
            self.publish(record)
        return record

    def backlog(self) -> int:
        """Return the number of messages that wait for a worker."""
        with self.app.connection_for_read() as connection:
            return queue_length(connection.default_channel, self.app.conf.task_default_queue)

    def _with_actions(self, record: Record) -> Record | Write:
        """Fill in the step's actions. The worker's settings decide them, not the client's."""
        if record.step is None or record.step.actions:
            return record
        command = record.step.command
        if command is Command.RESUBMIT:
            return steps.follow(record, self._settings)
        request = self._store.request(record.name)
        if command is Command.SUBMIT:
            return self._admit(record, request)
        killing = steps.begin(record, command, self._settings, self.actions_for(command, request))
        if request.collector and request.origin == LOCAL and not record.rounds:
            # The kill may have come before admission checked the collector's address.
            try:
                return Write(killing, request=with_allowed_collector(request, self._settings))
            except Refuse:
                return Write(killing, request=replace(request, collector=None))
        return killing

    def _admit(self, record: Record, request: TaskRequest) -> Record | Write:
        """Apply the worker's limits, lifetime and groups in place of those that the client assumed."""
        settings, is_new = self._settings, record.requeued is None
        record = replace(
            record,
            expires=record.created + settings.limits.lifetime_days * DAY,
            groups=settings.access.groups.get(record.user, ()),
            warnings=() if is_new else record.warnings,
        )
        try:
            checked = admitted(with_own_run_times(request, settings) if is_new else request, settings)
        except Refuse as refusal:
            return steps.give_up(record.with_warnings(request.warnings), str(refusal), settings, refused=True)
        record = record.with_warnings(checked.warnings)
        record = steps.begin(record, Command.SUBMIT, settings, self.actions_for(Command.SUBMIT, checked))
        return Write(record, request=checked if checked != request else None)
