"""Which of crabserver's commands a task is answering, kept in `record.frontend`.

A row has no command id, and the server has no compare-and-set. What it does have is ownership: a user
cannot touch a row in HOLDING or QUEUED, and we write a status only to such a row. So a command goes through

    taken     the row is HOLDING, and the command is in our record
    held      we have seen the row QUEUED
    answered  the row has its outcome, and is the user's again

and a row that is HOLDING once more after "held" can only carry a newer command.

The exception is a row in TAPERECALL, which its user may kill. It is left by a call that keeps the row's
command, and read again, so a kill that came in between shows.
"""

import json
from typing import Any

from worker.api import Command, Frozen, Record, dump, load, replace


class Cursor(Frozen, frozen=True, kw_only=True):
    command: Command | None = None
    """Taken, and not yet answered."""
    found: str = "HOLDING"
    """The row's status when the command was taken."""
    held: bool = False
    refusal: str | None = None
    """Why the command was turned down without changing the task."""
    serial: int = 0
    """Counts the commands."""
    ticket: int = 0
    """Drawn when the row last moved on. A list of rows that was asked for before that is out of date."""
    request_ids: tuple[str, ...] = ()
    uploaded: bool = False
    """The runtime files are in the cache."""
    lists_files: bool = False
    """Its jobs' files are reported and published. Not so for a task that an earlier release took: the jobs
    of its first round leave no rows, and `crab report` breaks if only some finished jobs have any."""


def cursor_of(record: Record) -> Cursor:
    return load(json.dumps(record.frontend).encode(), Cursor) if record.frontend else Cursor()


def with_cursor(record: Record, **changes: Any) -> Record:
    return replace(record, frontend=json.loads(dump(replace(cursor_of(record), **changes))))
