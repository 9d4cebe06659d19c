"""What the subcommands share: options, printing, opening a Client, and flags typed as for `crab`."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec

from worker.client.client import Client
from worker.errors import Fail, Refuse, printable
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


unmerged_option = click.option(
    "--unmerged", is_flag=True, help="With [Merge]: the files as they were before it."
)


def stack_is_stopped() -> bool:
    """Whether the tasks are those of a local stack that is not running."""
    return _is_stopped(load_settings())


def _is_stopped(settings: Settings) -> bool:
    return not (settings.redis_url or settings.uses_existing_pool) and (settings.home_path / "redis").exists()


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


def warn_if_not_shown(folders: tuple[Path, ...], settings: Settings) -> None:
    if not folders:
        return
    from worker.stack.node import view_of_running_stack

    seen = view_of_running_stack(settings)
    for folder in folders:
        if not (seen and seen.view.sees(folder)):
            note(f"Warning: --show {folder} has no effect, since this command did not start the pool.")


def require_running_stack() -> None:
    if stack_is_stopped():
        raise Fail("The task has not ended, and its stack is not running. `taskworker up` resumes it.")


def split_at_commas(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> list[str]:
    return [name for names in given for name in names.split(",")]


def exit_status(record: Record) -> int:
    return {Status.COMPLETED: 0, Status.UPLOADED: 0, Status.SUBMITREFUSED: 2}.get(record.status, 1)


F = TypeVar("F", bound=Callable[..., Any])


class CrabStyleCommand(click.Command):
    """Accepts a flag in any letter case, and any unambiguous abbreviation of it."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        flags = {flag: option for option in options for flag in option.opts}
        spelt: list[str] = []
        is_value = False
        for word in args:
            typed, equals, value = word.partition("=")
            if is_value or "--" in spelt or word == "--" or not word.startswith("-"):
                is_value = False
                spelt.append(word)
                continue
            flag = _meant(typed, flags)
            is_value = flag in flags and not flags[flag].is_flag and not equals
            spelt.append(flag + equals + value)
        return super().parse_args(ctx, spelt)


def _meant(typed: str, flags: dict[str, click.Option]) -> str:
    if not typed.startswith("--"):
        return typed
    fitting = [flag for flag in flags if flag.lower() == typed.lower()]
    fitting = fitting or [flag for flag in flags if flag.lower().startswith(typed.lower())]
    return fitting[0] if len({flags[flag].name for flag in fitting}) == 1 else typed


def ignored_flags(*flags: str, is_flag: bool = False) -> Callable[[F], F]:
    """Accept flags that only CRAB's server or transfers need, and warn that they have no effect."""

    def tell(_context: click.Context, option: click.Parameter, value: object) -> None:
        if value:
            note(f"Warning: {option.opts[0]} has no effect here.")

    return _hidden(flags, is_flag, tell)


def refused(flag: str, why: str, *, is_flag: bool = False) -> Callable[[F], F]:
    """Refuse one of CRAB's flags with a reason, where ignoring it would mislead the user."""

    def refuse(_context: click.Context, _option: click.Parameter, value: object) -> None:
        if value:
            raise Refuse(f"{flag} cannot be used: {why}")

    return _hidden((flag,), is_flag, refuse)


def _hidden(flags: tuple[str, ...], is_flag: bool, callback: Callable[..., None]) -> Callable[[F], F]:
    def add(function: F) -> F:
        for flag in flags:
            option = click.option(flag, is_flag=is_flag, hidden=True, expose_value=False, callback=callback)
            function = option(function)
        return function

    return add
