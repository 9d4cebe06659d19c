"""What the subcommands share."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import click
import msgspec
from redis import ConnectionError as RedisAway

from worker.errors import Refuse
from worker.model.record import Record
from worker.model.states import Status
from worker.services import Services
from worker.settings.loading import load_settings

POLL_S = 0.25
REDIS_PATIENCE_S = 60

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
file_argument = click.argument("file", type=click.Path(path_type=Path))
FOLDER = click.Path(path_type=Path, file_okay=False)


def printable(text: str) -> str:
    """Jobs write much of what we print, and must not be able to steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)


def say(text: str) -> None:
    click.echo(printable(text))


def note(text: str) -> None:
    click.echo(printable(text), err=True)


def print_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


def table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def clock(when: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(when))


def job_ids(text: str | None) -> tuple[str, ...]:
    """Read --jobids. "1-3" is the id of a tail job, so there are no ranges."""
    ids = tuple(dict.fromkeys(re.findall(r"[^,\s]+", text or "")))
    if text is not None and not (ids and all(re.fullmatch(r"[0-9]+(-[0-9]+)?", job_id) for job_id in ids)):
        raise Refuse(f"--jobids must be job ids with commas between them, such as 2,7; not {text!r}.")
    return ids


@contextmanager
def reading() -> Iterator[Services]:
    """For commands that only read. They also work after the local stack has been stopped."""
    settings = load_settings()
    if settings.redis_url or not (settings.home_path / "redis").exists():
        yield Services(settings)
        return
    from worker.stack.local import stored_records

    with stored_records(settings) as with_redis:
        yield Services(with_redis)


def wait_for_end(
    services: Services, name: str, each_poll: Callable[[Record], None] = lambda _: None
) -> Record:
    last_answer = time.monotonic()
    record = services.store.require(name)
    while not record.ended:
        each_poll(record)
        time.sleep(POLL_S)
        try:
            record, last_answer = services.store.require(name), time.monotonic()
        except RedisAway:
            if time.monotonic() - last_answer > REDIS_PATIENCE_S:
                raise
    return record


def exit_status(record: Record) -> int:
    return {Status.COMPLETED: 0, Status.UPLOADED: 0, Status.SUBMITREFUSED: 2}.get(record.status, 1)
