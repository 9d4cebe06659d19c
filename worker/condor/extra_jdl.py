"""Parses a user's [Ads] and extraJDL lines, and checks them before any schedd is contacted.

A stored request has only the lines. Admission parses them, and so does each action that places jobs, with the
settings of that moment. So a line that the operators have forbidden since admission never reaches HTCondor.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import classad2

from worker.condor import vocabulary
from worker.condor.writer import describe, literal
from worker.errors import Mistakes, Refuse, quoted
from worker.model.ads import Expr, Value
from worker.model.base import replace
from worker.model.jobs import Resources
from worker.model.request import TaskRequest
from worker.settings import Settings
from worker.settings.core import ExtraJdlSettings

MAX_LINES = 200
MAX_LINE = 4000

_LINE = re.compile(r"(\+|MY\.)?([A-Za-z_]\w*)[ \t]*=[ \t]*(\S.*)", re.IGNORECASE | re.ASCII)
_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]*)?) *(?:([KMGT])i?B?)?", re.IGNORECASE)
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
    "image": "JobType.containerImage",
    "env": "`export` in your script",
}
_FOR_OPERATORS = re.compile(r"acc(oun)?t(ing)?_?group\w*|crab_hc", re.IGNORECASE)
_ASK = "ask the operators to grant it to you in [extra_jdl.grants]."


@dataclass(frozen=True)
class Line:
    """One extraJDL line."""

    source: str
    name: str
    """MY.Name for an attribute, or a submit command in lower case."""
    text: str
    attribute: str | None
    """The name as the user wrote it, if it has + or MY. in front."""
    is_written: bool = True
    """False if HTCondor never sees the line, because it sets a key of the task or has no effect."""


@dataclass(frozen=True)
class ExtraJdl:
    """A task's [Ads] and extraJDL lines, all of them allowed."""

    lines: Sequence[Line]
    commands: dict[str, Value]
    """What goes into the submit description, by names like Line's. Of two for one name, the last is kept."""

    def value(self, attribute: str) -> Value | None:
        wanted = f"my.{attribute}".lower()
        return next((value for name, value in self.commands.items() if name.lower() == wanted), None)

    def constant(self, attribute: str) -> str | int | None:
        """Return an attribute's value, if it is plain text, an integer or a boolean."""
        return _constant(self.value(attribute))

    def names(self, attribute: str) -> tuple[str, ...]:
        """Return the items of an attribute that is a string list."""
        return _names(self.value(attribute))


def parse_extra_jdl(request: TaskRequest, settings: Settings) -> ExtraJdl:
    """Raise Refuse with all that is wrong in the extraJDL lines and in [Ads]."""
    if len(request.ads) + len(request.extra_jdl) > MAX_LINES:
        raise Refuse(f"Ads and extraJDL together are limited to {MAX_LINES} entries.")
    allowed, mistakes = _allowed(request, settings), Mistakes()
    commands: dict[str, tuple[str, Value]] = {}
    for name, value in request.ads.items():
        try:
            check_attribute(name, value, allowed)
            describe({f"MY.{name}": value})
            if f"my.{name}".lower() in commands:
                raise Refuse("it is given twice; HTCondor ignores letter case in names.")
        except Refuse as error:
            mistakes.add(f"Ads.{name} is refused: {error}")
        commands[f"my.{name}".lower()] = (f"MY.{name}", value)
    lines = []
    for source in map(str.strip, request.extra_jdl):
        if not source or (source.startswith("#") and "\n" not in source):
            continue
        try:
            lines.append(_checked(_split(source), allowed))
        except Refuse as error:
            mistakes.add(f"The extraJDL line {quoted(source, 200)} is refused: {error}")
    mistakes.refuse()
    commands |= {line.name.lower(): (line.name, Expr(line.text)) for line in lines if line.is_written}
    return ExtraJdl(lines, dict(commands.values()))


def _allowed(request: TaskRequest, settings: Settings) -> ExtraJdlSettings:
    allowed = settings.extra_jdl.for_user(request.user.name)
    if not settings.uses_existing_pool:
        return allowed
    names = [*request.ads, *(line[2] for line in map(_LINE.match, map(str.strip, request.extra_jdl)) if line)]
    lowered = _lowered(tuple(names))
    return replace(
        allowed,
        commands=(*allowed.commands, *filter(vocabulary.POOLS_OWN_COMMANDS.fullmatch, lowered)),
        attributes=(*allowed.attributes, *filter(vocabulary.POOLS_OWN_ATTRIBUTES.fullmatch, lowered)),
    )


def apply_to_request(
    request: TaskRequest, settings: Settings, check_limits: Callable[[Resources], object]
) -> TaskRequest:
    """Return the request with the keys that its lines set, and with their warnings, or raise Refuse.

    A second call changes nothing more.
    """
    extra = parse_extra_jdl(request, settings)
    keys = {line.name: line for line in extra.lines if not line.is_written and line.name in vocabulary.KEYS}
    resources = replace(
        request.resources, **{vocabulary.KEYS[name].field: _number(line) for name, line in keys.items()}
    )
    if keys:
        try:
            check_limits(replace(resources, runtime_min=1))  # no line sets the run time
        except Refuse as error:
            named = " and ".join(quoted(line.source, 200) for line in keys.values())
            raise Refuse(f"With {named} in extraJDL: {error}") from None
    output = request.output
    if extra.constant("CRAB_NoWNStageout"):
        output = replace(output, transfer_outputs=False, save_logs=False)
    return replace(
        request,
        resources=resources,
        output=output,
        raise_limits=request.raise_limits and extra.constant("CRAB_RaiseLimits") is not False,
        warnings=tuple(dict.fromkeys((*request.warnings, *_warnings(extra, settings)))),
    )


def desired_sites(source: str) -> tuple[str, ...]:
    """Return the sites that a line names, if it sets DESIRED_SITES. The line need not have been checked."""
    try:
        line = _split(source.strip())
    except Refuse:
        return ()
    return _names(Expr(line.text)) if line.name.lower() == "my.desired_sites" else ()


def size_in(unit: str, text: str) -> int | None:
    """Return a size such as "1.5 GB" in K or M, which is also the unit of a bare number."""
    size = _SIZE.fullmatch(text)
    if not size:
        return None
    return math.ceil(
        float(size[1]) * 1024.0 ** ("KMGT".index((size[2] or unit).upper()) - "KMGT".index(unit))
    )


def _constant(value: Value | None) -> str | int | None:
    if not isinstance(value, Expr):
        return value if isinstance(value, str | int) else None
    if re.fullmatch(r'"[^"$\\]*"', value.text):
        return value.text[1:-1]
    if re.fullmatch(r"[0-9]{1,18}", value.text):
        return int(value.text)
    return {"true": True, "false": False}.get(value.text.lower())


def _names(value: Value | None) -> tuple[str, ...]:
    text = _constant(value)
    return tuple(text.replace(",", " ").split()) if isinstance(text, str) else ()


def _number(line: Line) -> int:
    if line.name == "request_memory" and (size := size_in("M", line.text)) is not None:
        return size
    if re.fullmatch(r"-?[0-9]{1,15}", line.text):
        return int(line.text)
    raise Refuse(
        f"The extraJDL line {quoted(line.source, 200)} is refused: only a plain number can be checked "
        f"against the limits. Give one, or use {vocabulary.KEYS[line.name].key}."
    )


def _warnings(extra: ExtraJdl, settings: Settings) -> Iterator[str]:
    for line in extra.lines:
        if effect := _unexpected_effect(line, settings):
            yield f"The extraJDL line {quoted(line.source, 200)} {effect}"
    if extra.constant("CRAB_StageoutPolicy") not in (None, "remote"):
        yield 'CRAB_StageoutPolicy has no effect: jobs always write straight to Site.storageSite ("remote").'
    defined = {name[3:].lower() for name in extra.commands if name.startswith("MY.")}
    for line in extra.lines:
        if line.attribute and _is_unquoted_text(line.text, defined - {line.attribute.lower()}):
            yield (
                f"In the extraJDL line {quoted(line.source)}, {line.text} is read as the name of another "
                f'attribute. For text, write +{line.attribute} = "{line.text}".'
            )


def _unexpected_effect(line: Line, settings: Settings) -> str | None:
    name = line.name.lower()
    if name in vocabulary.CERN_BATCH_RUN_TIMES and not settings.uses_existing_pool:
        return "only labels the jobs. Their run time is JobType.maxJobRuntimeMin."
    if line.is_written:
        return None
    if name in vocabulary.KEYS:
        return f"takes the place of {vocabulary.KEYS[name].key}."
    if name in vocabulary.RUN_TIMES:
        return "has no effect, as under CRAB. Use JobType.maxJobRuntimeMin."
    return "has no effect, as under CRAB. To set an attribute, put + in front."


def _is_unquoted_text(text: str, defined: set[str]) -> bool:
    """HTCondor reads a bare word as the name of an attribute. If there is none, the quotes are missing."""
    return (
        re.fullmatch(r"[A-Za-z_][\w.-]*", text) is not None
        and text.lower().split(".")[0] not in _KEYWORDS | defined
        and not vocabulary.has_meaning(text)
    )


def _split(source: str) -> Line:
    if len(source) > MAX_LINE:
        raise Refuse(f"it is longer than {MAX_LINE} characters.")
    if re.search(r"[\n\r\x00\ud800-\udfff]|\\\Z", source):
        raise Refuse("it must be a single line, with no continuation.")
    match = _LINE.fullmatch(source)
    if not match:
        raise Refuse('write +Name = value for an attribute (text in "quotes"), or command = value.')
    if match[1]:
        return Line(source, f"MY.{match[2]}", match[3], attribute=match[2])
    return Line(source, match[2].lower(), match[3], attribute=None)


def _checked(line: Line, allowed: ExtraJdlSettings) -> Line:
    """Return the line under HTCondor's usual name for it, or raise Refuse."""
    name = line.name
    granted = _lowered(allowed.attributes if line.attribute else allowed.commands)
    # What the operators have allowed by name goes to HTCondor unchanged.
    if (line.attribute or name).lower() not in granted:
        name = vocabulary.SPELLINGS.get(name.lower(), name)
        if name.lower() in {*vocabulary.KEYS, *vocabulary.RUN_TIMES} or vocabulary.FORGOT_THE_PLUS.match(
            name
        ):
            return Line(line.source, name, line.text, line.attribute, is_written=False)
        if not name.startswith("MY.") and name not in vocabulary.COMMANDS:
            raise Refuse(
                f"{line.source[: len(line.name)]} is not among the submit commands allowed here. "
                + (_better_way(name) or f"Leave it out, or {_ASK} An attribute of your own begins with +.")
            )
    if name.startswith("MY."):
        check_attribute(name.removeprefix("MY."), Expr(line.text), allowed)
    _check_value(name.removeprefix("MY."), line.text, allowed, is_attribute=name.startswith("MY."))
    return Line(line.source, name, line.text, line.attribute)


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
    # Strings are blanked out: they are in the old ClassAd syntax, which classad2 would misread.
    skeleton = STRING_LITERAL.sub("0", text)
    # A comment or a quoted name could hide a function, or the closing bracket that we add.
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
        return f"It decides how jobs are counted, or whose share they use. Leave it out, or {_ASK}"
    option = next((option for word, option in _BETTER_WAY.items() if word in name.lower()), None)
    return f"Use {option} instead." if option else None


def _lowered(names: tuple[str, ...]) -> set[str]:
    return {name.lower() for name in names}
