"""Asks a collector for the shapes of its slots. Runs in the gateway's helper process.

A slot's policy (Requirements, START and the expressions behind them) is most of its ad, and thousands of
slots share one. So each policy is fetched once, from a sample. For the slots with exactly that policy, only
the plain values are fetched. The remaining slots are fetched whole.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import classad2
import htcondor2

from worker.sites.matching.shapes import GPU_PROPERTIES, SITE, SIZES, Shape, shapes_of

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
