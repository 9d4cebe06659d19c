"""Updates crabserver's row of each task that has changed, and uploads the task's log.

The outbox holds only the tasks' names. Each report is worked out from the record and the row when it is sent,
so a late or repeated report never holds old values. Logs have a queue of their own, so that an outage of the
cache delays no status.
"""

import hashlib
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import Any

from plugins.crabserver.answers import Call, answer_to, calls_for, facts_of, failure, waits_for_tape
from plugins.crabserver.clients import Outage, Rejected, Row, UnclearServerError, UnknownTask, clients_of
from plugins.crabserver.settings import CrabserverSettings
from plugins.crabserver.store import CRABSERVER, LOGS, Store, cursor_of, with_cursor
from plugins.crabserver.web_folder import full_log
from worker.api import (
    Command,
    Record,
    RecurringAction,
    Services,
    Settings,
    clock,
    dump,
    get_logger,
    only_this_task,
    replace,
)

_RUN_S = 10
"""A run stops after this long, and the next run continues."""
_MAX_COLUMN_FAILURES = 3
"""After this many failed reports, the status is sent even though some column cannot be written."""
_LONGEST_PAUSE_S = 3600
_AFTER_A_FAULT_S = 60
_RECALL_STATUSES = ("TAPERECALL", "KILLRECALL")
_ROW_IS_KILLED = "The task was stopped, because crabserver shows it as KILLED."

_AFTER_AN_UNCLEAR_ERROR_S = 600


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
    """Lock a task's row, and yield its Reporter. Yield None if another worker has the lock."""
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

    def refuse_without_record(self, status: str, command: str | None, reason: str) -> None:
        """Refuse a command for a task that has no record. If this fails, the next poll finds the row
        again."""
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
        except (UnclearServerError, Rejected) as error:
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
        digest = hashlib.sha256(dump((facts, cursor.serial))).hexdigest()
        answer = answer_to(record, cursor) if cursor.command else None
        queue_log(self._services, self._name, urgent=record.ended or answer is not None)
        if not (answer or digest != self._sent.facts or (cursor.command and not cursor.held)):
            return record
        row = self._row_after_recall(record)
        if row.status == "KILLED" and not (record.ended or record.kill):
            # CRAB's own TaskWorker has answered the kill, or an operator has resubmitted the task here.
            self._services.commands.kill(
                self._name, lambda record: record.with_warnings([_ROW_IS_KILLED], until_resubmit=True)
            )
        record, ours = self._hold_row(record, row)
        unclear_error = self._send_columns(calls_for(facts, row))
        if unclear_error and self._sent.failures < _MAX_COLUMN_FAILURES:
            raise unclear_error
        if answer and ours:
            self._post("workflowdb", answer)
            self._log.info("Answered crabserver", command=cursor.command, status=answer.parameters["status"])
            record = self._update_cursor(record, command=None)
        elif facts.on_tape and ours and row.status != "TAPERECALL":
            self._post("workflowdb", Call("start", {"status": "TAPERECALL"}))
        if unclear_error:
            raise unclear_error
        self._remember(facts=digest, failures=0)
        return record

    def _row_after_recall(self, record: Record) -> Row:
        """Read the row. If its tape recall is over, first move it from TAPERECALL to QUEUED.

        The call `start` keeps the row's command, so a kill that has just arrived is not overwritten.
        """
        row, cursor = self._rest.row(self._name), cursor_of(record)
        if cursor.command is not Command.SUBMIT or not self._has_our_name(row):
            return row
        if row.status == "TAPERECALL" and not waits_for_tape(record, cursor):
            self._post("workflowdb", Call("start", {"status": "QUEUED"}))
            row = self._rest.row(self._name)
        if (row.status, row.command) == ("QUEUED", "KILL"):
            self._post("workflowdb", Call("start", {"status": "KILLRECALL"}))
            row = self._rest.row(self._name)
        return row

    def _has_our_name(self, row: Row) -> bool:
        return row.columns.get("tw_name") == self._services.settings.name

    def _hold_row(self, record: Record, row: Row) -> tuple[Record, bool]:
        """Move the row to QUEUED. Return the record, and whether the row still waits for our answer."""
        cursor = cursor_of(record)
        if cursor.command is None:
            return record, False
        named = self._has_our_name(row)
        if named and cursor.command is Command.SUBMIT and row.status in _RECALL_STATUSES:
            ours = row.status == "TAPERECALL"  # Otherwise a poll has yet to take the kill.
            return self._update_cursor(record, held=True) if ours and not cursor.held else record, ours
        waiting = row.status == "QUEUED" or (row.status == cursor.found and not cursor.held)
        if not waiting or not named:
            # crabserver applied our answer although we got no reply, or an operator has changed the row.
            return self._update_cursor(record, command=None), False
        if row.status != "QUEUED" and cursor.command is Command.SUBMIT:
            # `start` also sets tm_start_injection, which marks the task as ours even if its record is lost.
            self._post("workflowdb", Call("start", {"status": "QUEUED"}))
        elif row.status != "QUEUED":
            self._post("workflowdb", Call("state", {"status": "QUEUED", "command": cursor.command.value}))
        return record if cursor.held else self._update_cursor(record, held=True), True

    def _update_cursor(self, record: Record, **changes: Any) -> Record:
        """Store changes to the cursor, unless a newer command has arrived, and return `record` with them.

        If anybody else has written to the task meanwhile, the result keeps its old revision. The task then
        stays in the outbox, and their change is reported too.
        """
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

    def _send_columns(self, calls: Iterator[Call]) -> UnclearServerError | None:
        unclear_error = None
        for call in calls:
            try:
                self._post("task", call)
            except UnknownTask:
                raise
            except Rejected as error:
                self._log.error("crabserver will never take this", call=call.parameters, error=str(error))
            except UnclearServerError as error:
                unclear_error = error
        return unclear_error

    def _post(self, api: str, call: Call) -> None:
        self._renew_lock()  # Raises if we have been so slow that another worker may have taken over.
        self._rest.post(api, call.subresource, self._name, **call.parameters)

    def _remember(self, **changes: Any) -> None:
        self._sent = replace(self._sent, **changes)
        self._own_store.note_sent(self._name, self._sent)


def queue_log(services: Services, name: str, *, urgent: bool) -> None:
    wait = 0 if urgent else services.settings.of(CrabserverSettings).log_interval_s
    Store(services).queue_log(name, wait, unless_queued=not urgent)


def upload_next_log(services: Services) -> bool:
    """Upload one log that is due. Return false if none is due, or the cache is down."""
    own_store = Store(services)
    due = own_store.next_log()
    if not due or own_store.cache_is_down.is_set():
        return False
    name, since = due
    with only_this_task(services, name, "Its log was not uploaded", queue=LOGS):
        return _upload(services, name, since)
    return True


def _upload(services: Services, name: str, since: float) -> bool:
    own_store = Store(services)
    try:
        record = services.store.get(name)
        # If we have only killed the task, our few lines would replace the log of its submission.
        if record and (record.rounds or cursor_of(record).lists_files or not record.kill):
            clients_of(services).cache.upload(name, "twlog", BytesIO(full_log(services, record)))
    except Outage as error:
        get_logger().warning("Logs are delayed", error=str(error))
        own_store.cache_is_down.set()
        own_store.queue_log(name, 0)
        return False
    except UnclearServerError as error:
        get_logger().error("A log could not be uploaded", of=name, error=str(error))
        own_store.queue_log(name, _AFTER_AN_UNCLEAR_ERROR_S)
        return True
    except Rejected as error:
        get_logger().error("crabserver will never take a log", of=name, error=str(error))
    own_store.settle_log(name, since)
    return True
