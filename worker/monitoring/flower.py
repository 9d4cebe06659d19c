"""Makes Flower's rows read as the steps of CRAB tasks."""

import ast
import re
import sys
from typing import Any

from kombu.utils.url import parse_url

from worker.settings import Settings

COLUMNS = "name,args,state,retries,received,result,runtime,worker,uuid"

# Events carry reprs, which Celery cuts short if they are long.
_FIRST_TEXT = re.compile(r"""\w*[(\[]?('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(?:, ?\d*)?[)\]]?""")


def set_defaults(app: Any, settings: Settings) -> None:
    """Under `celery flower`, change its defaults. Its flags, variables and file still override them."""
    if "flower.options" not in sys.modules:
        return
    from flower.options import default_options as options

    options.address = "127.0.0.1"
    options.port = settings.monitoring.flower_port or options.port
    options.tasks_columns = COLUMNS
    options.format_task = in_words
    options.purge_offline_workers = 3600
    # Its broker page does not read TLS options from the URL.
    app.conf.broker_use_ssl = parse_url(app.conf.broker_url).get("ssl", False)


def in_words(row: Any) -> Any:
    """Show the task's name alone, and the result and the error as sentences in one column."""
    row.args = _unquoted(row.args)
    result, error = _unquoted(row.result), _unquoted(row.exception)
    row.result = f"{result} Last error: {error}" if result and error else result or error
    return row


def _unquoted(text: str | None) -> str:
    found = _FIRST_TEXT.fullmatch(text or "")
    if not found:
        return text or ""
    try:
        return str(ast.literal_eval(found[1]))
    except (SyntaxError, ValueError):
        return found[1][1:-1]
