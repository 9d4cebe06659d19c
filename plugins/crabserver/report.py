"""Empties the outbox: brings each changed task's row in line with its record.

Nothing is queued but the task's name. Each report is worked out afresh from the record and the row, so one
that is late or repeated says nothing stale.
"""

import hashlib
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from plugins.crabserver.answers import Call, answer_to, calls_for, facts_of, failure, waits_for_tape
from plugins.crabserver.cursor import cursor_of, with_cursor
from plugins.crabserver.link import clients_of
from plugins.crabserver.rest import Doubtful, Outage, Rejected, Row, UnknownTask
from plugins.crabserver.settings import CrabserverSettings
from plugins.crabserver.store import Store
from plugins.crabserver.task_logs import queue_log, upload_next_log
from worker import clock
from worker.api import (
    Command,
    Record,
    RecurringAction,
    Services,
    Settings,
    dump,
    get_logger,
    only_this_task,
    replace,
)
from worker.contracts.frontend import CRABSERVER

_RUN_S = 10
"""After this long a run gives its process back."""
_PATIENCE = 3
"""Reports with doubtful errors after which the status goes out without the facts that fail."""
_LONGEST_PAUSE_S = 3600
_AFTER_A_FAULT_S = 60
_OF_A_RECALL = ("TAPERECALL", "KILLRECALL")


class ReportToCrabserver(RecurringAction):
    def period(self, settings: Settings) -> float | None:
        return (
            settings.of(CrabserverSettings).report_interval_s if settings.of(CrabserverSettings).url else None
        )

    def run(self, services: Services, subject: str) -> None:
        deadline = time.monotonic() + _RUN_S
        for name in services.store.outbox(500):
            if time.monotonic() > deadline or Store(services).rest_is_down.is_set():
                return
            _report(services, name)
        while time.monotonic() < deadline and upload_next_log(services):
            if services.store.outbox(1):
                return


def _report(services: Services, name: str) -> None:
    def put_off(_: str) -> None:
        services.store.postpone(name, clock.now() + _AFTER_A_FAULT_S)

    with (
        only_this_task(services, name, "It was not reported to crabserver", note=put_off),
        reporter_for(services, name) as reporter,
    ):
        if reporter:
            reporter.report()


@contextmanager
def reporter_for(services: Services, name: str) -> Iterator["Reporter | None"]:
    """One worker at a time writes to a row; the others get None."""
    with Store(services).row_lock(name) as renew_lock:
        yield Reporter(services, name, renew_lock) if renew_lock else None


class Reporter:
    def __init__(self, services: Services, name: str, renew_lock: Callable[[], object]) -> None:
        self._services, self._name, self._renew_lock = services, name, renew_lock
        self._rest = clients_of(services).rest
        self._log = get_logger().bind(task=name)
        self._settings = services.settings.of(CrabserverSettings)
        self._own_store = Store(services)
        self._sent = self._own_store.sent(name)

    def hold(self) -> None:
        """Move the row of a command that has just been taken to QUEUED."""
        record = self._services.store.get(self._name)
        if record and cursor_of(record).command and not cursor_of(record).held:
            self._hold_row(record, self._row_after_recall(record))

    def turn_down(self, status: str, command: str | None, reason: str) -> None:
        """Answer a command for a task that has no record. If this fails, the next poll finds the row."""
        row = self._rest.row(self._name)
        if (row.status, row.command) == (status, command):
            self._post("workflowdb", failure("RESUBMITFAILED", reason))
            self._log.warning("Turned a command down", command=command, reason=reason)

    def report(self) -> None:
        store = self._services.store
        record = store.get(self._name)
        if record is None or record.origin != CRABSERVER:
            store.postpone(self._name, math.inf)  # another front end's
            return
        try:
            store.settle(self._name, self._update_row(record).revision)
        except UnknownTask as error:
            self._log.error("A report has nowhere to go", error=str(error))
            store.settle(self._name, record.revision)
        except Outage as error:
            self._log.warning("Reports are delayed", error=str(error))
            self._own_store.rest_is_down.set()
            store.postpone(self._name, clock.now())
        except (Doubtful, Rejected) as error:
            self._log.error("A report failed", error=str(error))
            # The pauses grow only while no user waits for an answer.
            doublings = 0 if cursor_of(record).command else min(self._sent.failures, 20)
            self._remember(failures=self._sent.failures + 1)
            pause = min(self._settings.report_retry_s * 2**doublings, _LONGEST_PAUSE_S)
            store.postpone(self._name, clock.now() + pause)

    def _update_row(self, record: Record) -> Record:
        """Return the record that the row now reflects."""
        cursor = cursor_of(record)
        facts = facts_of(record, cursor, self._settings)
        digest = hashlib.sha256(dump(facts)).hexdigest()
        answer = answer_to(record, cursor) if cursor.command else None
        queue_log(self._services, self._name, urgent=record.ended or answer is not None)
        if not (answer or digest != self._sent.facts or (cursor.command and not cursor.held)):
            return record
        row = self._row_after_recall(record)
        record, ours = self._hold_row(record, row)
        doubt = self._send_facts(calls_for(facts, row))
        if doubt and self._sent.failures < _PATIENCE:
            raise doubt
        if answer and ours:
            self._post("workflowdb", answer)
            self._log.info("Answered crabserver", command=cursor.command, status=answer.parameters["status"])
            record = self._move_on(record, command=None)
        elif facts.on_tape and ours and row.status != "TAPERECALL":
            self._post("workflowdb", Call("start", {"status": "TAPERECALL"}))
        if doubt:
            raise doubt
        self._remember(facts=digest, failures=0)
        return record

    def _row_after_recall(self, record: Record) -> Row:
        """Read the row, having taken it back from its user if the recall is over. `start` keeps a command."""
        row, cursor = self._rest.row(self._name), cursor_of(record)
        if cursor.command is not Command.SUBMIT or not self._bears_our_name(row):
            return row
        if row.status == "TAPERECALL" and not waits_for_tape(record, cursor):
            self._post("workflowdb", Call("start", {"status": "QUEUED"}))
            row = self._rest.row(self._name)
        if (row.status, row.command) == ("QUEUED", "KILL"):
            self._post("workflowdb", Call("start", {"status": "KILLRECALL"}))
            row = self._rest.row(self._name)
        return row

    def _bears_our_name(self, row: Row) -> bool:
        return row.columns.get("tw_name") == self._services.settings.name

    def _hold_row(self, record: Record, row: Row) -> tuple[Record, bool]:
        """Also say whether the row still waits for the answer to the record's command."""
        cursor = cursor_of(record)
        if cursor.command is None:
            return record, False
        named = self._bears_our_name(row)
        if named and cursor.command is Command.SUBMIT and row.status in _OF_A_RECALL:
            ours = row.status == "TAPERECALL"  # Otherwise a poll has yet to take the kill.
            return self._move_on(record, held=True) if ours and not cursor.held else record, ours
        waiting = row.status == "QUEUED" or (row.status == cursor.found and not cursor.held)
        if not waiting or not named:
            # Our answer got through though its reply did not, or an operator has stepped in.
            return self._move_on(record, command=None), False
        if row.status != "QUEUED":
            self._post("workflowdb", Call("state", {"status": "QUEUED", "command": cursor.command.value}))
        return record if cursor.held else self._move_on(record, held=True), True

    def _move_on(self, record: Record, **changes: Any) -> Record:
        """Return `record` as changed, under its old revision if anybody else has written since."""
        serial, ticket = cursor_of(record).serial, self._own_store.draw_ticket()

        def change(newest: Record) -> Record:
            return (
                with_cursor(newest, ticket=ticket, **changes)
                if cursor_of(newest).serial == serial
                else newest
            )

        written = self._services.store.update(self._name, change)
        only_we_wrote = written.revision == record.revision + 1 and cursor_of(written).serial == serial
        return written if only_we_wrote else change(record)

    def _send_facts(self, calls: Iterator[Call]) -> Doubtful | None:
        doubt = None
        for call in calls:
            try:
                self._post("task", call)
            except UnknownTask:
                raise
            except Rejected as error:
                self._log.error("crabserver will never take this", call=call.parameters, error=str(error))
            except Doubtful as error:
                doubt = error
        return doubt

    def _post(self, api: str, call: Call) -> None:
        self._renew_lock()  # Raises if we have been so slow that another worker may have taken over.
        self._rest.post(api, call.subresource, self._name, **call.parameters)

    def _remember(self, **changes: Any) -> None:
        self._sent = replace(self._sent, **changes)
        self._own_store.note_sent(self._name, self._sent)
