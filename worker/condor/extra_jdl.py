"""Checks a user's [Ads] and extraJDL lines, before any schedd is contacted."""

import re
from collections.abc import Iterator

import classad2

from worker.condor import vocabulary
from worker.condor.writer import Expr, Value, describe
from worker.errors import Refuse
from worker.model.request import TaskRequest
from worker.settings import Settings
from worker.settings.core import ExtraJdlSettings

MAX_LINES = 200
MAX_LINE = 4000

_LINE = re.compile(r"(\+|MY\.)?([A-Za-z_]\w*)[ \t]*=[ \t]*(\S.*)", re.IGNORECASE | re.ASCII)
_STRING = re.compile(r'"(?:\\"|[^"])*+"')
_MACRO = re.compile(r"\$+\w*\((\w*\)?)")
_KEYWORDS = {"true", "false", "undefined", "error", "is", "isnt", "my", "target", "parent"}
_BETTER_WAY = {
    "memory": "JobType.maxMemoryMB",
    "cpus": "JobType.numCores",
    "walltime": "JobType.maxJobRuntimeMin",
    "prio": "JobType.priority",
    "sites": "Site.whitelist",
}


def user_commands(request: TaskRequest, settings: Settings) -> dict[str, Value]:
    """Return the user's own submit commands, or raise Refuse. Plain commands are in lower case."""
    if len(request.ads) + len(request.extra_jdl) > MAX_LINES:
        raise Refuse(f"Ads and extraJDL together are limited to {MAX_LINES} entries.")
    commands: dict[str, Value] = {}
    for name, value in request.ads.items():
        try:
            _check_attribute(name, settings.extra_jdl)
            describe({f"MY.{name}": value})
            if any(f"my.{name}".lower() == other.lower() for other in commands):
                raise Refuse("it is given twice; HTCondor ignores letter case in names.")
        except Refuse as error:
            raise Refuse(f"Ads.{name} is refused: {error}") from None
        commands[f"MY.{name}"] = value
    for line in _lines(request):
        try:
            name, text = _parse(line, settings.extra_jdl)
        except Refuse as error:
            raise Refuse(f"The extraJDL line {line[:200]!r} is refused: {error}") from None
        commands = {other: value for other, value in commands.items() if other.lower() != name.lower()}
        commands[name] = Expr(text)
    return commands


def user_warnings(request: TaskRequest) -> list[str]:
    """Point out bare words, which HTCondor reads as references to other attributes."""
    matches = [match for line in _lines(request) if (match := _LINE.fullmatch(line)) and match[1]]
    defined = {name.lower() for name in (*request.ads, *(match[2] for match in matches))}
    return [
        f"In the extraJDL line {match[0]!r}, {match[3]} is read as the name of another attribute. "
        f'For text, write +{match[2]} = "{match[3]}".'
        for match in matches
        if re.fullmatch(r"[A-Za-z_][\w.-]*", match[3])
        and match[3].lower().split(".")[0] not in _KEYWORDS | (defined - {match[2].lower()})
        and not vocabulary.has_meaning(match[3])
    ]


def _lines(request: TaskRequest) -> Iterator[str]:
    stripped = (line.strip() for line in request.extra_jdl)
    return (line for line in stripped if line and not (line.startswith("#") and "\n" not in line))


def _parse(line: str, allowed: ExtraJdlSettings) -> tuple[str, str]:
    if len(line) > MAX_LINE:
        raise Refuse(f"it is longer than {MAX_LINE} characters.")
    if re.search(r"[\n\r\x00\ud800-\udfff]|\\\Z", line):
        raise Refuse("it must be a single line, with no continuation.")
    match = _LINE.fullmatch(line)
    if not match:
        raise Refuse('write +Name = value for an attribute (text in "quotes"), or command = value.')
    is_attribute, name, text = bool(match[1]), match[2], match[3]
    if is_attribute:
        _check_attribute(name, allowed)
    elif name.lower() not in vocabulary.COMMANDS | _lowered(allowed.commands):
        raise Refuse(
            f"{name} is not among the submit commands allowed here. "
            + (_better_way(name) or f"For an attribute of your own, write +{name}.")
        )
    _check_macros(text)
    expanded = _MACRO.sub("1", text)
    plain_form = vocabulary.PLAIN_FORMS.get(name.lower())
    if name.lower() not in vocabulary.COMMANDS:
        plain_form = vocabulary.WORDS
    if is_attribute or not (plain_form and re.fullmatch(plain_form, expanded, re.IGNORECASE)):
        if not is_attribute and plain_form == vocabulary.VERSION:
            raise Refuse(f"{name} must be a version such as 12.4.")
        _check_expression(expanded, allowed)
    return (f"MY.{name}" if is_attribute else name.lower()), text


def _check_attribute(name: str, allowed: ExtraJdlSettings) -> None:
    if not re.fullmatch(r"[A-Za-z_]\w{0,99}", name, re.ASCII) or name.lower() in _KEYWORDS:
        raise Refuse("a name is up to 100 letters, digits and '_', starts with a letter, and is no keyword.")
    permitted = vocabulary.ATTRIBUTES | _lowered(allowed.attributes)
    if vocabulary.has_meaning(name) and name.lower() not in permitted:
        raise Refuse(
            f"the attribute {name} belongs to HTCondor or CRAB, and is not among those allowed here. "
            + (_better_way(name) or "Choose another name, or ask the operators to allow it.")
        )


def _check_macros(text: str) -> None:
    for macro in _MACRO.finditer(text):
        if macro[0].lower() not in {f"$({name})" for name in vocabulary.MACROS}:
            raise Refuse(
                f"the macro {macro[0]} is not allowed; $(Cluster) and $(Process) are. "
                "Text in [Ads] is never expanded."
            )


def _check_expression(text: str, allowed: ExtraJdlSettings) -> None:
    # Strings are in the old syntax, which classad2 would misread; their content cannot be malformed.
    skeleton = _STRING.sub("0", text)
    # Comments and quoted names could hide a function, or swallow the bracket that we close.
    if re.search(r"""["'\\#;]|//|/\*|[^\t -~]""", skeleton) or not _balanced(skeleton):
        raise Refuse('it is not a valid ClassAd expression. Text goes in "double quotes".')
    for function in re.findall(r"([A-Za-z_]\w*)\s*\(", skeleton):
        if function.lower() not in vocabulary.FUNCTIONS | _lowered(allowed.functions) | {"is", "isnt"}:
            raise Refuse(f"the function {function} is not among those allowed here.")
    try:
        classad2.ClassAd("[ value = (" + _STRING.sub('""', text) + ") ]")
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
    option = next((option for word, option in _BETTER_WAY.items() if word in name.lower()), None)
    return f"Use {option} instead." if option else None


def _lowered(names: tuple[str, ...]) -> set[str]:
    return {name.lower() for name in names}
