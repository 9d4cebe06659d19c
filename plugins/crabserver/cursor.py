"""Which of crabserver's commands a task is answering, kept in `record.frontend`."""

import json
from typing import Any

from worker.api import Command, Frozen, Record, dump, load, replace

CRABSERVER = "crabserver"
"""The `origin` of crabserver's tasks."""


class Cursor(Frozen, frozen=True, kw_only=True):
    """Which of crabserver's commands a task is answering. It is kept in `record.frontend`.

    A row has no command id, and crabserver has no compare-and-set. But a user cannot change a row that is
    HOLDING or QUEUED, and we write a status only to such a row. So each command goes through three states:

        taken     the row is HOLDING, and the command is in our record
        held      we have seen the row QUEUED
        answered  the row's status is the outcome, and the user can send the next command

    If a row is HOLDING again after "held", it must carry a newer command.

    The exception is a row in TAPERECALL, which its user may kill. We change that status with a call that
    keeps the row's command, and then read the row again, so that we see a kill that came in between.
    """

    command: Command | None = None
    """The command that has been taken and not yet answered."""
    found: str = "HOLDING"
    """The row's status when the command was taken."""
    held: bool = False
    refusal: str | None = None
    """Why the command was refused, if the refusal left the task unchanged."""
    serial: int = 0
    """Counts the commands."""
    ticket: int = 0
    """From `Store.draw_ticket`, when we last changed the row's status. A list of rows that was requested with
    a lower number is out of date."""
    request_ids: tuple[str, ...] = ()
    uploaded: bool = False
    """Whether the runtime files are in crabserver's cache."""
    lists_files: bool = False
    """Whether its jobs' files are reported and published. False if a release without file records took the
    task: its first jobs have no rows, and `crab report` breaks if only some finished jobs have rows."""


def cursor_of(record: Record) -> Cursor:
    return load(json.dumps(record.frontend).encode(), Cursor) if record.frontend else Cursor()


def with_cursor(record: Record, **changes: Any) -> Record:
    return replace(record, frontend=json.loads(dump(replace(cursor_of(record), **changes))))
