"""Logging: readable on a terminal, JSON otherwise. A line about a task also goes to that task's own log."""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import msgspec
import structlog
from redis import RedisError
from structlog.typing import EventDict, FilteringBoundLogger

_CARRIED = ("task", "action", "attempt")
_held_lines: ContextVar[list[str] | None] = ContextVar("held_lines", default=None)


def get_logger() -> FilteringBoundLogger:
    """Return the logger. A line with `task=name` also goes to that task's own log."""
    if not structlog.is_configured():
        # By default it prints amid a command's JSON, and a traceback shows variables, which may hold secrets.
        *processors, _ = structlog.get_config()["processors"]
        render = structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)
        structlog.configure([*processors, render], logger_factory=lambda: structlog.PrintLogger(sys.stderr))
    logger: FilteringBoundLogger = structlog.get_logger()
    return logger


def configure(
    level: str, library_level: int = logging.WARNING, keep: Callable[[str, Sequence[str]], None] | None = None
) -> None:
    """Send our lines and the libraries' to standard error. `keep` stores lines in a task's log."""

    def to_task_log(_logger: object, _method: str, event: EventDict) -> EventDict:
        if keep and event["task"]:
            held = _held_lines.get()
            if held is not None:
                held.append(_as_text(event))
            else:
                with suppress(RedisError):
                    keep(event["task"], [_as_text(event)])
        return event

    stream = sys.__stderr__ or sys.stderr
    common: list[Any] = [
        structlog.contextvars.merge_contextvars,
        _carry,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.format_exc_info,
    ]
    render: Any = _as_json
    if stream.isatty():
        render = structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)
    structlog.configure(
        processors=[*common, to_task_log, render],
        wrapper_class=structlog.make_filtering_bound_logger(level.lower()),
        logger_factory=structlog.WriteLoggerFactory(stream),
    )
    handler = logging.StreamHandler(stream)
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(processor=render, foreign_pre_chain=common))
    logging.basicConfig(handlers=[handler], level=library_level, force=True)
    # httpx logs every URL, and signed ones are secrets.
    for library in ("httpx", "httpcore", "botocore", "aiobotocore"):
        logging.getLogger(library).setLevel(logging.WARNING)


@contextmanager
def holding_task_lines() -> Iterator[list[str]]:
    """Gather a step's lines, so that they can be stored along with its next write."""
    lines: list[str] = []
    token = _held_lines.set(lines)
    try:
        yield lines
    finally:
        _held_lines.reset(token)


def _carry(_logger: object, _method: str, event: EventDict) -> EventDict:
    return {**dict.fromkeys(_CARRIED), **event}


def _as_json(_logger: object, _method: str, event: EventDict) -> str:
    return msgspec.json.encode(event, enc_hook=str).decode()


def _as_text(event: EventDict) -> str:
    shown = (*_CARRIED, "timestamp", "level", "event")
    details = "".join(f" {key}={value}" for key, value in event.items() if key not in shown)
    attempt = f" attempt {event['attempt']}" if event["attempt"] else ""
    head = f"{event['timestamp'][:23]} {event['level']:<7} [{event['action']}{attempt}]"
    return f"{head} {event['event']}{details}"
