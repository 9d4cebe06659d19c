"""What a task waits for, other than its jobs."""

import time
from collections.abc import Mapping
from enum import StrEnum
from types import MappingProxyType

from worker.model.base import replace
from worker.model.record import Record, Round
from worker.model.states import Command

FOR_JOBS = "jobs"
"""The code of the Wait of a task that waits only for its jobs."""
INPUT_FAILED = "input_failed"
"""That of a task whose Data.inputTask will not become whole unless its user does something."""


class Waiting(StrEnum):
    ROOM = "room"
    """Every schedd that it may use has its full number of DAGs."""
    RETRY = "retry"
    """An action has failed, and runs again."""
    ACTION = "action"
    """An action has raised Wait."""
    KILL = "kill"
    RELEASE = "release"
    """Somebody holds its DAG."""
    COOL_DOWN = "cool_down"
    """The schedd lets some time pass before it starts its DAGMan again."""
    SCHEDD = "schedd"
    """A schedd that has one of its DAGs does not answer."""
    RESULTS = "results"
    """Results cannot be copied from the schedd to the artifact store."""
    DELIVERY = "delivery"
    FAULT = "fault"
    """This service has a fault. The jobs keep running."""


def waiting_for(
    record: Record, unreachable: Mapping[str, str] = MappingProxyType({})
) -> list[tuple[Waiting, str]]:
    """Return each of a task's waits with a sentence for the user. `unreachable` has errors by schedd."""
    found = []
    if (step := record.step) and record.note and step.wait_code != FOR_JOBS and (step.parked or step.due):
        if step.stalled:
            kind = Waiting.FAULT
        elif step.command is Command.KILL:
            kind = Waiting.KILL
        elif record.waiting_for:
            kind = Waiting.ROOM
        else:
            kind = Waiting.ACTION if step.parked else Waiting.RETRY
        found.append((kind, record.note))
    for round_ in record.live_rounds:
        if round_.paused:
            paused = f"Round {round_.number} is paused: its DAG is held at {round_.schedd} ({round_.paused})."
            found.append((Waiting.RELEASE, f"{paused} It goes on when an operator releases it."))
        if round_.cools_down_until:
            found.append((Waiting.COOL_DOWN, _cool_down(round_)))
        if error := unreachable.get(round_.schedd or ""):
            found.append((Waiting.SCHEDD, f"Nothing new is known of round {round_.number}: {error}"))
    return found + [(Waiting(kind), sentence) for kind, sentence in record.holdups.items()]


def _cool_down(round_: Round) -> str:
    until = time.strftime("%H:%M:%S UTC", time.gmtime(round_.cools_down_until))
    return (
        f"Round {round_.number} stands still until {until}: {round_.schedd} keeps its DAG in cool-down, "
        "because DAGMan exited or could not be started. Running jobs run on."
    )


def with_wait_reason(record: Record, kind: Waiting, sentence: str) -> Record:
    """Store why a task waits outside its step. An empty sentence removes the reason."""
    if record.holdups.get(kind, "") == sentence:
        return record
    others = {other: text for other, text in record.holdups.items() if other != kind}
    return replace(record, holdups={**others, kind.value: sentence[:1000]} if sentence else others)
