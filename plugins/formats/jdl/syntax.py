"""Parses a JDL file into attributes, and warns of those that have no effect."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache

from lark import Lark, Token, Transformer, UnexpectedCharacters, UnexpectedInput, UnexpectedToken

from worker.api import Refuse, quoted

MAX_DEPTH = 20
MAX_TOKENS = 500_000
MAX_STATEMENTS = 1000

_STATEMENT = re.compile(r"[\w.]++[ \t]*+=(?![=?!])")


class Bare(str):
    """Text that was written without quotes."""


class Block(str):
    """A nested [ ] block, as text."""


Value = str | tuple["Value", ...]


@dataclass(frozen=True)
class Attribute:
    name: str
    value: Value
    line: int
    column: int

    def refusal(self, problem: str, code: str = "bad_value") -> Refuse:
        return refusal(self.line, self.column, f"{self.name} {problem}", code)


def refusal(line: int, column: int, problem: str, code: str = "syntax") -> Refuse:
    return Refuse(f"line {line}, column {column}: {problem}", code)


def as_text(value: Value) -> str:
    return value if isinstance(value, str) else "{" + ",".join(map(as_text, value)) + "}"


def parse(text: str) -> list[Attribute]:
    """Return the statements in order. Raises Refuse, with line and column."""
    text = re.sub(r"\r\n?", "\n", text)
    if control := re.search(r"[\x00-\x08\x0e-\x1f]", text):
        before = text[: control.start()]
        problem = f"the control character {quoted(control[0])} is not allowed. Is the file saved as UTF-8?"
        raise refusal(before.count("\n") + 1, len(before) - before.rfind("\n"), problem)
    if sum(map(text.count, ("\n", "/*", '"'))) > 2 * MAX_TOKENS:
        raise refusal(
            1, 1, f"the file is over the limit of {2 * MAX_TOKENS} lines, comments and quote marks."
        )
    parser = _parser().parse_interactive(text)
    seen = _Tokens()
    try:
        for token in parser.iter_parse():
            seen.add(token)
        attributes: list[Attribute] = parser.feed_eof(seen.last)  # type: ignore[no-untyped-call]
    except UnexpectedInput as error:
        raise _explain(error, seen) from None
    return attributes


@cache
def _parser() -> Lark:
    return Lark.open("grammar.lark", rel_to=__file__, parser="lalr", transformer=_Values())


class _Values(Transformer[Token, list[Attribute]]):
    def start(self, children: list[list[Attribute]]) -> list[Attribute]:
        return children[0]

    def body(self, children: list[Attribute]) -> list[Attribute]:
        return children

    def statement(self, children: tuple[Token, Value]) -> Attribute:
        name, value = children
        return Attribute(str(name), _value(value), name.line or 1, name.column or 1)

    def strings(self, children: list[Token]) -> str:
        return ", ".join(as_text(_value(child)) for child in children)

    def block(self, children: list[list[Attribute]]) -> Block:
        return Block("[" + "; ".join(f"{a.name} = {as_text(a.value)}" for a in children[0]) + "]")

    def list(self, children: list[Value]) -> Value:
        return tuple(map(_value, children))


def _value(node: Value) -> Value:
    if not isinstance(node, Token):
        return node
    if node.type == "STRING":
        return node[1:-1].replace("\n", "")
    if (
        node[0]
        in "\N{LEFT DOUBLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}\N{DOUBLE LOW-9 QUOTATION MARK}"
    ):
        raise refusal(node.line or 1, node.column or 1, f'{node[0]} is a typographic quote mark; type ".')
    text = re.sub(r'"([^"]*+)"|\n[^\S\n]*+#[^\n]*+', r"\1", node).strip()
    if node.type == "ITEM" and "\n" in text:  # a list that was pasted with one item on each line
        raise refusal(node.line or 1, node.column or 1, "a ',' is missing after this item.")
    return Bare(text.replace("\n", ""))


class _Tokens:
    """Tracks the tokens read so far, to enforce the limits early and to explain a syntax error."""

    def __init__(self) -> None:
        self.last = Token("START", "", line=1, column=1, end_line=1, end_column=1)
        self.before_last = self.last
        self.name = ""
        self.open: list[Token] = []
        self._tokens = 0
        self._statements = 0

    def add(self, token: Token) -> None:
        if token.type == "BARE" and token.line != self.last.line and _STATEMENT.match(token):
            raise _no_value(self.last, self.name)
        self.before_last, self.last = self.last, token
        self._tokens += 1 + (token.count(",") if len(token) > 1 else 0)  # text may stand for a list
        if token.type == "NAME":
            self.name = token[:100]
            self._statements += 1
        elif token.type in ("LBRACE", "LSQB"):
            self.open.append(token)
        elif token.type in ("RBRACE", "RSQB"):
            del self.open[-1:]
        for count, limit, what in (
            (len(self.open), MAX_DEPTH, "levels of brackets"),
            (self._tokens, MAX_TOKENS, "values and punctuation marks"),
            (self._statements, MAX_STATEMENTS, "statements"),
        ):
            if count > limit:
                raise refusal(
                    token.line or 1, token.column or 1, f"this is over the limit of {limit} {what}."
                )


def _no_value(equals: Token, name: str) -> Refuse:
    return refusal(equals.line or 1, equals.column or 1, f'{name} has no value. For an empty one, write "".')


def _explain(error: UnexpectedInput, seen: _Tokens) -> Refuse:
    at_end = isinstance(error, UnexpectedToken) and error.token.type == "$END"
    found = error.char if isinstance(error, UnexpectedCharacters) else str(getattr(error, "token", ""))
    last = seen.before_last if seen.last is getattr(error, "token", None) else seen.last
    opener = seen.open[-1] if seen.open else None
    line, column = error.line, error.column
    if last.type == "NAME":
        line, column = last.line or 1, last.column or 1
        problem = f"'=' and a value must follow {seen.name}. A name is letters, digits, '_' and '.'."
    elif found == '"':
        problem = "this quote mark is never closed."
    elif last.type == "EQUAL":
        return _no_value(last, seen.name)
    elif last.type == "STRING" and last.endswith('\\"'):
        problem = "a backslash does not escape a quote mark. Inside a value, use 'single quotes'."
    elif last.type == "STRING" and "\n" in last:
        line, column = last.line or 1, last.column or 1
        problem = f"the text that begins here ends only on line {last.end_line}. Is a quote mark missing?"
    elif opener and (at_end or (opener == "{" and found.startswith(";"))):
        line, column = opener.line or 1, opener.column or 1
        problem = f"this '{opener}' is never closed."
    elif last.type in ("STRING", "BARE", "ITEM", "RBRACE") and not found.startswith(("]", "}")):
        line, column = last.end_line or 1, last.end_column or 1
        mark = "," if opener == "{" else ";"
        problem = f"a '{mark}' is missing after this value of {seen.name}."
    elif at_end:
        problem = "the description ends too soon."
    else:
        problem = f"{quoted(found[:1])} is not expected here."
    return refusal(line, column, problem)


Description = dict[str, Attribute]

DEFINING = ("Parameters", "ParameterStart", "ParameterStep", "ParameterFactor")
MATCHED = ("Site", "GridCE", "Platform", "JobType")
ACTED_ON = (
    *("Executable", "Arguments", "StdOutput", "StdError", "InputSandbox", "OutputSandbox"),
    *("ExecutionEnvironment", "JobName", "JobGroup", "Owner", "OwnerGroup", "CPUTime", "Priority"),
    *("NumberOfProcessors", "MinNumberOfProcessors", "MaxNumberOfProcessors", "WholeNode"),
    *("MinRAM", "MaxRAM", "RAM", "Tag", "Tags"),
    *(f"{ban}{name}{plural}" for name in MATCHED for ban in ("", "Banned") for plural in ("", "s")),
)
_NOT_STORED = "nothing is stored in grid storage"
NOT_ACTED_ON = {
    "InputData": "the files are neither located nor fetched, so the job must read them by itself",
    "OutputData": f"{_NOT_STORED}, so the files come back like those of OutputSandbox",
    "OutputSE": _NOT_STORED,
    "OutputPath": _NOT_STORED,
}
_SPELLING = {name.lower(): name for name in (*DEFINING, *ACTED_ON, *NOT_ACTED_ON)}


def describe(statements: Iterable[Attribute]) -> tuple[Description, list[str]]:
    """Return the attributes under their proper names, and warnings. A repeated name keeps its last value."""
    description: Description = {}
    warnings = []
    for attribute in statements:
        name = proper_name(attribute.name)
        if name != attribute.name:
            warnings.append(f"line {attribute.line}: {attribute.name} is read as {name}; DIRAC ignores it.")
        description[name] = replace(attribute, name=name)
    return description, warnings


def without_effect(description: Description, *, parametric: bool) -> list[str]:
    """Return a warning for each attribute that we do not act on."""
    warnings = []
    for name, attribute in description.items():
        if name in NOT_ACTED_ON:
            reason = f": {NOT_ACTED_ON[name]}."
        elif name.partition(".")[0] in DEFINING:
            reason = "" if parametric else " without Parameters."
        elif name.removesuffix("s") in MATCHED and name not in MATCHED:
            singular = description.get(name[:-1])
            reason = f" beside {singular.name}." if singular and singular.value else ""
        elif name in ACTED_ON:
            reason = ""
        else:
            close = difflib.get_close_matches(name[:100].lower(), _SPELLING, n=1, cutoff=0.8)
            reason = f". Did you mean {_SPELLING[close[0]]}?" if close else "."
        if reason:
            warnings.append(f"line {attribute.line}: {name[:100]} has no effect{reason}")
    return warnings


def proper_name(name: str) -> str:
    stem, dot, sequence = name.partition(".")
    known = _SPELLING.get(stem.lower(), stem)
    return known + dot + sequence if not dot or known in DEFINING else name
