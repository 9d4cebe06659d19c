"""Checks a user's [Ads] and extraJDL lines, before any schedd is contacted."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache

import classad2

from worker.condor import vocabulary
from worker.condor.writer import describe, literal
from worker.errors import Refuse, quoted
from worker.mistakes import Mistakes
from worker.model.ads import Expr, Value
from worker.model.request import TaskRequest
from worker.settings import Settings
from worker.settings.extra_jdl import ExtraJdlSettings

MAX_LINES = 200
MAX_LINE = 4000

_LINE = re.compile(r"(\+|MY\.)?([A-Za-z_]\w*)[ \t]*=[ \t]*(\S.*)", re.IGNORECASE | re.ASCII)
STRING_LITERAL = re.compile(r'"(?:\\"|[^"])*+"')
_MACRO = re.compile(r"\$+\w*\((\w*\)?)")
_KEYWORDS = {"true", "false", "undefined", "error", "is", "isnt", "my", "target", "parent"}
_BETTER_WAY = {
    "memory": "JobType.maxMemoryMB",
    "cpus": "JobType.numCores",
    "walltime": "JobType.maxJobRuntimeMin",
    "prio": "JobType.priority",
    "sites": "Site.whitelist",
    "wantos": '+REQUIRED_OS = "rhel7" or the like',
    "env": "`export` in your script",
}
_FOR_OPERATORS = re.compile(r"acc(oun)?t(ing)?_?group\w*|crab_hc", re.IGNORECASE)
_ASK = "ask the operators to grant it to you in [extra_jdl.grants]."

Names = tuple[str, ...]


@dataclass(frozen=True)
class Line:
    source: str
    name: str
    """MY.Name for an attribute; a command is in lower case."""
    text: str
    is_written: bool = True
    """False if it never reaches HTCondor: see worker.condor.habits."""


def user_commands(request: TaskRequest, settings: Settings) -> dict[str, Value]:
    """Return the user's own submit commands, or raise Refuse. Plain commands are in lower case."""
    lines = user_lines(request, settings)
    given: list[tuple[str, Value]] = [(f"MY.{name}", value) for name, value in request.ads.items()]
    given += [(line.name, Expr(line.text)) for line in lines if line.is_written]
    return dict({name.lower(): (name, value) for name, value in given}.values())


def user_lines(request: TaskRequest, settings: Settings) -> list[Line]:
    """Return the extraJDL lines, or raise Refuse with all that is wrong in them and in [Ads]."""
    if len(request.ads) + len(request.extra_jdl) > MAX_LINES:
        raise Refuse(f"Ads and extraJDL together are limited to {MAX_LINES} entries.")
    allowed, mistakes = settings.extra_jdl.for_user(request.user.name), Mistakes()
    seen = set()
    for name, value in request.ads.items():
        try:
            check_attribute(name, value, allowed)
            describe({f"MY.{name}": value})
            if name.lower() in seen:
                raise Refuse("it is given twice; HTCondor ignores letter case in names.")
        except Refuse as error:
            mistakes.add(f"Ads.{name} is refused: {error}")
        seen.add(name.lower())
    lines = []
    for line in _lines(request):
        try:
            lines.append(_parsed(line, allowed.commands, allowed.attributes, allowed.functions))
        except Refuse as error:
            mistakes.add(f"The extraJDL line {quoted(line, 200)} is refused: {error}")
    mistakes.refuse()
    return lines


def attribute_of(commands: Mapping[str, Value], attribute: str) -> str | int | None:
    """Return the value that a user gave an attribute, if it is plain text, an integer or a boolean."""
    wanted = f"my.{attribute}".lower()
    return next((_constant(value) for name, value in commands.items() if name.lower() == wanted), None)


def names_in(commands: Mapping[str, Value], attribute: str) -> tuple[str, ...]:
    """Return the names in a user's attribute that is a string list."""
    text = attribute_of(commands, attribute)
    return tuple(text.replace(",", " ").split()) if isinstance(text, str) else ()


def _constant(value: Value) -> str | int | None:
    if not isinstance(value, Expr):
        return value if isinstance(value, str | int) else None
    if re.fullmatch(r'"[^"$\\]*"', value.text):
        return value.text[1:-1]
    if re.fullmatch(r"[0-9]{1,18}", value.text):
        return int(value.text)
    return {"true": True, "false": False}.get(value.text.lower())


def user_warnings(request: TaskRequest) -> list[str]:
    """Point out bare words, which HTCondor reads as references to other attributes."""
    matches = [match for line in _lines(request) if (match := _LINE.fullmatch(line)) and match[1]]
    defined = {name.lower() for name in (*request.ads, *(match[2] for match in matches))}
    return [
        f"In the extraJDL line {quoted(match[0])}, {match[3]} is read as the name of another attribute. "
        f'For text, write +{match[2]} = "{match[3]}".'
        for match in matches
        if re.fullmatch(r"[A-Za-z_][\w.-]*", match[3])
        and match[3].lower().split(".")[0] not in _KEYWORDS | (defined - {match[2].lower()})
        and not vocabulary.has_meaning(match[3])
    ]


def _lines(request: TaskRequest) -> Iterator[str]:
    stripped = (line.strip() for line in request.extra_jdl)
    return (line for line in stripped if line and not (line.startswith("#") and "\n" not in line))


@lru_cache(maxsize=MAX_LINES)
def _parsed(line: str, commands: Names, attributes: Names, functions: Names) -> Line:
    """Each link of a chain asks for the same lines, some more than once."""
    return _parse(line, ExtraJdlSettings(commands=commands, attributes=attributes, functions=functions))


def _parse(line: str, allowed: ExtraJdlSettings) -> Line:
    if len(line) > MAX_LINE:
        raise Refuse(f"it is longer than {MAX_LINE} characters.")
    if re.search(r"[\n\r\x00\ud800-\udfff]|\\\Z", line):
        raise Refuse("it must be a single line, with no continuation.")
    match = _LINE.fullmatch(line)
    if not match:
        raise Refuse('write +Name = value for an attribute (text in "quotes"), or command = value.')
    name, text = (f"MY.{match[2]}" if match[1] else match[2].lower()), match[3]
    # What the site has allowed by name goes to HTCondor as it stands.
    if match[2].lower() not in _lowered(allowed.attributes if match[1] else allowed.commands):
        name = vocabulary.SPELLINGS.get(name.lower(), name)
        if name.lower() in {*vocabulary.KEYS, *vocabulary.RUN_TIMES} or vocabulary.FORGOT_THE_PLUS.match(
            name
        ):
            return Line(line, name, text, is_written=False)
        if not name.startswith("MY.") and name not in vocabulary.COMMANDS:
            raise Refuse(
                f"{match[2]} is not among the submit commands allowed here. "
                + (_better_way(name) or f"Leave it out, or {_ASK} An attribute of your own begins with +.")
            )
    if name.startswith("MY."):
        check_attribute(match[2], Expr(text), allowed)
    _check_value(name.removeprefix("MY."), text, allowed, is_attribute=name.startswith("MY."))
    return Line(line, name, text)


def _check_value(name: str, text: str, allowed: ExtraJdlSettings, *, is_attribute: bool) -> None:
    _check_macros(text)
    expanded = _MACRO.sub("1", text)
    plain_form = vocabulary.PLAIN_FORMS.get(name.lower())
    if name.lower() not in vocabulary.COMMANDS:
        plain_form = vocabulary.WORDS
    if is_attribute or not (plain_form and re.fullmatch(plain_form, expanded, re.IGNORECASE)):
        if not is_attribute and plain_form == vocabulary.VERSION:
            raise Refuse(f"{name} must be a version such as 12.4.")
        _check_expression(expanded, allowed)


def check_attribute(name: str, value: Value, allowed: ExtraJdlSettings) -> None:
    if not re.fullmatch(r"[A-Za-z_]\w{0,99}", name, re.ASCII) or name.lower() in _KEYWORDS:
        raise Refuse("a name is up to 100 letters, digits and '_', starts with a letter, and is no keyword.")
    if name.lower() in _lowered(allowed.attributes):
        return
    if vocabulary.has_meaning(name) and name.lower() not in vocabulary.ATTRIBUTES:
        raise Refuse(
            f"the attribute {name} belongs to HTCondor or CRAB, and is not among those allowed here. "
            + (_better_way(name) or f"Choose another name, or {_ASK}")
        )
    example = vocabulary.CONSTANTS.get(name.lower())
    if example is not None and not isinstance(_constant(value), type(example)):
        quotes = ", with its quotes" * isinstance(example, str)
        raise Refuse(f"{name} must be a plain value, such as {literal(example)}{quotes}.")


def _check_macros(text: str) -> None:
    for macro in _MACRO.finditer(text):
        if macro[0].lower() not in {f"$({name})" for name in vocabulary.MACROS}:
            raise Refuse(
                f"the macro {macro[0]} is not allowed; $(Cluster) and $(Process) are. "
                "Text in [Ads] is never expanded."
            )


def _check_expression(text: str, allowed: ExtraJdlSettings) -> None:
    # Strings are in the old syntax, which classad2 would misread; their content cannot be malformed.
    skeleton = STRING_LITERAL.sub("0", text)
    # Comments and quoted names could hide a function, or swallow the bracket that we close.
    if re.search(r"""["'\\#;]|//|/\*|[^\t -~]""", skeleton) or not _balanced(skeleton):
        raise Refuse('it is not a valid ClassAd expression. Text goes in "double quotes".')
    for function in re.findall(r"([A-Za-z_]\w*)\s*\(", skeleton):
        if function.lower() not in vocabulary.FUNCTIONS | _lowered(allowed.functions) | {"is", "isnt"}:
            raise Refuse(f"the function {function} is not among those allowed here.")
    try:
        classad2.ClassAd("[ value = (" + STRING_LITERAL.sub('""', text) + ") ]")
    except (ValueError, classad2.ClassAdException):
        raise Refuse('it is not a valid ClassAd expression. Text goes in "double quotes".') from None


def _balanced(skeleton: str) -> bool:
    depth = 0
    for character in skeleton:
        depth += (character in "([{") - (character in ")]}")
        if not 0 <= depth <= 50:
            return False
    return depth == 0


def _better_way(name: str) -> str | None:
    if _FOR_OPERATORS.fullmatch(name):
        return f"It decides how jobs are counted, and on whose share. Leave it out, or {_ASK}"
    option = next((option for word, option in _BETTER_WAY.items() if word in name.lower()), None)
    return f"Use {option} instead." if option else None


def _lowered(names: tuple[str, ...]) -> set[str]:
    return {name.lower() for name in names}
