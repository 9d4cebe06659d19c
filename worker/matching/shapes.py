"""Boils a collector's slot ads down to the few shapes that differ in what matching can see."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import classad2
import htcondor2

from worker.model.base import Frozen

UNNAMED = "(no site name)"
GPU_PROPERTIES = ("Capability", "GlobalMemoryMb", "MaxSupportedVersion")

# A dynamic slot is a part of a partitionable one, which is counted at its full size.
CONSTRAINT = "DynamicSlot =!= true"
# The collector adds the attributes to which these refer, so START comes with all that it needs.
PROJECTION = (
    *("Requirements", "GLIDEIN_CMSSite", "AvailableGPUs", "Cpus", "Memory", "Disk", "GPUs"),
    *("TotalSlotCpus", "TotalSlotMemory", "TotalSlotDisk", "TotalSlotGPUs"),
    *(f"GPUs_{name}" for name in GPU_PROPERTIES),
)
_SIZES = {"Cpus": "TotalSlotCpus", "Memory": "TotalSlotMemory", "GPUs": "TotalSlotGPUs"}
# These differ from pilot to pilot, and more is never worse. A shape has the best of its slots' values.
_GRADED = ("TotalSlotDisk", "GLIDEIN_ToRetire", "GLIDEIN_ToDie")
_LOOK = classad2.ExprTree('strcat(GLIDEIN_CMSSite ?: "", " ", Cpus ?: 0, " ", Memory ?: 0)')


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


def query_shapes(collector: Any, attributes: list[str]) -> list[Shape]:
    """Ask an htcondor2.Collector. `attributes` are those that the jobs look at. Runs in the gateway."""
    return shapes_of(collector.query(htcondor2.AdType.Startd, CONSTRAINT, [*PROJECTION, *attributes]))


def shapes_of(ads: Iterable[Any]) -> list[Shape]:
    """Group ClassAds, which are changed on the way."""
    groups: dict[str, _Group] = {}
    alike: dict[str, list[_Group]] = {}
    for ad in ads:
        graded = _emptied(ad)
        # Comparing two ads costs a quarter of printing one, so the likeliest groups are tried first.
        likely = alike.setdefault(_LOOK.eval(ad), [])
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
    return [_shape(group) for group in groups.values()]


def _emptied(ad: Any) -> list[tuple[str, float]]:
    """Give the slot back what its jobs have taken. Take out the graded values, and return them."""
    for free, total in _SIZES.items():
        try:  # noqa: SIM105 - suppress() would take longer than the rest of this loop
            ad[free] = ad[total]
        except KeyError:
            pass
    graded = []
    for name in _GRADED:
        try:
            value = ad[name]
        except KeyError:
            continue
        if isinstance(value, (int, float)):
            graded.append((name, value))
            del ad[name]
            if name == "TotalSlotDisk":
                ad["Disk"] = 0
    if ad.get("GPUs"):
        _pool_gpus(ad)
    return graded


def _pool_gpus(ad: Any) -> None:
    """Describe the GPUs without serial numbers. Of a busy one, only what all have in common is known."""
    common = {}
    free = []
    for name in [name for name in ad if name.startswith("GPUs_")]:
        if isinstance(value := ad[name], classad2.ClassAd):
            free.append({key: value[key] for key in GPU_PROPERTIES if key in value})
            del ad[name]
        else:
            common[name.removeprefix("GPUs_")] = value
    gpus = [classad2.ClassAd(common | gpu) for gpu in sorted(free, key=repr)]
    with suppress(TypeError):
        gpus += [classad2.ClassAd(common)] * (min(int(ad["GPUs"]), 1024) - len(gpus))
    ad["AvailableGPUs"] = classad2.ExprTree("{" + ", ".join(map(repr, gpus)) + "}")


def _shape(group: _Group) -> Shape:
    ad = group.ad
    ad.update(group.best)
    if "TotalSlotDisk" in group.best:
        ad["Disk"] = group.best["TotalSlotDisk"]
    site = ad.eval("GLIDEIN_CMSSite") if "GLIDEIN_CMSSite" in ad else None
    return Shape(site if site and isinstance(site, str) else UNNAMED, group.slots, repr(ad))
