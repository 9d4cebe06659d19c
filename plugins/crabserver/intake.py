"""Carries out the command in a task record. The same write to Redis notes that the command was taken."""

from dataclasses import dataclass
from typing import Any

from plugins.crabserver.fields import Heading, Submission, read_heading, read_part
from plugins.crabserver.settings import CrabserverSettings
from plugins.crabserver.store import CRABSERVER, Cursor, cursor_of, with_cursor
from plugins.crabserver.translate import resubmit_request, task_request
from worker.api import (
    Change,
    Command,
    NameTaken,
    Record,
    Refuse,
    Services,
    Status,
    Submitter,
    TaskRequest,
    replace,
)

_REMEMBERED_REQUESTS = 100


class _Repeat(Exception):
    """The record has this command already."""


@dataclass(frozen=True)
class Claimed:
    """A row that has our name in tw_name, and whose command we must answer."""

    status: str
    ticket: int
    """From `Store.draw_ticket`, just before the row was read."""
    fault: str | None = None
    """Why crabserver cannot give us the whole row, if we have only the fields of `Heading`."""

    def is_repeat(self, cursor: Cursor) -> bool:
        if self.ticket < cursor.ticket:
            return True
        if self.status == "KILLRECALL":
            return cursor.command is Command.KILL
        return cursor.command is not None and not (cursor.held and self.status == "HOLDING")

    def noted(self, record: Record, command: Command, refusal: str | None) -> Record:
        serial = cursor_of(record).serial + 1
        return with_cursor(
            record, command=command, found=self.status, held=False, refusal=refusal, serial=serial
        )


@dataclass(frozen=True)
class Pushed:
    """A task record that came through Celery. There is no crabserver.url, so nobody is answered."""

    request_id: str | None
    fault = None

    def is_repeat(self, cursor: Cursor) -> bool:
        return self.request_id in cursor.request_ids

    def noted(self, record: Record, command: Command, refusal: str | None) -> Record:
        if refusal:
            record = record.with_warnings([f"{command} was refused: {refusal}"], until_resubmit=True)
        if self.request_id is None:
            return record
        seen = (*cursor_of(record).request_ids, self.request_id)
        return with_cursor(record, request_ids=seen[-_REMEMBERED_REQUESTS:])


def take(services: Services, row: dict[str, Any], source: Claimed | Pushed) -> str | None:
    """Carry out a row's command and say what was done. Return None if it had been carried out before.

    A refusal is stored in the task's record. Refuse is raised only if there is no record to store it in.
    """
    heading = read_heading(row)
    try:
        return _Intake(services, row, heading, source).take()
    except _Repeat:
        return None


@dataclass(frozen=True)
class _Intake:
    services: Services
    row: dict[str, Any]
    heading: Heading
    source: Claimed | Pushed

    @property
    def name(self) -> str:
        return self.heading.tm_taskname

    def take(self) -> str:
        record = self.services.store.get(self.name)
        if record is not None and self.source.is_repeat(cursor_of(record)):
            raise _Repeat
        try:
            return self._carry_out(record)
        except NameTaken:
            return self.take()  # Another worker was quicker.

    def _carry_out(self, record: Record | None) -> str:
        # An unknown command is answered with RESUBMITFAILED, in which the user can still kill the task.
        command = Command.RESUBMIT
        try:
            command = self.heading.command()
            if self.source.fault and command is not Command.KILL:
                raise Refuse(self.source.fault)
            return self._start(command) if record is None else self._continue(record, command)
        except NameTaken:
            raise
        except Refuse as refusal:
            self._keep_refusal(record, command, refusal)
            return f"refused: {refusal}"

    def _keep_refusal(self, record: Record | None, command: Command, refusal: Refuse) -> None:
        reason = str(refusal)
        if record is not None:
            self.services.store.update(self.name, self._note(command, reason))
        elif command is Command.SUBMIT:
            self.services.commands.refuse(
                self.name, self.heading.user, CRABSERVER, reason, self._note(command)
            )
        else:
            # Create no record: it would block a later kill, or a SUBMIT that arrives after this command.
            raise refusal

    def _start(self, command: Command) -> str:
        also = self._note(command)
        if command is Command.SUBMIT:
            has_row = isinstance(self.source, Claimed)
            self.services.commands.submit(
                replace(task_request(self.row, can_publish=has_row), schedd=self._schedd()),
                also=lambda record: with_cursor(also(record), lists_files=has_row),
            )
            return "submitted"
        if command is Command.RESUBMIT:
            raise Refuse(
                "This TaskWorker has no task of this name: another TaskWorker submitted it, or its record is "
                "gone. `crab kill` still works. Submit a new task for the work that failed."
            )
        request = TaskRequest(
            name=self.name,
            user=Submitter(name=self.heading.user),
            schedd=self._schedd(),
            collector=self.heading.tm_collector and str(self.heading.tm_collector),
            origin=CRABSERVER,
        )
        self.services.commands.kill_unknown(request, also=also)
        return "killed"

    def _continue(self, record: Record, command: Command) -> str:
        commands, also = self.services.commands, self._note(command)
        if command is Command.KILL:
            commands.kill(self.name, also=also, schedd=self._schedd())
            return "killed"
        if command is Command.RESUBMIT:
            commands.resubmit(self.name, resubmit_request(self.row), also=also)
            return "resubmitted"
        # Keep the stored request. The row's tm_schedd may by now be the one that we reported, and no other
        # field can have changed.
        if record.status == Status.SUBMITFAILED:
            commands.restart(self.name, also=also)
            return "restarted"
        if record.status == Status.UPLOADED and not read_part(self.row, Submission).flag("tm_dry_run"):
            commands.proceed(self.name, also=also)
            return "proceeding"
        self.services.store.update(self.name, also)
        return "known already"

    def _schedd(self) -> str | None:
        """Return the row's schedd under its own name, which crabserver.schedd_names may have replaced."""
        if not self.heading.tm_schedd:
            return None
        named = str(self.heading.tm_schedd)
        reported = self.services.settings.of(CrabserverSettings).schedd_names
        return next((own for own, shown in reported.items() if shown == named), named)

    def _note(self, command: Command, refusal: str | None = None) -> Change:
        def change(record: Record) -> Record:
            if self.source.is_repeat(cursor_of(record)):
                raise _Repeat
            return self.source.noted(replace(record, origin=CRABSERVER), command, refusal)

        return change
