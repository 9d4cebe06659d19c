"""What crabserver's row should say about a task, worked out from the record alone."""

from collections.abc import Iterator
from typing import NamedTuple

from plugins.crabserver.clients import MAX_WARNINGS, CacheOutage, Row, fit
from plugins.crabserver.settings import CrabserverSettings
from plugins.crabserver.status_cache import dag_status
from plugins.crabserver.store import Cursor
from plugins.crabserver.web_folder import folder_url, missing_input_warning
from worker.api import NOTHING_RUNS, Command, Frozen, Record, Round, RoundState, Status

MORE_WARNINGS = "There are more warnings than crabserver can keep. The task's log has them all."
WAITING = "The task is waiting. "
"""Marks the warning that is deleted when the wait ends. crabserver stores only text, so it cannot change."""
_PASSING = (WAITING, "Data recall from tape in progress")
"""CRAB's own TaskWorker adds the second to any row that names a recall rule."""


class Call(NamedTuple):
    subresource: str
    parameters: dict[str, str | int]


class RowContent(Frozen, frozen=True, kw_only=True):
    """What the row should hold, apart from its status. No user's command changes these columns, so they can
    be written at any time."""

    schedd: str | None
    webdir: str | None
    columns: dict[str, str]
    warnings: list[str]
    outdated: list[str]
    """The warnings that a resubmit has removed."""
    reason: str | None
    """Why the task was refused or has failed. This warning is sent even if the row has no room for others."""
    waiting: str | None = None
    on_tape: bool = False
    """Whether the row's status should be TAPERECALL."""


def facts_of(record: Record, cursor: Cursor, settings: CrabserverSettings) -> RowContent:
    # `crab status` would wait for a publication that never comes.
    columns = {"tm_publication": "F"} if record.rounds and not cursor.lists_files else {}
    if cursor.uploaded:
        columns["tm_uploaded"] = "T"
    if record.recall_rules:
        # CRAB's own TaskWorker deletes no rule that another row names. The column cannot be emptied.
        gave_up = record.ended and not record.rounds
        columns["tm_ddm_reqid"] = "0" * 32 if gave_up else record.recall_rules[-1]
    if record.rounds:
        # A later round of the same plan only runs jobs again, so each plan counts once.
        sizes = {round_.plan: round_.size for round_ in reversed(record.rounds)}
        columns["tm_num_jobs"] = str(sum(sizes.values()))
    sent = _last_sent(record)
    if sent:
        columns["clusterid"] = str(sent.cluster)
    if sent or record.status == Status.FAILED:
        columns["tm_dagman_status"] = dag_status(record)
    # A DAG that we adopted from another TaskWorker keeps a web folder of its own.
    ours = sent is not None and sent.token is not None
    webdir = folder_url(settings.web_url, record) if ours and settings.web_url else None
    reason = _reason(record, cursor)
    if record.ended and record.incomplete_jobs:
        reason = " ".join(filter(None, (missing_input_warning(record, webdir), reason)))
    return RowContent(
        schedd=settings.schedd_names.get(sent.schedd, sent.schedd) if sent and sent.schedd else None,
        webdir=webdir,
        columns=columns,
        warnings=[
            fit(warning)
            for warning in (record.rule_notice, *record.warnings, *_cache_outage_warning(record))
            if warning
        ],
        outdated=[fit(warning) for warning in record.until_resubmit if warning not in record.warnings],
        reason=fit(reason) if reason else None,
        waiting=_waiting(record, cursor),
        on_tape=waits_for_tape(record, cursor),
    )


def waits_for_tape(record: Record, cursor: Cursor) -> bool:
    return record.status == Status.TAPERECALL and cursor.command is Command.SUBMIT and not record.kill


def calls_for(facts: RowContent, row: Row) -> Iterator[Call]:
    """Yield the calls of the `task` API that bring a row up to date."""
    if facts.schedd and facts.schedd != row.columns.get("tm_schedd"):
        yield Call("updateschedd", {"scheddname": facts.schedd})
    if facts.webdir and facts.webdir != row.columns.get("tm_user_webdir"):
        yield Call("addwebdir", {"webdirurl": facts.webdir})
    for column, value in facts.columns.items():
        if value != row.columns.get(column):
            yield Call("edit", {"column": column, "value": value})
    yield from _warning_calls(facts, row.warnings)


def answer_to(record: Record, cursor: Cursor) -> Call | None:
    """Return the call of `workflowdb` that sets the command's outcome as the row's status, if it has one yet.

    After that call, the user can send the next command.
    """
    if cursor.command is Command.KILL:
        if record.ended and record.status in NOTHING_RUNS and not cursor.refusal:
            return Call("state", {"status": "KILLED"})
        if cursor.refusal or record.ended:
            return failure("KILLFAILED", cursor.refusal or record.failure)
        return None
    if cursor.command is Command.RESUBMIT:
        # A resubmission is answered at once, because a user cannot kill a task while its row is QUEUED.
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
    """Return the newest round that has been spooled. One that is only committed may still change schedd."""
    sent = (RoundState.SPOOLED, RoundState.STARTED, RoundState.ENDED)
    return next((r for r in reversed(record.rounds) if r.state in sent and r.cluster is not None), None)


def failure(status: str, text: str | None) -> Call:
    return Call("failure", {"status": status, "failure": fit(text or "The reason is in the task's log.")})


def _cache_outage_warning(record: Record) -> list[str]:
    """Return a warning if the task waits for the cache. `crab status` would show only QUEUED."""
    if not record.step or record.step.wait_code != CacheOutage.WAIT_CODE:
        return []
    return [f"The task was held up, and goes on by itself once this is mended: {record.note}"]


def _waiting(record: Record, cursor: Cursor) -> str | None:
    if waits_for_tape(record, cursor):
        return fit(WAITING + (record.note or "Its input is being recalled from tape."))
    if record.waiting_for and cursor.command is Command.SUBMIT and not (record.ended or _last_sent(record)):
        return (
            f"{WAITING}It starts when a schedd has room. Until then crabserver refuses `crab kill`, "
            "but an operator can stop it with `taskworker kill`."
        )
    return None


def _reason(record: Record, cursor: Cursor) -> str | None:
    """Return the failure, as a warning. `crab status` shows the failure column only if the status has FAILED
    in its name."""
    if record.status == Status.SUBMITREFUSED:
        return record.failure if cursor.command is Command.SUBMIT else None
    if record.status in (Status.FAILED, Status.KILLED):
        if not record.jobs_failed:
            return record.failure
        # The client lists the failed jobs itself, and a warning about them would remain after they are
        # resubmitted. It does not list probe jobs, so those get a warning.
        if record.rounds and record.rounds[-1].stage == "probe":
            return f"No probe job has finished; the probe stage's log has their errors. {record.failure}"
    return None


def _warning_calls(facts: RowContent, shown: list[str]) -> Iterator[Call]:
    """Yield the calls that update the row's warnings, keeping room for the reason of a failure or a wait.

    crabserver can only append a warning or delete them all. To remove one, we delete all and send the others
    again.
    """
    reason = facts.reason or facts.waiting
    kept = [warning for warning in shown if warning == reason or not warning.startswith(_PASSING)]
    kept = [warning for warning in kept if warning not in facts.outdated]
    others = [warning for warning in kept if warning != facts.waiting]
    room = max(MAX_WARNINGS - 2 - len(others), 0)
    new = [warning for warning in dict.fromkeys(facts.warnings) if warning not in (*kept, reason)]
    if len(new) > room:
        has_place = len(others) < MAX_WARNINGS - 1 and MORE_WARNINGS not in kept
        new = new[:room] + [MORE_WARNINGS] * has_place
    if reason and reason not in kept:
        kept = kept[: MAX_WARNINGS - 1]
        new.append(reason)
    if kept != shown:
        yield Call("deletewarnings", {})
        new = kept + new
    for warning in new:
        yield Call("addwarning", {"warning": warning})
