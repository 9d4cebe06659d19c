"""Sets the state in which Flower shows each step.

Celery calls every task that returns a success. A step that refuses, fails or kills a CRAB task is shown as
such instead.
"""

import re
from contextlib import suppress
from typing import Any

from celery.worker.request import Request

from worker.contracts.store import TaskStore
from worker.errors import Fail, TaskWorkerError
from worker.model.record import Record
from worker.model.request import TASK_NAME
from worker.model.states import Status

_NO_SUCCESS = re.compile(r"'(waiting|dropped|killed): ")
_REFUSAL = re.compile(rf"'(({TASK_NAME.pattern}: )?refused: .*)'", re.DOTALL)
_EXPLAINED = ("TaskWorkerError(", "Retry(")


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


def of_ending(store: TaskStore, record: Record, summary: str) -> str:
    """Return the result of the step that ended a task, or raise if the task has failed."""
    if record.status is Status.KILLED:
        return f"killed: The task is {record.status}. {summary}"
    if record.failure and record.status is not Status.COMPLETED:
        raise TaskWorkerError(f"The task is {record.status}. {record.failure}{_last_lines(store, record)}")
    return summary


def _last_lines(store: TaskStore, record: Record) -> str:
    """Return the rest of the message whose first line the task's failure quotes."""
    with suppress(Fail):
        for nodes in reversed(store.nodes(record.name, range(len(record.rounds))).values()):
            for attempt in (node.attempts[-1] for node in nodes.values() if node.attempts):
                first, _, rest = attempt.message.strip().partition("\n")
                if attempt.exit_code and rest and first in (record.failure or ""):
                    return f"\n{rest}"
    return ""


def with_refusal(store: TaskStore, answer: str) -> str:
    """Add the reason to a front end's answer, if that is only the name of a task that it has refused."""
    with suppress(Fail):
        record = store.get(answer) if TASK_NAME.fullmatch(str(answer)) else None
        if record and record.status is Status.SUBMITREFUSED:
            return f"{answer}: refused: {record.failure}"
    return answer
