"""The one way by which a value reaches a submit description or a constraint.

A `str` is text. An expression must be marked as `Expr`. Schedds read the old ClassAd syntax, in which
only the double quote is escaped, so classad2.quote (which writes the new one) would corrupt text.
"""

import math
import re
from collections.abc import Mapping

from worker.errors import Refuse, quoted
from worker.model.ads import Expr, SubmitCommands, Value

MAX_TEXT = 100_000


_NAME = re.compile(r"(MY\.)?[A-Za-z_][A-Za-z0-9_]*")
_MACRO_START = re.compile(r"\$(?=\w*\()")
_NESTED_MACRO = re.compile(r"\$\w*+\((?:(?!\$\w*\()[^)])*+\$\w*\(")
_PLAIN_WORD = re.compile(r"[\w./,:@+-]+( [\w./,:@+-]+)*", re.ASCII)
_UNCARRIABLE = (
    (re.compile(r"[\n\r]"), "a line break"),
    (re.compile(r"[\x00\ud800-\udfff]"), "a NUL character or invalid Unicode"),
    (re.compile(r"\\\Z"), "a backslash at its end"),
    (re.compile(r"\$\$\w*\("), "'$$(', which HTCondor expands when the job is matched"),
    (re.compile(r"\$\(DOLLAR[):]", re.IGNORECASE), "'$(DOLLAR)', which HTCondor always expands"),
)


def literal(value: Value, name: str = "A value") -> str:
    """Return `value` in ClassAd syntax, for a constraint or an edit."""
    match value:
        case Expr(text):
            return text
        case bool():
            return "true" if value else "false"
        case int():
            if not -(2**63) < value < 2**63:
                raise Refuse(f"{name} is too large for HTCondor, whose integers have 64 bits.")
            return str(value)
        case float():
            if not math.isfinite(value):
                raise Refuse(f"{name} must be a finite number.")
            return repr(value)
        case str():
            _check_text(value, name)
            return '"' + value.replace('"', '\\"') + '"'
    return "{" + ", ".join(literal(item, name) for item in value) + "}"


def equals(attribute: str, value: Value) -> Expr:
    """Return a constraint. Unlike ==, it is case-sensitive and never undefined."""
    return Expr(f"{attribute} =?= {literal(value, attribute)}")


def all_of(*conditions: Expr) -> Expr:
    """Return a constraint that holds if all of these do."""
    return Expr(" && ".join(f"({condition.text})" for condition in conditions) or "true")


def any_of(*conditions: Expr) -> Expr:
    """Return a constraint that holds if one of these does."""
    return Expr(" || ".join(f"({condition.text})" for condition in conditions) or "false")


def environment(variables: Mapping[str, str | Expr]) -> Expr:
    """Return the value of the `environment` command."""
    entries = []
    for name, value in variables.items():
        _check_name(name)
        if isinstance(value, Expr):
            entries.append(f"{name}={value.text}")
        else:
            _check_text(value, name)
            quoted = _without_macros(value, name).replace("'", "''").replace('"', '""')
            entries.append(f"{name}='{quoted}'")
    return Expr('"' + " ".join(entries) + '"')


def describe(commands: SubmitCommands) -> str:
    """Return the lines of a submit description, without `queue`."""
    return "".join(
        f"{name} = {_command_value(name, value)}\n" for name, value in commands.items() if value is not None
    )


def _command_value(name: str, value: Value) -> str:
    _check_name(name)
    if isinstance(value, Expr):
        if re.search(r"[\n\r\x00]|\\\s*\Z", value.text):
            raise Refuse(f"The value of {name} must fit on one line.")
        return value.text
    if name.startswith("MY.") or not isinstance(value, str):
        return _without_macros(literal(value, name.removeprefix("MY.")), name.removeprefix("MY."))
    # Submit commands have no quoting, so text is limited to what needs none.
    if not _PLAIN_WORD.fullmatch(value):
        raise Refuse(
            f"{name} cannot be {quoted(value)}: only letters, digits and . / , : @ + - _ are possible."
        )
    return value


def _without_macros(text: str, name: str) -> str:
    if _NESTED_MACRO.search(text):
        raise Refuse(f"{name} holds one '$(' inside another; an HTCondor ad cannot carry that.")
    return _MACRO_START.sub("$(DOLLAR)", text)


def _check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise Refuse(
            f"{quoted(name)} is not a valid name: use letters, digits and '_', starting with a letter."
        )


def _check_text(text: str, name: str) -> None:
    if len(text) > MAX_TEXT:
        raise Refuse(f"{name} is longer than the limit of {MAX_TEXT} characters.")
    for pattern, what in _UNCARRIABLE:
        if pattern.search(text):
            raise Refuse(f"{name} holds {what}; an HTCondor ad cannot carry that. Put the text in a file.")
