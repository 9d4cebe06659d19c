"""The JDL attributes that we know, and the warnings for those that have no effect."""

import difflib
from collections.abc import Iterable
from dataclasses import replace

from plugins.formats.jdl.syntax import Attribute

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
