"""`taskworker.enqueue`: the Celery task with which a front end pushes a task record."""

from collections.abc import Callable
from typing import Any

import msgspec
from celery import Celery
from celery.exceptions import Reject
from redis import RedisError

from worker.contracts.registry import FRONTENDS
from worker.contracts.services import Services
from worker.engine.rows import RowRequest, with_refusal
from worker.errors import Refuse, Retry, SettingsError
from worker.logs import get_logger
from worker.reading import check_json
from worker.store.connection import trouble

ENQUEUE = "taskworker.enqueue"
_HIDDEN = {"argsrepr": "(<task record>,)", "kwargsrepr": "{}"}
_RETRY_S = 5


class DiscreetRequest(RowRequest):
    """Keeps the record out of events, logs and `celery inspect`, whatever the sender put in the headers."""

    def __init__(self, message: Any, *args: Any, headers: Any = None, **kwargs: Any) -> None:
        (message.headers if headers is None else headers).update(_HIDDEN)
        message.headers.update(_HIDDEN)
        super().__init__(message, *args, headers=headers, **kwargs)

    def info(self, safe: bool = False) -> Any:
        return super().info(safe=True)


def register(app: Celery, get_services: Callable[[], Services]) -> None:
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
                raise task.retry(exc=problem, countdown=_RETRY_S, **_HIDDEN) from None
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
