"""PollCrabserver: claims rows from an unmodified crabserver, and refuses those that it cannot parse."""

import ast
import json
import time
from typing import Any

from plugins.crabserver.clients import Outage, Rejected, Rest, Row, UnclearServerError, clients_of
from plugins.crabserver.intake import Claimed, take
from plugins.crabserver.report import reporter_for
from plugins.crabserver.routing import hand_over, room_for_new_tasks, taken_by_others
from plugins.crabserver.settings import CrabserverSettings
from plugins.crabserver.store import Store
from worker.api import RecurringAction, Refuse, Retry, Services, Settings, TaskWorkerError, clock, get_logger

_RUN_S = 20
"""After this long a run claims no further batch."""
_RECOVERY_LIMIT = 1000
_HALF_DONE = ("QUEUED", "UPLOADED", "TAPERECALL")

_LIST_COLUMNS = (
    *("tm_site_whitelist", "tm_site_blacklist", "tm_outfiles", "tm_tfile_outfiles", "tm_edm_outfiles"),
    *("tm_user_infiles", "tm_scriptargs", "tm_user_files"),
)
_HEADING_COLUMNS = ("tm_taskname", "tm_task_command", "tm_username", "tm_schedd", "tm_collector")


class PollCrabserver(RecurringAction):
    def period(self, settings: Settings) -> float | None:
        return (
            settings.of(CrabserverSettings).poll_interval_s if settings.of(CrabserverSettings).url else None
        )

    def run(self, services: Services, subject: str) -> None:
        store = Store(services)
        store.note_poll()
        try:
            claim_work(services)
            if not store.recovered.is_set():
                _recover(services)
                store.recovered.set()
                if problem := taken_by_others(services):
                    get_logger().error("Another TaskWorker claims rows too", problem=problem)
        except (Retry, Rejected) as error:
            get_logger().warning("crabserver cannot be polled", error=str(error))


def claim_work(services: Services) -> dict[str, str]:
    """Claim every waiting row, and say what was done for each task.

    No user's rows are held back here, because the engine shares the schedds' DAG slots among users.
    """
    settings, rest = services.settings.of(CrabserverSettings), clients_of(services).rest
    deadline = time.monotonic() + _RUN_S
    # A KILLRECALL row still has our name, so it need not be claimed.
    done = _take_rows(services, "KILLRECALL", settings.batch)
    while True:
        if settings.claim:
            # Both moves are atomic, so neither can undo a kill that the server has just carried out.
            if room := room_for_new_tasks(services):
                rest.claim("WAITING", "NEW", room)
            # Claim twice as many as have just become NEW, so that a flood of new tasks delays no kill.
            rest.claim("NEW", "HOLDING", 2 * settings.batch)
        taken = _take_rows(services, "HOLDING", 4 * settings.batch)
        done |= taken
        if len(taken) < settings.batch or time.monotonic() > deadline:
            return done


def _recover(services: Services) -> None:
    """Take the rows that a TaskWorker with our name left unanswered, or whose tasks Redis has lost."""
    settings, rest = services.settings.of(CrabserverSettings), clients_of(services).rest
    if settings.old_worker_stopped:
        for status in ("HOLDING", "KILLRECALL", *_HALF_DONE):
            try:
                for row in rest.records(status, _RECOVERY_LIMIT, settings.old_worker):
                    rest.assign(row["tm_taskname"], services.settings.name)
            except UnclearServerError as error:  # one broken row fails its list, and must not stop the others
                get_logger().error("The old worker's rows cannot be taken", status=status, error=str(error))
    for status in _HALF_DONE:
        _take_rows(services, status, _RECOVERY_LIMIT)


def _take_rows(services: Services, status: str, limit: int) -> dict[str, str]:
    rest = clients_of(services).rest
    ticket = Store(services).draw_ticket()
    try:
        rows = rest.records(status, limit)
    except UnclearServerError:
        # One row that crabserver cannot parse fails the whole list. Refuse that row, so that the next poll
        # gets the others.
        unreadable = unreadable_rows(rest, status, services.settings)
        if not unreadable:
            raise
        for heading, fault in unreadable:
            _take_row(services, heading, Claimed(status, ticket, fault))
        return {}
    # A dry run stays UPLOADED until its user runs `crab proceed`.
    rows = [row for row in rows if status != "UPLOADED" or row.get("tm_dry_run") == "F"]
    outcomes = ((row["tm_taskname"], _take_row(services, row, Claimed(status, ticket))) for row in rows)
    return {name: outcome for name, outcome in outcomes if outcome}


def _take_row(services: Services, row: dict[str, Any], source: Claimed) -> str | None:
    """If this fails, the row stays as it is for the next poll, and the others go on."""
    log = get_logger().bind(task=row["tm_taskname"])
    try:
        return _take_and_hold(services, row, source)
    except Outage:
        raise
    except TaskWorkerError as error:
        log.warning("A row is left for later", error=str(error))
    except Exception:
        log.exception("A row is left for later")
    return None


def _take_and_hold(services: Services, row: dict[str, Any], source: Claimed) -> str | None:
    name, command = row["tm_taskname"], row.get("tm_task_command")
    old_worker = services.settings.of(CrabserverSettings).beside
    # A row that crabserver cannot parse would fail the old worker's whole list too.
    may_go = source.status == "HOLDING" and not source.fault
    if old_worker and may_go and (outcome := hand_over(services, name, old_worker)):
        get_logger().info("Passed a row on", row=name, command=command, outcome=outcome)
        return outcome
    try:
        outcome = take(services, row, source)
    except Refuse as refusal:
        with reporter_for(services, name) as reporter:
            if reporter:
                reporter.refuse_without_record(source.status, command, str(refusal))
        return f"refused: {refusal}"
    if outcome:
        get_logger().info("Took a row from crabserver", task=name, command=command, outcome=outcome)
        services.store.postpone(name, clock.now())  # Report now, even if a failed report was put off.
    with reporter_for(services, name) as reporter:
        if reporter:
            reporter.hold()
    return outcome


def unreadable_rows(rest: Rest, status: str, settings: Settings) -> list[tuple[dict[str, Any], str]]:
    """Find our rows that crabserver's `GET workflowdb` cannot parse, using calls that return plain text.

    Return the fields of `Heading` for each, with the reason to give its user.
    """
    minutes = settings.of(CrabserverSettings).months * 31 * 24 * 60
    counts = rest.get("task", subresource="counttasksbyuserandstatus", minutes=minutes)
    found = []
    for user in (user for user, state, _ in counts if state == status):
        for _, name in rest.get("task", subresource="taskbystatus", username=user, taskstatus=status):
            row = rest.row(name)
            column = _broken_column(row)
            if column and (row.status, row.columns.get("tw_name")) == (status, settings.name):
                reason = f"crabserver cannot read the column {column} of this task. Submit a new task."
                found.append(({key: row.columns.get(key) for key in _HEADING_COLUMNS}, reason))
    return found


def _broken_column(row: Row) -> str | None:
    for column in (*_LIST_COLUMNS, "tm_arguments", "tm_split_args", "tm_user_config"):
        text = row.columns.get(column)
        try:
            if column == "tm_user_config":
                sound = isinstance(json.loads(text or "{}"), dict)
            elif column in _LIST_COLUMNS:
                sound = isinstance(ast.literal_eval(text or ""), list)
            else:
                table = ast.literal_eval(text or "")
                needed = ("runs", "lumis") if column == "tm_split_args" else ()
                sound = isinstance(table, dict) and all(isinstance(table.get(key), list) for key in needed)
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            sound = False
        if not sound:
            return column
    return None
