"""What the subcommands share."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click
import msgspec

from worker.client.client import Client
from worker.errors import Fail, printable
from worker.model.record import Record
from worker.model.states import Status
from worker.settings import Settings
from worker.settings.loading import load_settings

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
file_argument = click.argument("file", type=click.Path(path_type=Path))
FOLDER = click.Path(path_type=Path, file_okay=False)
show_option = click.option(
    "--show",
    "folders",
    multiple=True,
    type=click.Path(exists=True, path_type=Path),
    callback=lambda _context, _option, paths: tuple(path.absolute() for path in paths),
    help="A folder or file that jobs on the local pool may read. May be repeated.",
)


def say(text: str) -> None:
    click.echo(printable(text))


def note(text: str) -> None:
    click.echo(printable(text), err=True)


def print_json(value: object) -> None:
    encoded = msgspec.json.format(msgspec.json.encode(value))
    # Bytes give UTF-8 in any locale. A script may have replaced stdout by a StringIO, which needs text.
    click.echo(encoded if hasattr(sys.stdout, "buffer") else encoded.decode())


def table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def clock(when: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(when))


def listed(ids: Sequence[str], limit: int = 20) -> str:
    return ", ".join(ids[:limit]) + ", ..." * (len(ids) > limit)


def stack_is_stopped() -> bool:
    """Whether the tasks are those of a local stack that is not running."""
    return _is_stopped(load_settings())


def _is_stopped(settings: Settings) -> bool:
    return not settings.redis_url and (settings.home_path / "redis").exists()


@contextmanager
def reading(*, quietly: bool = False) -> Iterator[Client]:
    """Yield a Client for a command that only reads. If the local stack has stopped, start only its Redis."""
    settings = load_settings()
    if not _is_stopped(settings):
        with Client(settings) as client:
            yield client
        return
    from worker.stack.local import stored_records

    with stored_records(settings) as with_redis, Client(with_redis) as client:
        if quietly:
            client.warn = lambda _: None
        yield client


def require_running_stack() -> None:
    if stack_is_stopped():
        raise Fail("The task has not ended, and its stack is not running. `taskworker up` resumes it.")


def exit_status(record: Record) -> int:
    return {Status.COMPLETED: 0, Status.UPLOADED: 0, Status.SUBMITREFUSED: 2}.get(record.status, 1)
