"""Lets our commands be typed as those of `crab` are."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from worker.cli.common import note
from worker.errors import Refuse

F = TypeVar("F", bound=Callable[..., Any])


class Lenient(click.Command):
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


def passed_over(*flags: str, is_flag: bool = False) -> Callable[[F], F]:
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
