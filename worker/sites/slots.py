"""Asks a collector for its slots, and groups them into shapes that look the same to a job's Requirements.

The queries run in the gateway's helper process. A slot's policy (Requirements, START and the expressions
behind them) is most of its ad, and thousands of slots share one. So each policy is fetched once, from a
sample. For the slots with exactly that policy, only the plain values are fetched. The remaining slots are
fetched whole.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import classad2
import htcondor2

from worker.model.base import Frozen

UNNAMED = "(no site name)"
SITE = "GLIDEIN_CMSSite"
GPU_PROPERTIES = ("Capability", "GlobalMemoryMb", "MaxSupportedVersion")
SIZES = {name: f"TotalSlot{name}" for name in ("Cpus", "Memory", "Disk", "GPUs")}
"""The attribute for what is free now, to the attribute for the slot's full size."""

# These differ from pilot to pilot, and more is never worse. A shape has the best of its slots' values.
_GRADED = ("TotalSlotDisk", "GLIDEIN_ToRetire", "GLIDEIN_ToDie")
_OUTLINED = (SITE, "TotalSlotCpus", "TotalSlotMemory", "TotalSlotGPUs")
_OUTLINE = itemgetter(*_OUTLINED)
_MAX_GPUS = 1024

FEW = 200
"""This many slots are simply fetched whole."""
SAMPLES = (1, 4, 12)
"""Slots sampled per site, on each pass over those that are left."""
MAX_POLICIES = 12
"""Per pass. Each costs the collector a scan of its slots."""

# A dynamic slot is a part of a partitionable one, which is counted at its full size.
WHOLE_SLOTS = "DynamicSlot =!= true"
# The collector adds the attributes to which these refer, so Requirements come with all that they need.
PROJECTION = (
    *("Requirements", SITE, "AvailableGPUs", *SIZES, *SIZES.values()),
    *(f"GPUs_{name}" for name in GPU_PROPERTIES),
)
_STATES_ITS_SIZE = " && ".join(
    f"({total} isnt undefined || {free} is undefined)" for free, total in SIZES.items()
)


class Shape(Frozen, frozen=True):
    site: str
    slots: int
    ad: str
    """One of the slots as it would be with no job running, in the new ClassAd syntax."""


@dataclass
class _Group:
    ad: Any
    slots: int = 0
    best: dict[str, float] = field(default_factory=dict)


def shapes_of(ads: Iterable[Any], policy: Mapping[str, Any] | None = None) -> list[Shape]:
    """Group the ads, and modify them in doing so. Calls into the bindings take most of the time here.

    If `policy` is given, all the slots have those expressions. The ads then leave them out, and have only the
    slots' full sizes.
    """
    groups: dict[str, _Group] = {}
    alike: dict[str, list[_Group]] = {}
    for ad in ads:
        if policy is None:
            _forget_what_is_free(ad)
        likely = alike.setdefault(_outline(ad), [])
        graded = _take_graded(ad)
        # Comparing two ads costs a quarter of printing one, so the likeliest groups are tried first.
        for group in likely:
            if group.ad == ad:
                break
        else:
            group = groups.setdefault(ad.printOld(), _Group(ad))
            likely[:] = [group, *likely[:3]]
        group.slots += 1
        for name, value in graded:
            if value > group.best.get(name, -1):
                group.best[name] = value
    return [_shape(group, policy or {}) for group in groups.values()]


def _forget_what_is_free(ad: Any) -> None:
    for free, total in SIZES.items():
        size = ad.pop(free, 0)
        if total not in ad:
            ad[total] = size


def _outline(ad: Any) -> str:
    """Return the site, cores and memory, which tell most shapes apart."""
    try:
        site, cores, memory, gpus = _OUTLINE(ad)
    except KeyError:
        site, cores, memory, gpus = map(ad.get, _OUTLINED)
    if gpus and isinstance(gpus, (int, float)):
        _pool_gpus(ad, int(min(gpus, _MAX_GPUS)))
    return f"{site} {cores} {memory}"


def _take_graded(ad: Any) -> list[tuple[str, float]]:
    graded = []
    for name in _GRADED:
        try:
            value = ad[name]
        except KeyError:
            continue
        if type(value) in (int, float):
            graded.append((name, value))
            del ad[name]
    return graded


def _pool_gpus(ad: Any, count: int) -> None:
    """Describe the GPUs without serial numbers. Of a busy GPU, the ad has only what all its GPUs share."""
    common = {}
    free = []
    for name in [name for name in ad if name.startswith("GPUs_")]:
        if isinstance(value := ad[name], classad2.ClassAd):
            free.append({key: value[key] for key in GPU_PROPERTIES if key in value})
            del ad[name]
        else:
            common[name.removeprefix("GPUs_")] = value
    gpus = [classad2.ClassAd(common | gpu) for gpu in sorted(free, key=repr)]
    gpus += [classad2.ClassAd(common)] * (count - len(gpus))
    ad["AvailableGPUs"] = classad2.ExprTree("{" + ", ".join(map(repr, gpus)) + "}")


def _shape(group: _Group, policy: Mapping[str, Any]) -> Shape:
    ad = group.ad
    ad.update({**policy, **group.best})
    ad.update({free: ad.get(total, 0) for free, total in SIZES.items()})
    site = ad.eval(SITE) if SITE in ad else None
    return Shape(site if site and isinstance(site, str) else UNNAMED, group.slots, repr(ad))


@dataclass
class _Policy:
    expressions: dict[str, Any]
    values: set[str] = field(default_factory=set)
    """The plain attributes that go with it."""
    sites: list[Any] = field(default_factory=list)


def query_shapes(collector: Any, attributes: Iterable[str]) -> list[Shape]:
    """`collector` is an htcondor2.Collector; `attributes` are those that the jobs look at."""

    def ask(constraint: str, names: Iterable[str]) -> list[Any]:
        return list(collector.query(htcondor2.AdType.Startd, constraint, sorted(names)))

    projection = {*PROJECTION, *attributes}
    shapes: list[Shape] = []
    rest = WHOLE_SLOTS
    for per_site in SAMPLES:
        names_at: dict[str, list[Any]] = {}
        for ad in ask(rest, [SITE, "Name"]):
            names_at.setdefault(str(ad.get(SITE)), []).append(ad.get("Name"))
        if not names_at:
            return shapes
        if sum(map(len, names_at.values())) <= FEW:
            break
        chosen = [name for names in names_at.values() for name in names[:: math.ceil(len(names) / per_site)]]
        policies = _policies(ask(f"{rest} && {_one_of('Name', chosen)}", projection))
        coverage = {test: sum(len(names_at.get(str(s), ())) for s in p.sites) for test, p in policies.items()}
        for test in sorted(policies, key=coverage.__getitem__, reverse=True)[:MAX_POLICIES]:
            policy = policies[test]
            selection = f"({_one_of(SITE, policy.sites)} && {_STATES_ITS_SIZE} && {test})"
            unneeded = {name.lower() for name in (*policy.expressions, *SIZES)}
            values = {name for name in (*projection, *policy.values) if name.lower() not in unneeded}
            shapes += shapes_of(ask(f"{rest} && {selection}", values), policy.expressions)
            rest += f" && {selection} isnt true"
    return shapes + shapes_of(ask(rest, projection))


def _policies(samples: Iterable[Any]) -> dict[str, _Policy]:
    """Return the samples' policies, by a constraint that holds for the slots that have them."""
    policies: dict[str, _Policy] = {}
    for ad in samples:
        expressions = {name: value for name, value in ad.items() if isinstance(value, classad2.ExprTree)}
        texts = {name: _unparsed(name, ad) for name in sorted(expressions)}
        # A backslash means one thing in each ad syntax, so such a text may not reach the collector intact.
        if expressions and SITE not in expressions and not any("\\" in text for text in texts.values()):
            test = " && ".join(f"unparse({name}) is {classad2.quote(text)}" for name, text in texts.items())
            policy = policies.setdefault(test, _Policy(expressions))
            # Other slots may have attributes that the sample lacks. AvailableGPUs brings their own GPUs.
            lacking = (
                name for tree in expressions.values() for name in ad.externalRefs(tree) if "." not in name
            )
            policy.values.update(lacking, (name for name in ad if not _is_a_gpu(name, ad)))
            policy.sites.append(ad.get(SITE))
    return policies


def _is_a_gpu(name: str, ad: Any) -> bool:
    return name.startswith("GPUs_") and isinstance(ad[name], classad2.ClassAd)


def _unparsed(name: str, ad: Any) -> str:
    return str(classad2.ExprTree(f"unparse({name})").eval(ad))


def _one_of(attribute: str, values: Iterable[object]) -> str:
    options = (classad2.quote(value) if isinstance(value, str) else "undefined" for value in values)
    return f"identicalMember({attribute}, {{{', '.join(options)}}})"
