"""Expands a parametric description into its jobs."""

import math
import re
from collections.abc import Iterator, Mapping

from plugins.formats.jdl.syntax import DEFINING, Attribute, Bare, Description, Value, as_text
from worker.api import MB, Refuse, quoted

INTEGER = re.compile(r"[+-]?[0-9]{1,100}")
_DECIMAL = re.compile(r"[+-]?([0-9]{1,100}(\.[0-9]{0,100})?|\.[0-9]{1,100})([eE][+-]?[0-9]{1,3})?")
PLACEHOLDER = re.compile(r"%(?:\(([A-Za-z0-9_.]++)\))?s")
_LARGEST = 10**300
# Each value counts for more bytes than its text, so that very many short values reach the limit too.
_COST_OF_A_VALUE = 16


def is_parametric(description: Description) -> bool:
    return _counting_attribute(description) is not None


def expand(description: Description, max_jobs: int, max_mb: int) -> Iterator[Description]:
    """Yield the jobs in order. Those of a parametric description have their placeholders filled in."""
    counting = _counting_attribute(description)
    if counting is None:
        yield description
        return
    count = _count(counting, max_jobs)
    defining = [name for name in description if name.partition(".")[0] in DEFINING]
    names = dict.fromkeys(("", *(name.partition(".")[2] for name in defining)))
    sequences = {name: _sequence(description, name, count) for name in names}
    template = [attribute for name, attribute in description.items() if name not in defining]
    varying = [attribute for attribute in template if "%" in as_text(attribute.value)]
    constant = {attribute.name: attribute for attribute in template if attribute not in varying}
    budget = _Budget(max_mb, counting)
    budget.spend(count * sum(_cost(attribute.value) for attribute in constant.values()))
    budget.spend(count * len(sequences) * _COST_OF_A_VALUE)
    for index in range(count):
        values = {name: next(sequence) for name, sequence in sequences.items()}
        filler = _Filler(str(index).zfill(len(str(count - 1))), values, budget)
        job = constant | {a.name: Attribute(a.name, filler.fill(a.value), a.line, a.column) for a in varying}
        gained = {_dotted("Parameter", name): value for name, value in values.items()}
        for name, value in (*gained.items(), ("ParameterNumber", str(index))):
            job[name] = Attribute(name, value, counting.line, counting.column)
        yield job


def _counting_attribute(description: Description) -> Attribute | None:
    named = (attribute for name, attribute in description.items() if name.startswith("Parameters."))
    return description.get("Parameters") or next(named, None)


def _count(attribute: Attribute, max_jobs: int) -> int:
    if isinstance(attribute.value, tuple):
        count = len(attribute.value)
    elif attribute.name != "Parameters":
        raise _not_a_list(attribute)
    elif INTEGER.fullmatch(attribute.value.strip()):
        count = int(attribute.value)
    else:
        problem = f"must be a whole number or a list in {{braces}}, not {quoted(attribute.value, 50)}."
        raise attribute.refusal(problem, "bad_count")
    if count < 1:
        raise attribute.refusal(f"gives {count} jobs; it must give at least one.", "bad_count")
    if count > max_jobs:
        raise attribute.refusal(f"gives {count} jobs, over the limit of {max_jobs}.", "too_many_jobs")
    return count


def _sequence(description: Description, name: str, count: int) -> Iterator[Value]:
    listed = description.get(_dotted("Parameters", name))
    if listed and isinstance(listed.value, tuple):
        if len(listed.value) != count:
            raise listed.refusal(f"has {len(listed.value)} values for {count} jobs.", "length_mismatch")
        return iter(listed.value)
    if listed and name:
        raise _not_a_list(listed)
    terms = [description.get(_dotted(f"Parameter{term}", name)) for term in ("Start", "Step", "Factor")]
    start, step, factor = (_number(term, default) for term, default in zip(terms, (1, 0, 1), strict=True))
    if any(isinstance(number, float) for number in (start, step, factor)):
        start = float(start)
    return _progression(start, step, factor, terms[2] or terms[1] or terms[0])


def _progression(value: float, step: float, factor: float, source: Attribute | None) -> Iterator[Value]:
    while True:
        if source and abs(value) > _LARGEST:
            raise source.refusal("makes the values grow past 1e300.", "bad_number")
        yield str(value)
        value = value * factor + step


def _number(attribute: Attribute | None, default: int) -> float:
    if attribute is None or not attribute.value:
        return default
    text = as_text(attribute.value).strip()
    if INTEGER.fullmatch(text):
        return int(text)
    if _DECIMAL.fullmatch(text) and math.isfinite(float(text)):
        return float(text)
    raise attribute.refusal(f"must be a number such as 10 or 0.25, not {quoted(text, 50)}.", "bad_number")


def _not_a_list(attribute: Attribute) -> Refuse:
    return attribute.refusal("must be a list in {braces}, with one value per job.", "not_a_list")


def _dotted(stem: str, sequence: str) -> str:
    return f"{stem}.{sequence}" if sequence else stem


def _cost(value: Value) -> int:
    if isinstance(value, str):  # text with commas may stand for a list
        return _COST_OF_A_VALUE * (1 + value.count(",")) + len(value)
    return _COST_OF_A_VALUE + sum(map(_cost, value))


class _Budget:
    """Stops a small file from expanding into more than the machine can hold."""

    def __init__(self, max_mb: int, source: Attribute) -> None:
        self._left = max_mb * MB
        self._refusal = source.refusal(f"expands to over the limit of {max_mb} MB of text.", "too_large")

    def spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise self._refusal


class _Filler:
    """Fills in the placeholders of one job."""

    def __init__(self, number: str, values: Mapping[str, Value], budget: _Budget) -> None:
        self._number = number
        self._values = values
        self._budget = budget

    def fill(self, value: Value, *, in_list: bool = False) -> Value:
        if isinstance(value, tuple):
            self._budget.spend(_COST_OF_A_VALUE)
            items: list[Value] = []
            for item in value:
                filled = self.fill(item, in_list=True)
                items += filled if isinstance(item, str) and isinstance(filled, tuple) else [filled]
            return tuple(items)
        self._budget.spend(_cost(value))
        text = value.replace("%n", self._number)
        if (in_list or isinstance(value, Bare)) and (whole := PLACEHOLDER.fullmatch(text)):
            return self._value_of(whole)
        return type(value)(PLACEHOLDER.sub(lambda match: as_text(self._value_of(match)), text))

    def _value_of(self, placeholder: re.Match[str]) -> Value:
        value = self._values.get(placeholder[1] or "", placeholder[0])
        self._budget.spend(_cost(value))
        return value
