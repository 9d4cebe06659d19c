"""Matches a job with a shape of slots, clause by clause of both Requirements, and explains what fails."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import classad2
import htcondor2  # noqa: F401

from worker.sites.job_ad import SET_LATER
from worker.sites.reasons import Reason, shortfall
from worker.sites.slots import UNNAMED, Shape

# Until this is loaded, classad2 knows neither MY. nor stringListMember, and evaluates them without complaint.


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


# A job attribute that a slot attribute must cover: rule, slot attribute, unit.
_SIZES = {
    "requestmemory": ("memory", "Memory", "MB"),
    "requestcpus": ("processors", "Cpus", "cores"),
    "requestdisk": ("disk", "Disk", "KB of disk"),
    "requestgpus": ("gpu", "GPUs", "GPU"),
}
# Each pool states these limits in its own way, so a slot's limit is found by trying lower values.
_LIMITS = {
    "maxwalltimemins": ("wall_time", "{} minutes"),
    "required_minimum_microarch": ("architecture", "x86-64-v{}"),
}
_REQUESTED_VALUES = {
    "requiregpus": ("gpu", "a GPU with"),
    "desired_opsysmajorvers": ("platform", "operating system version"),
    "required_os": ("platform", "operating system"),
    "desired_opsyses": ("platform", "operating system"),
    "desired_archs": ("architecture", "architecture"),
    "required_arch": ("architecture", "architecture"),
    "desired_platforms": ("platform", "platform"),
    "desired_gridces": ("grid_ce", "computing element"),
    "desired_jobtypes": ("job_type", "job type"),
    "desired_tags": ("tags", "tag"),
    "desired_slotcpus": ("tags", "a slot with this many cores:"),
    "desired_slotmemory": ("tags", "a slot with this many MB:"),
    "crab_bannedplatforms": ("banned_platform", "a platform other than"),
    "crab_bannedgridces": ("banned_grid_ce", "a computing element other than"),
    "crab_bannedjobtypes": ("banned_job_type", "a queue that does not take job type"),
}
SITE_LISTS = {"desired_sites", "desired_cmsdatalocations", "crab_wantedsites", "crab_unwantedsites"}
_MAX_SHOWN = 200


class Slots(Side):
    """The slots of one shape."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(classad2.ClassAd(shape.ad))
        self.site = shape.site
        self.count = shape.slots
        self.sizes = {name: _number(self.ad.get(name)) for _, name, _ in _SIZES.values()}
        self.largest = self.sizes
        """The most of each size that its site offers."""


def slots_by_site(shapes: Iterable[Shape]) -> dict[str, list[Slots]]:
    by_site: dict[str, list[Slots]] = {}
    for shape in shapes:
        by_site.setdefault(shape.site, []).append(Slots(shape))
    for site in by_site.values():
        largest = {name: max(slots.sizes[name] for slots in site) for name in site[0].sizes}
        for slots in site:
            slots.largest = largest
    return by_site


Misfit = tuple[Clause, Side]
"""A condition that fails, and the side that sets it."""


def misfits(job: Side, slots: Slots) -> list[Misfit]:
    """Return the clauses that fail. One that needs an attribute which the job gets later counts as met."""
    return [
        (clause, side)
        for side, other in ((job, slots), (slots, job))
        for clause in side.failing(other)
        if not any(SET_LATER.fullmatch(n) and n not in job.ad and n not in slots.ad for n in clause.other)
    ]


def explain(job: Side, slots: Slots, failed: Iterable[Misfit], *, site_is_excluded: bool) -> list[Reason]:
    reasons = []
    for clause, side in failed:
        of_job, of_slot = (clause.own, clause.other) if side is job else (clause.other, clause.own)
        names = [name.lower() for name in of_job]
        if site_is_excluded and SITE_LISTS.intersection(names):
            continue
        reasons += (
            _too_small(job, slots, names)
            or _over_limit(job, slots, names, clause, side)
            or _not_offered(job, slots, names, of_slot)
            or [_quoting_clause(job, slots, clause, side)]
        )
    return list(dict.fromkeys(reasons))


def _too_small(job: Side, slots: Slots, names: list[str]) -> list[Reason]:
    reasons = []
    for name in names:
        if name in _SIZES and name in job.ad:
            rule, size, unit = _SIZES[name]
            asked, offered = job.ad[name], slots.sizes[size]
            asked = _number(asked.eval(job.ad, slots.ad) if isinstance(asked, classad2.ExprTree) else asked)
            if asked > offered:
                which = "largest" if offered == slots.largest[size] else "nearest"
                text = f"asks for {asked} {unit}; the {which} slot{_at(slots)} has {offered or 'none'}"
                reasons.append(Reason(rule, text, shortfall(asked, offered)))
    return reasons


def _over_limit(job: Side, slots: Slots, names: list[str], clause: Clause, side: Side) -> list[Reason]:
    for name in names:
        if name in _LIMITS and isinstance(asked := job.ad.get(name), int) and side is slots:
            offered = _highest_that_holds(job, name, asked, slots, clause)
            if offered > 0:
                rule, form = _LIMITS[name]
                request, offer = form.format(asked), form.format(offered)
                text = f"asks for {request}; the nearest slot{_at(slots)} offers {offer}"
                return [Reason(rule, text, shortfall(asked, offered))]
    return []


def _highest_that_holds(job: Side, name: str, asked: int, slots: Slots, clause: Clause) -> int:
    def fails(value: int) -> bool:
        job.ad[name] = value
        return not slots.holds(clause, job.ad)

    try:
        return bisect_left(range(asked), True, key=fails) - 1
    finally:
        job.ad[name] = asked


def _not_offered(job: Side, slots: Slots, names: list[str], of_slot: Iterable[str]) -> list[Reason]:
    requested = [name for name in names if name in job.ad and name != "requestgpus"]
    if len(requested) != 1 or requested[0] not in _REQUESTED_VALUES:
        return []
    rule, what = _REQUESTED_VALUES[requested[0]]
    offers = [_shown(slots.ad, name) for name in of_slot if name in slots.ad and name.lower() != "gpus"]
    offer = "; ".join(filter(None, offers)) or "none"
    return [
        Reason(
            rule, f"asks for {what} {_shown(job.ad, requested[0])}; the nearest slot{_at(slots)} has {offer}"
        )
    ]


def _quoting_clause(job: Side, slots: Slots, clause: Clause, side: Side) -> Reason:
    values = []
    for name in (*clause.own, *clause.other):
        ads = [(side, name in clause.own), (slots if side is job else job, True)]
        holder = next((holder for holder, possible in ads if possible and name in holder.ad), None)
        whose = "the job's" if holder is job else "the slot's"
        values.append(
            f"{whose} {name} is {_cut(repr(holder.ad.lookup(name)))}" if holder else f"{name} is undefined"
        )
    where = f", but {', '.join(values[:6])}" if values else ""
    if side is job:
        return Reason("job_requirements", f"the job requires {_cut(clause.text)}{where}")
    return Reason("slot_requirements", f"the nearest slot{_at(slots)} requires {_cut(clause.text)}{where}")


def _shown(ad: Any, name: str) -> str:
    value = ad[name]
    if isinstance(value, list):
        value = " and ".join(dict.fromkeys(map(_described, value)))
    return _cut(value if isinstance(value, str) else repr(value))


def _described(item: Any) -> str:
    if isinstance(item, classad2.ClassAd):
        return ", ".join(f"{name} {item[name]}" for name in sorted(item))
    return str(item)


def _plain_numbers(text: str) -> str:
    return re.sub(r"\b\d\.\d{15}E[+-]\d\d\b", lambda number: repr(float(number[0])), text)


def _cut(text: str) -> str:
    text = _plain_numbers(text)
    return text if len(text) <= _MAX_SHOWN else text[:_MAX_SHOWN] + "..."


def _at(slots: Slots) -> str:
    return "" if slots.site == UNNAMED else f" at {slots.site}"


def _number(value: object) -> int:
    return (
        int(value)
        if isinstance(value, (int, float)) and not isinstance(value, classad2.Value) and abs(value) < 2**63
        else 0
    )
