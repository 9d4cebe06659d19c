"""Refuses mistakes that DIRAC accepts, although the jobs would then not do what the user wrote."""

import difflib
import re
from collections.abc import Iterator, Sequence

from plugins.formats.jdl.names import DEFINING, Description, proper_name
from plugins.formats.jdl.parametric import PLACEHOLDER, is_parametric
from plugins.formats.jdl.syntax import Attribute, as_text

_DECISIVE = ("Parameters", "Arguments", "InputData", "InputSandbox", "OutputSandbox", "OutputData")
"""If one of these is lost to a typo, a job can succeed although it did other work or kept no result."""
_LISTS = tuple(name for name in _DECISIVE if name != "Arguments")


def check_mistakes(statements: Sequence[Attribute], description: Description) -> list[str]:
    """Refuse what DIRAC accepts although the jobs would not do what the user wrote. Returns warnings."""
    for attribute in description.values():
        _check_spelling(attribute, description)
    if is_parametric(description):
        _check_placeholders(description)
    elif any(PLACEHOLDER.search(as_text(attribute.value)) for attribute in description.values()):
        for name, attribute in description.items():
            if name.partition(".")[0] in DEFINING:
                raise attribute.refusal("needs Parameters, which gives the number of jobs.")
    return list(_repeated(statements, description))


def _repeated(statements: Sequence[Attribute], description: Description) -> Iterator[str]:
    for attribute in statements:
        last = description[proper_name(attribute.name)]
        if attribute.value and attribute.value != last.value:
            if last.name.partition(".")[0] in _LISTS:
                raise last.refusal(f"is given twice, first in line {attribute.line}. Join the two.")
            name = last.name[:100]
            yield f"line {attribute.line}: {name} is set again in line {last.line}, and that value is used."


def _check_spelling(attribute: Attribute, description: Description) -> None:
    stem, dot, sequence = attribute.name.partition(".")
    # DIRAC writes a Parameter with one value into each job of a parametric description.
    if stem in (*_DECISIVE, *DEFINING) or (stem == "Parameter" and isinstance(attribute.value, str)):
        return
    known = {name.lower(): name + dot + sequence for name in (*_DECISIVE, *DEFINING)}
    for close in difflib.get_close_matches(stem[:100].lower(), known, n=1, cutoff=0.9):
        if known[close] not in description:
            raise attribute.refusal(f"is not known. Did you mean {known[close]}?")


def _check_placeholders(description: Description) -> None:
    sequences = {name.partition(".")[2] for name in description if name.partition(".")[0] in DEFINING}
    known = {name.lower(): name for name in sequences if name}
    for attribute in description.values():
        for name in dict.fromkeys(PLACEHOLDER.findall(as_text(attribute.value))):
            if not name or name in sequences:
                _check_progression(attribute, name, description)
            elif close := difflib.get_close_matches(name[:100].lower(), known, n=1, cutoff=0.8):
                raise attribute.refusal(
                    f"has %({name})s, which is not a sequence. Did you mean %({known[close[0]]})s?"
                )


def _check_progression(user: Attribute, sequence: str, description: Description) -> None:
    suffix = f".{sequence}" if sequence else ""
    listed = description.get(f"Parameters{suffix}")
    if listed and (
        isinstance(listed.value, tuple) or not re.fullmatch(r"\s*\+?0*([2-9]|[1-9]\d+)\s*", listed.value)
    ):
        return
    if not any(f"Parameter{term}{suffix}" in description for term in ("Step", "Factor")):
        placeholder = f"%({sequence})s" if sequence else "%s"
        raise user.refusal(
            f"has {placeholder}, which would be the same in every job. "
            f"Set ParameterStep{suffix}: 1 to count, or 0 if that is meant."
        )
