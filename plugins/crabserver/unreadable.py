"""Finds the rows that make crabserver's list of tasks fail."""

import ast
import json
from typing import Any

from plugins.crabserver.rest import Rest, Row
from plugins.crabserver.settings import CrabserverSettings
from worker.api import Settings

_LISTS = (
    *("tm_site_whitelist", "tm_site_blacklist", "tm_outfiles", "tm_tfile_outfiles", "tm_edm_outfiles"),
    *("tm_user_infiles", "tm_scriptargs", "tm_user_files"),
)
_HEADING = ("tm_taskname", "tm_task_command", "tm_username", "tm_schedd", "tm_collector")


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
                found.append(({key: row.columns.get(key) for key in _HEADING}, reason))
    return found


def _broken_column(row: Row) -> str | None:
    for column in (*_LISTS, "tm_arguments", "tm_split_args", "tm_user_config"):
        text = row.columns.get(column)
        try:
            if column == "tm_user_config":
                sound = isinstance(json.loads(text or "{}"), dict)
            elif column in _LISTS:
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
