"""What crabserver's row should say about a task, worked out from the record alone."""

from collections.abc import Iterator
from typing import NamedTuple

from plugins.crabserver.cache import CacheOutage
from plugins.crabserver.cursor import Cursor
from plugins.crabserver.rest import MAX_WARNINGS, Row, fit
from plugins.crabserver.settings import CrabserverSettings
from plugins.crabserver.status_cache import dag_status
from plugins.crabserver.web_folder import folder_url
from worker.api import Command, Frozen, Record, Round, RoundState, Status
from worker.model.failures import failed_through_its_jobs

MORE_WARNINGS = "There are more warnings than crabserver can keep. The task's log has them all."
_NOTHING_RUNS = (Status.KILLED, Status.COMPLETED, Status.SUBMITREFUSED, Status.SUBMITFAILED)


class Call(NamedTuple):
    subresource: str
    parameters: dict[str, str | int]


class Facts(Frozen, frozen=True, kw_only=True):
    """All but the status. They can be written at any time, since no command of a user's touches them."""

    schedd: str | None
    webdir: str | None
    columns: dict[str, str]
    warnings: list[str]
    reason: str | None
    """The warning that must get through."""


def facts_of(record: Record, cursor: Cursor, settings: CrabserverSettings) -> Facts:
    # Nothing is ever published, and `crab status` would otherwise wait for it.
    columns = {"tm_publication": "F"} if record.rounds else {}
    if cursor.uploaded:
        columns["tm_uploaded"] = "T"
    if record.rounds:
        # A later round of the same plan only repeats jobs.
        sizes = {round_.plan: round_.size for round_ in reversed(record.rounds)}
        columns["tm_num_jobs"] = str(sum(sizes.values()))
    sent = _last_sent(record)
    if sent:
        columns["clusterid"] = str(sent.cluster)
    if sent or record.status == Status.FAILED:
        columns["tm_dagman_status"] = dag_status(record)
    # A DAG that we adopted from another TaskWorker keeps a web folder of its own.
    ours = sent is not None and sent.token is not None
    reason = _reason(record, cursor)
    return Facts(
        schedd=settings.schedd_names.get(sent.schedd, sent.schedd) if sent and sent.schedd else None,
        webdir=folder_url(settings.web_url, record) if ours and settings.web_url else None,
        columns=columns,
        warnings=[fit(warning) for warning in (*record.warnings, *_held_up(record)) if warning],
        reason=fit(reason) if reason else None,
    )


def calls_for(facts: Facts, row: Row) -> Iterator[Call]:
    """The calls of the `task` API that bring a row up to date."""
    if facts.schedd and facts.schedd != row.columns.get("tm_schedd"):
        yield Call("updateschedd", {"scheddname": facts.schedd})
    if facts.webdir and facts.webdir != row.columns.get("tm_user_webdir"):
        yield Call("addwebdir", {"webdirurl": facts.webdir})
    for column, value in facts.columns.items():
        if value != row.columns.get(column):
            yield Call("edit", {"column": column, "value": value})
    yield from _warning_calls(facts, row.warnings)


def answer_to(record: Record, cursor: Cursor) -> Call | None:
    """The call of `workflowdb` that hands the row back to the user, once the command has an outcome."""
    if cursor.command is Command.KILL:
        if record.status in _NOTHING_RUNS:
            return Call("state", {"status": "KILLED"})
        if cursor.refusal or record.ended:
            return failure("KILLFAILED", cursor.refusal or record.failure)
        return None
    if cursor.command is Command.RESUBMIT:
        # At once, since a user cannot kill a task whose row we hold.
        return (
            failure("RESUBMITFAILED", cursor.refusal)
            if cursor.refusal
            else Call("state", {"status": "SUBMITTED"})
        )
    sent = _last_sent(record)
    if sent and sent.cluster is not None:
        return Call("success", {"status": "SUBMITTED", "clusterid": sent.cluster})
    if cursor.refusal:
        return failure("SUBMITFAILED", cursor.refusal)
    if record.status == Status.UPLOADED:
        return Call("state", {"status": "UPLOADED", "command": "SUBMIT"})
    if record.status == Status.KILLED:
        return Call("state", {"status": "KILLED"})
    if record.ended:
        return failure(
            "SUBMITREFUSED" if record.status == Status.SUBMITREFUSED else "SUBMITFAILED", record.failure
        )
    return None


def _last_sent(record: Record) -> Round | None:
    """A round that is merely committed may still move to another schedd."""
    sent = (RoundState.SPOOLED, RoundState.STARTED, RoundState.ENDED)
    return next((r for r in reversed(record.rounds) if r.state in sent and r.cluster is not None), None)


def failure(status: str, text: str | None) -> Call:
    return Call("failure", {"status": status, "failure": fit(text or "The reason is in the task's log.")})


def _held_up(record: Record) -> list[str]:
    """Return a warning if the task waits for the cache. `crab status` would show only QUEUED."""
    if not CacheOutage.holds_up(record):
        return []
    return [f"The task was held up, and goes on by itself once this is mended: {record.note}"]


def _reason(record: Record, cursor: Cursor) -> str | None:
    """The client shows the failure column only under a status that has FAILED in it."""
    if record.status == Status.SUBMITREFUSED:
        return record.failure if cursor.command is Command.SUBMIT else None
    if record.status in (Status.FAILED, Status.KILLED):
        # The client lists failed jobs itself, and a warning would outlive their resubmission.
        return None if failed_through_its_jobs(record) else record.failure
    return None


def _warning_calls(facts: Facts, shown: list[str]) -> Iterator[Call]:
    """Ordinary warnings leave room for a last word."""
    room = max(MAX_WARNINGS - 2 - len(shown), 0)
    new = [warning for warning in dict.fromkeys(facts.warnings) if warning not in (*shown, facts.reason)]
    if len(new) > room:
        has_place = len(shown) < MAX_WARNINGS - 1 and MORE_WARNINGS not in shown
        new = new[:room] + [MORE_WARNINGS] * has_place
    if facts.reason and facts.reason not in shown:
        if len(shown) >= MAX_WARNINGS:
            yield Call("deletewarnings", {})
            new = shown[: MAX_WARNINGS - 1]
        new.append(facts.reason)
    for warning in new:
        yield Call("addwarning", {"warning": warning})
