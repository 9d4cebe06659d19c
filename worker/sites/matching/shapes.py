"""Groups slot ads into shapes. The slots of one shape look the same to a job's Requirements."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import classad2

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
