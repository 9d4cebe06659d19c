"""Takes an ad's Requirements apart, so that the parts that fail can be named."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import classad2

# Until this is loaded, classad2 knows neither MY. nor stringListMember, and evaluates them without complaint.
import htcondor2  # noqa: F401

_MAX_DEPTH = 20
_TOKEN = re.compile(r"""\"(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+'|&&|\|\||=\?=|[?()\[\]{}]""")
_REFERENCE = re.compile(r"(?:MY\.)?([A-Za-z_]\w*)", re.IGNORECASE)


@dataclass(frozen=True)
class Clause:
    text: str
    own: tuple[str, ...]
    """The attributes that it reads in its own ad, directly or through others."""
    other: tuple[str, ...]
    """The attributes that it reads and that its own ad lacks."""


class Side:
    """A job's ad or a slot's, with the clauses of its Requirements."""

    def __init__(self, ad: Any) -> None:
        self.ad = ad
        self._texts = _conditions(repr(ad.lookup("Requirements")), ad) if "Requirements" in ad else ("false",)
        self._probe = _probe(self._texts)
        self._all_hold = "1" * len(self._texts)

    @cached_property
    def clauses(self) -> list[Clause]:
        return [
            Clause(
                text,
                _referenced_names(self.ad.internalRefs, tree),
                _referenced_names(self.ad.externalRefs, tree),
            )
            for text, tree in zip(self._texts, map(_parsed_clause, self._texts), strict=True)
        ]

    def failing(self, other: "Side") -> list[Clause]:
        marks = self._probe.eval(self.ad, other.ad)
        if marks == self._all_hold:
            return []
        if not isinstance(marks, str):  # An attribute that refers to itself spoils the whole evaluation.
            return [clause for clause in self.clauses if not self.holds(clause, other.ad)]
        return [clause for clause, mark in zip(self.clauses, marks, strict=True) if mark == "0"]

    def holds(self, clause: Clause, other_ad: Any) -> bool:
        return bool(_probe((clause.text,)).eval(self.ad, other_ad) == "1")


def _conditions(text: str, ad: Any, depth: int = 0) -> tuple[str, ...]:
    """Return the terms of a conjunction, looking into attributes such as START."""
    found: list[str] = []
    for term in _terms(text):
        reference = _REFERENCE.fullmatch(term)
        inner = ad.get(reference[1]) if reference and depth < _MAX_DEPTH else None
        found += _conditions(repr(inner), ad, depth + 1) if isinstance(inner, classad2.ExprTree) else [term]
    return tuple(dict.fromkeys(found))


@lru_cache(maxsize=1024)
def _terms(text: str) -> tuple[str, ...]:
    text = text.strip()
    cuts = []
    depth = 0
    first_closed = None
    for token in _TOKEN.finditer(text):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if depth == 0:
            if token[0] in ("||", "?"):
                return (text,)
            if token[0] == "&&":
                cuts.append(token.start())
            first_closed = first_closed or token.end()
    if cuts:
        bounds = zip((-2, *cuts), (*cuts, len(text)), strict=True)
        return tuple(term for start, end in bounds for term in _terms(text[start + 2 : end]))
    return _terms(text[1:-1]) if text.startswith("(") and first_closed == len(text) else (text,)


@lru_cache(maxsize=1024)
def _probe(texts: tuple[str, ...]) -> Any:
    """Return an expression whose value has a "1" or a "0" for each condition, so one evaluation tests all."""
    marks = (f'(({text}) && true) is true ? "1" : "0"' for text in texts)
    return classad2.ExprTree(f"strcat({', '.join(marks)})")


@lru_cache(maxsize=1024)
def _parsed_clause(text: str) -> Any:
    return classad2.ExprTree(text)


def _referenced_names(references: Callable[[Any], list[str]], tree: Any) -> tuple[str, ...]:
    try:
        found = references(tree)
    except ValueError:  # the references are circular
        return ()
    return tuple(
        dict.fromkeys(re.sub(r"(?i)^(target|my)\.", "", name).partition(".")[0] for name in found if name)
    )
