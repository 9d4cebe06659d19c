"""Gives Flower our pages, and makes its rows read as the steps of CRAB tasks."""

import ast
import logging
import re
import sys
import time
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from celery.events import EventReceiver
from kombu.utils.url import parse_url

from worker.engine.tasks import ENQUEUE
from worker.model.request import TASK_NAME
from worker.monitoring.flower_login import require_login
from worker.settings import Settings
from worker.store.connection import trouble
from worker.store.sentinel import sentinel_url

COLUMNS = "name,args,state,retries,received,result,uuid"
NO_EVENT_S = 30
"""Flower connects anew after this long without an event. Each worker sends one every two seconds."""

_NAME_FIRST = re.compile(rf"[(\[]'({TASK_NAME.pattern})'")
_ANSWER = re.compile(rf"(?!refused: )({TASK_NAME.pattern})(?:: |$)")
_ERROR_WITH_TEXT = re.compile(r"""\w+\((['"].*['"])\)""")


def set_defaults(app: Any, settings: Settings) -> None:
    """Under `celery flower`, change its defaults. Its flags, variables and file still override them."""
    if "flower.options" not in sys.modules:
        return
    import flower.command
    import flower.events
    from flower.options import default_options as options

    from worker.monitoring.pages.routes import mount

    extract_settings = flower.command.extract_settings

    def with_login() -> None:
        require_login(options, settings)
        extract_settings()

    flower.command.extract_settings = with_login
    flower.events.Events.run = _follow_events
    mount(settings)
    _search_what_is_shown()
    options.address = "127.0.0.1"
    options.port = settings.monitoring.flower_port or options.port
    options.tasks_columns = COLUMNS
    options.format_task = _as_shown
    options.purge_offline_workers = 3600
    if watched := sentinel_url(settings.redis_url):
        from worker.monitoring.pages.routes import ask_every_sentinel

        ask_every_sentinel(watched)
    else:  # its broker page does not read TLS options from the URL
        app.conf.broker_use_ssl = parse_url(app.conf.broker_url).get("ssl", False)


def _follow_events(events: Any) -> None:
    """Replaces Flower's loop, after which live workers could stay offline in its Workers tab.

    That doubles its pause without limit while Redis is away, and waits for ever on a connection that is dead.
    """
    while True:
        try:
            with events.capp.connection() as connection:
                receiver = EventReceiver(connection, handlers={"*": events.on_event}, app=events.capp)
                receiver.capture(timeout=NO_EVENT_S)
        except TimeoutError:
            pass
        except Exception as error:
            logging.getLogger("flower").warning("No events come. %s", trouble(error))
        time.sleep(1)


def in_words(row: Any) -> Any:
    """Show the task's name alone, and the result and the error as plain sentences."""
    if name := _NAME_FIRST.match(row.args or ""):
        row.args = name[1]
    # Celery's own repr of a result escapes nothing but the quote.
    row.result = (row.result or "").removeprefix("'").removesuffix("'").replace("\\'", "'")
    row.exception = _message(row.exception or "")
    return row


def _as_shown(row: Any) -> Any:
    """Move the error into the Result column, which is wide enough to show all of it."""
    row = in_words(row)
    if row.state in ("FAILURE", "RETRY"):
        row.result, row.exception = row.exception, None
    elif row.exception:
        row.result = f"{row.result}\nAn earlier try: {row.exception}".strip()
    if row.name == ENQUEUE and (answer := _ANSWER.match(row.result)):
        row.args, row.result = answer[1], row.result[answer.end() :]
    row.exception, row.traceback = row.exception or None, row.traceback or None
    return row


def _search_what_is_shown() -> None:
    """Flower searches neither errors nor for one whole name, and refuses most sentences as bad syntax."""
    from flower.utils import search

    document, parse, find = (
        search.SearchDocument.from_task,
        search._parse_query_cached,
        search.TaskSearchEngine._term_ids,
    )

    def as_document(row: Any) -> Any:
        fields = (*search.SEARCH_FIELDS, "uuid", "exception", "traceback")
        shown = _as_shown(SimpleNamespace(**{field: getattr(row, field, None) for field in fields}))
        made = document(shown)
        made.kwargs_pairs |= {f"task:{shown.args}"}  # the only index that has whole values, and can grow
        return made

    def parse_or_take_words(query: str) -> Any:
        try:
            return parse(query)
        except search.QuerySyntaxError:
            return search.And(tuple(search.Term(None, word) for word in set(query.split())))

    def find_also_tasks(engine: Any, term: Any, candidates: set[str]) -> Any:
        if term.field is None and term.value.startswith("task:") and TASK_NAME.fullmatch(term.value[5:]):
            return candidates.intersection(engine.kwargs_postings.get(term.value, ()))
        return find(engine, term, candidates)

    search.MIN_SUBSTRING_LENGTH = 1
    search.SearchDocument.from_task = as_document
    search._parse_query_cached = parse_or_take_words
    search.TaskSearchEngine._term_ids = find_also_tasks


def _message(error_repr: str) -> str:
    if found := _ERROR_WITH_TEXT.fullmatch(error_repr):
        with suppress(SyntaxError, ValueError):
            return str(ast.literal_eval(found[1]))
    return error_repr
