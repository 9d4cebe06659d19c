"""The Celery tasks: one for each action, `taskworker.start`, and `taskworker.enqueue` for front ends.

To Celery, every task that returns has succeeded. `RowRequest` changes the events, so that Flower shows a step
that waits, or that refuses, fails or kills a CRAB task, as such.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
from celery import Celery
from celery.exceptions import Reject
from celery.worker.request import Request
from redis import RedisError

from worker.contracts.registry import ACTIONS, FRONTENDS
from worker.contracts.services import Services
from worker.contracts.storage import TaskStore
from worker.engine.app import START
from worker.engine.runner import run_step
from worker.errors import Fail, Refuse, Retry, SettingsError, TaskWorkerError
from worker.logs import get_logger
from worker.model.record import Record
from worker.model.request import TASK_NAME
from worker.model.states import Status
from worker.reading import check_json
from worker.store.connection import trouble

_NO_SUCCESS = re.compile(r"'(waiting|dropped|killed): ")
_REFUSAL = re.compile(rf"'(({TASK_NAME.pattern}: )?refused: .*)'", re.DOTALL)
_EXPLAINED = ("TaskWorkerError(", "Retry(")

ENQUEUE = "taskworker.enqueue"
_HIDDEN_ARGUMENTS = {"argsrepr": "(<task record>,)", "kwargsrepr": "{}"}
_ENQUEUE_RETRY_S = 5


class RowRequest(Request):  # type: ignore[misc]
    """Flower shows an event that it does not know, such as task-killed, as a state of that name."""

    def send_event(self, type: str, **fields: Any) -> None:
        result = str(fields.get("result", ""))
        if state := _NO_SUCCESS.match(result):
            type, fields["result"] = f"task-{state[1]}", f"'{result[state.end() :]}"
        elif refusal := _REFUSAL.fullmatch(result):
            type, fields["exception"] = "task-failed", repr(TaskWorkerError(refusal[1].replace("\\'", "'")))
        if fields.get("exception", "").startswith(_EXPLAINED):
            fields["traceback"] = None
        super().send_event(type, **fields)


def of_ending(record: Record, summary: str) -> str:
    """Return the result of the step that ended a task, or raise if the task has failed."""
    if record.status is Status.KILLED:
        return f"killed: The task is {record.status}. {summary}"
    if record.failure and record.status is not Status.COMPLETED:
        raise TaskWorkerError(f"The task is {record.status}. {record.failure}")
    return summary


def with_refusal(store: TaskStore, answer: str) -> str:
    """Add the reason to a front end's answer, if that is only the name of a task that it has refused."""
    with suppress(Fail):
        record = store.get(answer) if TASK_NAME.fullmatch(str(answer)) else None
        if record and record.status is Status.SUBMITREFUSED:
            return f"{answer}: refused: {record.failure}"
    return answer


_STEP_OPTIONS = {
    "throws": (TaskWorkerError,),
    "shared": False,
    "Request": RowRequest,
    "resultrepr_maxsize": 10_000,
}


def register_steps(app: Any, services: Services) -> None:
    """Register a Celery task for each action, and `taskworker.start`."""

    def step(task: Any, name: str, turn: int) -> str:
        services.condor.rationed = True
        try:
            outcome = run_step(services, task.name, name, turn)
        except RedisError as error:  # no bug, so no traceback; the step will be published again
            get_logger().warning(trouble(error), task=name, action=task.name)
            raise TaskWorkerError(trouble(error)) from None
        if outcome.retry_in is not None:
            raise task.retry(exc=TaskWorkerError(outcome.text), countdown=outcome.retry_in)
        if outcome.error:
            raise TaskWorkerError(outcome.text)
        if not outcome.next_action:
            task.request.chain = None
        return of_ending(outcome.ended, outcome.text) if outcome.ended else outcome.text

    def start(name: str) -> str:
        record = services.store.get(name)
        if record is None or record.step is None or record.step.actions:
            return "dropped: the task has moved on"
        services.dispatcher.publish(record)
        started = f"started {record.step.command}"
        after = services.store.get(name)
        # If no step has begun, the worker's settings have refused what the client's allowed.
        if after and after.ended and after.turns == record.turns:
            return of_ending(after, started)
        return started

    # Register every installed action: a running task's chain may have one that the settings no longer list.
    for action in ACTIONS.entries():
        app.task(step, name=action, bind=True, max_retries=None, **_STEP_OPTIONS)
    app.task(start, name=START, **_STEP_OPTIONS)


class DiscreetRequest(RowRequest):
    """Keeps the record out of events, logs and `celery inspect`, whatever the sender put in the headers."""

    def __init__(self, message: Any, *args: Any, headers: Any = None, **kwargs: Any) -> None:
        (message.headers if headers is None else headers).update(_HIDDEN_ARGUMENTS)
        message.headers.update(_HIDDEN_ARGUMENTS)
        super().__init__(message, *args, headers=headers, **kwargs)

    def info(self, safe: bool = False) -> Any:
        return super().info(safe=True)


def register(app: Celery, get_services: Callable[[], Services]) -> None:
    """Register `taskworker.enqueue`, with which a front end pushes a record."""

    def enqueue(task: Any, record: object, request_id: object = None, front_end: object = None) -> str:
        try:
            services = get_services()
            receiver = services.plugin(FRONTENDS, str(front_end or services.settings.front_end))
            answer = receiver.receive(_as_object(record), None if request_id is None else str(request_id))
            return with_refusal(services.store, answer)
        except (Refuse, SettingsError) as refusal:
            get_logger().warning("A pushed record was refused", reason=str(refusal))
            return f"refused: {refusal}"
        except (Retry, RedisError) as error:
            problem = Retry(trouble(error) if isinstance(error, RedisError) else str(error))
            try:
                raise task.retry(exc=problem, countdown=_ENQUEUE_RETRY_S, **_HIDDEN_ARGUMENTS) from None
            except Reject:  # Redis refused the new message, and Celery would drop the old one too
                raise Reject(str(problem), requeue=True) from None

    app.task(enqueue, name=ENQUEUE, bind=True, shared=False, max_retries=None, Request=DiscreetRequest)


def _as_object(record: object) -> dict[str, Any]:
    try:
        if isinstance(record, str):
            check_json(record, "The task record")
            return msgspec.json.decode(record, type=dict[str, Any])
        return msgspec.convert(record, dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise Refuse(f"The task record is not a JSON object: {error}.") from None
