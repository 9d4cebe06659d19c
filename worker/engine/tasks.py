"""The Celery tasks: one for each action, and the one that starts a chain."""

from typing import Any

from redis import RedisError

from worker.contracts.registry import ACTIONS
from worker.contracts.services import Services
from worker.engine.app import START
from worker.engine.rows import RowRequest, of_ending
from worker.engine.runner import run_link
from worker.errors import TaskWorkerError
from worker.logs import get_logger
from worker.store.connection import trouble

_OPTIONS = {
    "throws": (TaskWorkerError,),
    "shared": False,
    "Request": RowRequest,
    "resultrepr_maxsize": 10_000,
}


def register_steps(app: Any, services: Services) -> None:
    def step(task: Any, name: str, turn: int) -> str:
        services.condor.rationed = True
        try:
            outcome = run_link(services, task.name, name, turn)
        except RedisError as error:  # no bug, so no traceback; the step will be published again
            get_logger().warning(trouble(error), task=name, action=task.name)
            raise TaskWorkerError(trouble(error)) from None
        if outcome.retry_in is not None:
            raise task.retry(exc=TaskWorkerError(outcome.text), countdown=outcome.retry_in)
        if outcome.error:
            raise TaskWorkerError(outcome.text)
        if not outcome.next_link:
            task.request.chain = None
        return of_ending(services.store, outcome.ended, outcome.text) if outcome.ended else outcome.text

    def start(name: str) -> str:
        record = services.store.get(name)
        if record is None or record.step is None or record.step.actions:
            return "dropped: the task has moved on"
        services.dispatcher.publish(record)
        started = f"started {record.step.command}"
        after = services.store.get(name)
        # If no step has begun, the worker's settings have refused what the client's allowed.
        if after and after.ended and after.turns == record.turns:
            return of_ending(services.store, after, started)
        return started

    # Register every installed action: a running task's chain may have one that the settings no longer list.
    for action in ACTIONS.entries():
        app.task(step, name=action, bind=True, max_retries=None, **_OPTIONS)
    app.task(start, name=START, **_OPTIONS)
